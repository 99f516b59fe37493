"""Making a config say what the weights are."""

from __future__ import annotations

import copy
from collections import Counter
from math import prod
from typing import Any

from loadstone._errors import DamagedError
from loadstone._filesets.hub_names import NAMED_WEIGHTS
from loadstone._models import ties
from loadstone._models.comparing import same_bits
from loadstone._models.model import Model
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import dtype_of
from loadstone._transforms.cast import never_cast

_DTYPE_KEYS = ("dtype", "torch_dtype")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def readable_config(model: Model) -> dict[str, Any]:
    """Empty if there is none, or if it is not JSON and so cannot be made true."""
    try:
        return model.config or {}
    except DamagedError:
        return {}


def with_true_config(model: Model, *, is_cast: bool) -> Model:
    """For a folder whose weights get the usual names. A cast needs a sound config."""
    if model.stored_config is not None or not model.tensors:
        return model
    config = copy.deepcopy(model.config if is_cast else readable_config(model))
    if not config:
        return model
    if config.pop(NAMED_WEIGHTS, None) is not None:
        model = model.noting(f"The config's {NAMED_WEIGHTS} named the old weights, and was removed")
    if dtype := _set_dtype(config, model):
        model = model.noting(f"The config's dtype is now {dtype}")
    pair = ties.head_and_embedding(list(model.tensors), config)
    if pair and not same_bits([(model.tensors[pair[0]], model.tensors[pair[1]])]):
        config[ties.TIE_KEY] = False
        if ties.TIE_KEY in (config.get("text_config") or ()):
            config["text_config"][ties.TIE_KEY] = False
        model = model.noting(f"The config's {ties.TIE_KEY} is now false, as these differ", pair)
    return model.with_config(config)


def with_true_dtype(model: Model) -> Model:
    config = copy.deepcopy(readable_config(model))
    return model.with_config(config) if _set_dtype(config, model) else model


def _set_dtype(config: dict[str, Any], model: Model) -> str | None:
    """Returns the new dtype, if any entry had to change."""
    entries = [(level, key) for level in _levels(config) for key in _DTYPE_KEYS if key in level]
    entries = [(level, key) for level, key in entries if level[key] in _FLOATS]
    present = {dtype.name for dtype in set(map(dtype_of, model.tensors.values()))}
    if all(present.intersection(_FLOATS) <= {level[key]} for level, key in entries):
        return None
    counts = _values_by_dtype(model)
    if not counts:
        return None
    ((main, _),) = counts.most_common(1)
    # A part of the model, such as a vision tower, may truly have a dtype of its own.
    stale = [
        (level, key)
        for level, key in entries
        if level[key] != main and (level is config or level[key] not in counts)
    ]
    for level, key in stale:
        level[key] = main
    return main if stale else None


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and those of its parts."""
    levels = [config]
    for level in levels:
        levels += [v for k, v in level.items() if isinstance(v, dict) and "quantiz" not in k]
    return levels


def _values_by_dtype(model: Model) -> Counter[str]:
    counts = Counter[str]()
    spared = never_cast(model)
    for name, tensor in model.tensors.items():
        if is_wide_float(dtype_of(tensor)) and name not in spared:
            counts[dtype_of(tensor).name] += prod(tensor.shape)
    return counts
