"""The metadata that is about neither the architecture nor the tokenizer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from loadstone._errors import FormatError
from loadstone._filesets.hub_names import CONFIG, MODULES
from loadstone._filesets.listing import parse_json
from loadstone._formats.gguf.metadata import ARCHITECTURE, FLOAT32, INT32, STRING, UINT32, Value
from loadstone._models.architectures.settings import Settings, shown
from loadstone._models.model import Model

GENERATION_CONFIG = "generation_config.json"
SAMPLING = {
    "top_k": ("general.sampling.top_k", INT32),
    "top_p": ("general.sampling.top_p", FLOAT32),
    "min_p": ("general.sampling.min_p", FLOAT32),
    "temperature": ("general.sampling.temp", FLOAT32),
    "repetition_penalty": ("general.sampling.penalty_repeat", FLOAT32),
}
"""From the settings of a generation config to their keys and types."""

_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_HUB_CACHE = re.compile(r"models--.+?--([^/]+)/snapshots/[^/]+$")


def general_metadata(model: Model, settings: Settings) -> dict[str, Value]:
    metadata = {
        ARCHITECTURE: Value(STRING, settings.architecture.gguf),
        "general.type": Value(STRING, "model"),
        "general.name": Value(STRING, _name(model) or settings.architecture.model_type),
        "general.size_label": Value(STRING, _size_label(model)),
    }
    generation = model.assets.json(GENERATION_CONFIG) or {}
    for setting, (key, kind) in SAMPLING.items():
        value = generation.get(setting)
        if isinstance(value, int | float) and 0 <= value < 1 << 31:
            metadata[key] = Value(kind, int(value) if kind == INT32 else float(value))
    return metadata


def _name(model: Model) -> str:
    """That of the model's folder or repository."""
    folder = model.assets.folder
    path = folder.label.replace("\\", "/").partition("?")[0].rstrip("/.") if folder else ""
    if cached := _HUB_CACHE.search(path):
        return cached[1]
    return path.rpartition("/")[2].encode(errors="replace").decode()


def _size_label(model: Model) -> str:
    """Such as 135M or 1.2B."""
    count = sum(prod(tensor.shape) for tensor in model.tensors.values())
    scale, unit = (1e9, "B") if count > 1e9 else (1e6, "M") if count > 1e6 else (1e3, "K")
    return f"{count / scale:.{0 if count >= 9.95 * scale else 1}f}{unit}"


def pooling_metadata(model: Model, settings: Settings) -> dict[str, Value]:
    """How an embedding model makes one vector of a text's."""
    data, label = model.assets.read(MODULES), model.assets.describe(MODULES)
    modules = [] if data is None else parse_json(data, label, model.limits)
    metadata = {}
    for module in modules if isinstance(modules, list) else [modules]:
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else None
        if kind in ("Transformer", "Normalize"):
            continue
        pooling = _pooling(model, module) if kind == "Pooling" else None
        if pooling is None:
            raise FormatError(
                label,
                f"loadstone cannot write its module {shown(module)} as GGUF. To write the "
                f"language model alone, remove {MODULES}.",
            )
        metadata[f"{settings.architecture.gguf}.pooling_type"] = Value(UINT32, pooling)
    return metadata


def _pooling(model: Model, module: Mapping[str, Any]) -> int | None:
    component = model.components.get(str(module.get("path")))
    config = (component.assets.json(CONFIG) if component else None) or {}
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    modes = modes or [str(config.get("pooling_mode"))]
    return _POOLING_TYPES.get(modes[0]) if len(modes) == 1 else None
