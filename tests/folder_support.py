"""Tiny models, saved by their own libraries."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file


def llama(**more):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        **more,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def loaded_whole(kind, path):
    """The model, once transformers has found every weight and nothing else."""
    model, problems = kind.from_pretrained(path, output_loading_info=True)
    assert not any(problems.values())
    return model.eval()


def write(folder, files):
    """A number is a weights file that holds it as `w`; a dict or a list is JSON."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int) and name.endswith(".safetensors"):
            save_file({"w": np.full(2, content, "f4")}, path)
        elif isinstance(content, int):
            torch.save({"w": torch.full((2,), float(content))}, path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(folder)


def index_of(shard):
    return {"weight_map": {"w": shard}}


def files_in(folder):
    paths = Path(folder).rglob("*")
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def read_json(path):
    return json.loads(Path(path).read_text())
