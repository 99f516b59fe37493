"""Opening what is to be inspected: a checkpoint, or the caller's live objects."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from loadstone._errors import UsageError
from loadstone._limits import Limits
from loadstone._models.model import Model
from loadstone._models.opening import open_model
from loadstone._transforms.steps import effective_weights
from loadstone._trees import live
from loadstone._trees.collect import collect


def open_inspected(source: Any, dequantize: bool = False, limits: Limits | None = None) -> Model:
    """Of anything that `open` or `save` takes. Live objects get the names that `save` gives."""
    stored = (str, os.PathLike, bytes, bytearray, memoryview, Mapping)
    if isinstance(source, stored) or (hasattr(source, "seek") and hasattr(source, "read")):
        model = open_model(source, limits=limits)
    elif live.holds_state(source):
        model = Model.in_memory(collect(source))
    else:
        raise UsageError(
            f"there are no tensors in a value of type {type(source).__name__}. Give a path, a URL, "
            "a binary file, a model, or its state_dict."
        )
    try:
        return effective_weights(model, dequantize=dequantize, lora=None)
    except BaseException:
        model.close()
        raise
