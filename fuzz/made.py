"""Targets whose seeds are made on the spot: archives, adapters and Hub folders."""

import io
import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

from fuzz.files import LIMITS, ROOT, exercise
from fuzz.folders import seeds_of

_LLAMA = ROOT / "tests" / "data" / "ranks" / "meta-llama3" / "input"


def _llama(folder: Path, **options) -> Path:
    import loadstone

    loadstone.convert(_LLAMA, folder, layout="transformers", **options)
    return folder


def _tar(members: dict[str, bytes], mode: str = "w") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def archive_seeds(cases: list[Path], scratch: Path) -> list:
    import joblib
    import numpy as np

    import loadstone

    state = {"w": np.arange(6.0).reshape(2, 3)}
    (scratch / "zipped").mkdir()
    loadstone.save(state, scratch / "zipped" / "policy.pth")
    weights = (scratch / "zipped" / "policy.pth").read_bytes()
    (scratch / "zipped" / "data").write_text('{"gamma": 0.99}')
    folder = {"model/config.json": b"{}", f"model/{'long' * 30}/pytorch_model.bin": weights}
    seeds = [_tar(folder, mode) for mode in ("w", "w:gz", "w:xz")]
    seeds.append(
        _tar({"./model_config.yaml": b"a: [1, {b: c}]\n", "./model_weights.ckpt": weights})
    )
    seeds.append(
        Path(shutil.make_archive(scratch / "agent", "zip", scratch / "zipped")).read_bytes()
    )
    for level in (0, 3):
        joblib.dump(state | {"held": weights}, scratch / "dump", compress=level)
        seeds.append((scratch / "dump").read_bytes())

    def attempt(data: bytes) -> None:
        (scratch / "archive").write_bytes(data)
        exercise(scratch / "archive", data)

    return [(seed, attempt) for seed in seeds]


def adapter_seeds(cases: list[Path], scratch: Path) -> list:
    import numpy as np

    import loadstone

    base, adapter = _llama(scratch / "base"), scratch / "adapter"
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {"lora_A.weight": (2, 16), "lora_B.weight": (16, 2), "lora_magnitude_vector": (16,)}
    adapter.mkdir()
    tensors = {f"{module}.{name}": np.ones(shape, np.float32) for name, shape in shapes.items()}
    loadstone.save(tensors, adapter / "adapter_model.safetensors")
    config = {
        **{"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]},
        **{"alpha_pattern": {r"layers\.0\..*": 8}, "rank_pattern": {"q_proj": 2}, "bias": "none"},
        **{"use_dora": True, "use_rslora": False, "fan_in_fan_out": False, "lora_bias": False},
        **{"init_lora_weights": True, "modules_to_save": None, "base_model_name_or_path": None},
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return seeds_of(adapter, lambda folder: loadstone.load(base, lora=folder))


def _to_gguf(target: Path, folder: Path) -> None:
    import loadstone

    with loadstone.open(folder, limits=loadstone.Limits(**LIMITS)) as checkpoint:
        loadstone.convert(checkpoint, target.with_suffix(""), dry_run=True)
        loadstone.convert(checkpoint, target, dry_run=True)


def hub_seeds(cases: list[Path], scratch: Path) -> list:
    folder = _llama(scratch / "model", max_shard_size=6000)
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    tokenizer = {
        "added_tokens": [{"id": 3, "content": "<|end|>", "special": True}],
        "normalizer": None,
        "pre_tokenizer": splitter,
        "post_processor": splitter,
        "decoder": splitter,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    }
    settings = {"eos_token": "<|end|>", "add_bos_token": False, "chat_template": "{{ messages }}"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": [3], "temperature": 0.6}')
    return seeds_of(folder, partial(_to_gguf, scratch / "out.gguf"))
