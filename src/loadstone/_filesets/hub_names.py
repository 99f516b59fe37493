"""The file names that transformers, diffusers and PEFT look for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

INDEX = ".index.json"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PIPELINE_INDEX, MODULES = "model_index.json", "modules.json"
NAMED_WEIGHTS = "transformers_weights"  # the key by which a config names its own weights file


class Loader(NamedTuple):
    safetensors: str
    torch: str
    order: tuple[str, ...]
    """What it looks for, best first."""
    shards: bool = False
    config: str = CONFIG


def _single_files(safetensors: str, torch: str, config: str = CONFIG) -> Loader:
    return Loader(safetensors, torch, (safetensors, torch), config=config)


_MODEL, _TORCH_MODEL = "model.safetensors", "pytorch_model.bin"
_DIFFUSION, _TORCH_DIFFUSION = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"

TRANSFORMERS = Loader(
    _MODEL, _TORCH_MODEL, (_MODEL, _MODEL + INDEX, _TORCH_MODEL, _TORCH_MODEL + INDEX), shards=True
)
DIFFUSERS = Loader(
    _DIFFUSION,
    _TORCH_DIFFUSION,
    (_DIFFUSION + INDEX, _DIFFUSION, _TORCH_DIFFUSION, _TORCH_DIFFUSION + INDEX),
    shards=True,
)
PEFT = _single_files("adapter_model.safetensors", "adapter_model.bin", ADAPTER_CONFIG)
LOADERS = (
    TRANSFORMERS,
    DIFFUSERS,
    PEFT,
    _single_files("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"),
    _single_files(
        "open_clip_model.safetensors", "open_clip_pytorch_model.bin", "open_clip_config.json"
    ),
    _single_files("consolidated.safetensors", "consolidated.pth", "params.json"),
)

# A variant, such as fp16, stands before the shard's number or, in older folders, after it.
_NAME = re.compile(
    r"(?P<stem>.+?)(?:\.(?P<variant>\w+))??(?:-(?P<number>\d{1,9})-of-(?P<count>\d{1,9}))?"
    r"(?:\.(?P<late>\w+))?(?P<suffix>\.(?:safetensors|bin|pth?))"
    r"(?P<index>(?:\.(?P<before>\w+))?\.index(?:\.(?P<after>\w+))?\.json)?"
)
_SHARD = re.compile(r"(?P<start>.+)-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(?P<end>(\.\w+)+)")


class Shard(NamedTuple):
    whole: str
    """The name that the set would have as one file."""
    number: int
    total: int


def parse_shard(name: str) -> Shard | None:
    found = _SHARD.fullmatch(name)
    if not found:
        return None
    return Shard(found["start"] + found["end"], int(found["number"]), int(found["count"]))


def shard_name(whole: str, number: int, total: int) -> str:
    start, dot, suffix = whole.rpartition(".")
    if not dot or "/" in suffix:
        return f"{whole}-{number:05}-of-{total:05}"
    return f"{start}-{number:05}-of-{total:05}.{suffix}"


def missing_shards(numbers: Iterable[int], total: int, most: int = 9) -> list[int]:
    """The first numbers that a set lacks. Most sets count from 1, and a few from 0."""
    present, missing = set(numbers), list[int]()
    for number in range(total) if 0 in present else range(1, total + 1):
        if number not in present:
            missing.append(number)
            if len(missing) == most:
                break
    return missing


def plain_name(name: str) -> tuple[str, str | None] | None:
    """Of a weights file, shard or index: the single file's name, and the variant."""
    found = _NAME.fullmatch(name)
    if not found:
        return None
    variant = found["variant"] or found["late"] or found["before"] or found["after"]
    return found["stem"] + found["suffix"], variant


def loader_of_file(name: str) -> Loader | None:
    plain = plain_name(name.rpartition("/")[2])
    for loader in LOADERS:
        if plain and plain[0] in (loader.safetensors, loader.torch):
            return loader
    return None


def loader_of_config(config: Mapping[str, Any]) -> Loader | None:
    if "peft_type" in config:
        return PEFT
    if "_class_name" in config or "_diffusers_version" in config:
        return DIFFUSERS
    return TRANSFORMERS if "model_type" in config else None
