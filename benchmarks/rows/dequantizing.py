"""Dequantising a model, beside the libraries that quantised it."""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.rows.core import LOADSTONE
from benchmarks.workloads import half, once

_BLOCK = 128


def half_nf4(data: Path) -> Path:
    """`half` as transformers saves it in NF4, with double quantisation."""

    def write(path: Path) -> None:
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = AutoModelForCausalLM.from_pretrained(
            half(data), quantization_config=config, device_map="cpu"
        )
        model.save_pretrained(path)

    return once(data / "half-nf4", write)


def half_fp8(data: Path) -> Path:
    """`half` in FP8, with a scale for each block of 128 by 128, as DeepSeek and Qwen publish."""

    def write(path: Path) -> None:
        import torch
        from safetensors.torch import load_file, save_file

        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(half(data), path, ignore=weights, dirs_exist_ok=True)
        state = load_file(half(data) / "model.safetensors")
        for name in [name for name in state if name.endswith("_proj.weight")]:
            rows, columns = state[name].shape
            blocks = state[name].float().reshape(rows // _BLOCK, _BLOCK, columns // _BLOCK, _BLOCK)
            scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            state[name] = (blocks / scales).to(torch.float8_e4m3fn).reshape(rows, columns)
            state[f"{name}_scale_inv"] = scales.squeeze((1, 3))
        save_file(state, path / "model.safetensors", {"format": "pt"})
        config = json.loads((path / "config.json").read_text())
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [_BLOCK, _BLOCK],
            "modules_to_not_convert": ["lm_head"],
        }
        (path / "config.json").write_text(json.dumps(config))

    return once(data / "half-fp8", write)


def synced(program: str) -> Command:
    """A Python program that reads `source` and writes the folder `target`, which is then synced."""
    start = "import os, sys; source, target = sys.argv[1:]"
    end = "[os.fsync(os.open(file, os.O_RDONLY)) for file in os.scandir(target)]"
    return Command([sys.executable, "-c", f"{start}\n{program}\n{end}", "{source}", "{out}/model"])


def copy_of(folder: str) -> Command:
    return Command(["sh", "-c", 'cp -R "$0" "$1" && sync "$1"/*', folder, "{out}/model"])


_LOAD = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(source, device_map="cpu")
"""
_BITSANDBYTES = f"""{_LOAD}
model.dequantize().save_pretrained(target, save_original_format=False)
"""
# With no GPU, transformers dequantises FP8 as it loads.
_TRANSFORMERS = f"""{_LOAD}
model.save_pretrained(target, save_original_format=False)
"""
_OURS = Command([LOADSTONE, "convert", "{source}", "{out}/model/", "--dequantize"])
_COPY = {"cp of the result, and sync": copy_of("{source}/../half")}

ROWS = [
    Row(
        "nf4",
        "Dequantise half from NF4, synced",
        half_nf4,
        {OURS: _OURS, "bitsandbytes": synced(_BITSANDBYTES), **_COPY},
        ["bitsandbytes"],
        3,
        most_mib=300,
    ),
    Row(
        "fp8",
        "Dequantise half from FP8, synced",
        half_fp8,
        {OURS: _OURS, "transformers": synced(_TRANSFORMERS), **_COPY},
        ["transformers"],
        3,
        most_mib=300,
    ),
]
