"""Giving a model the names, axes and config that transformers loads."""

from __future__ import annotations

import importlib
from dataclasses import replace

from loadstone._errors import FormatError, UsageError
from loadstone._models.model import Model
from loadstone._text import quoted

TRANSFORMERS = "transformers"

# From `Model.layout` to the module that has `to_transformers(model: Model) -> Model`.
LAYOUTS = {
    "gguf": "gguf",
    "meta": "meta",
    "megatron": "megatron",
}


def to_layout(model: Model, layout: str) -> Model:
    """What `layout=` does. A model that has that layout already passes unchanged."""
    if layout != TRANSFORMERS:
        raise UsageError(
            f"{quoted(str(layout))} is not a layout that loadstone writes. Use 'transformers'."
        )
    if model.part_of is not None:
        raise FormatError(
            model.label, f"it is only one part of {model.part_of}. Name the folder instead."
        )
    if model.layout in LAYOUTS:
        module = importlib.import_module(f"{__package__}.{LAYOUTS[model.layout]}")
        converted: Model = module.to_transformers(model)
        return replace(converted, layout=None)
    if model.layout is None and "model_type" in (model.config or {}):
        return model
    if model.layout is None:
        cause = "it has no config.json with a model_type"
    else:
        cause = f"it has the layout {quoted(model.layout)}"
    raise FormatError(
        model.label,
        f"{cause}, and loadstone can give transformers' layout only to GGUF, Meta and Megatron "
        "models. Name its folder if this is a file, leave the layout out, or use a recipe.",
    )
