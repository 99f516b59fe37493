"""The metadata that goes along with a model's tensors."""

from __future__ import annotations

import json

from loadstone._engine.stored import Stored
from loadstone._formats.writing import Layout
from loadstone._models.model import Model
from loadstone._storage.base import Root


def text_metadata(model: Model) -> dict[str, str]:
    """Its metadata as writers take it."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in model.metadata.items()
    }


def is_from_torch(model: Model) -> bool:
    modules = (module for module, _ in model.origin.imports)
    return model.format.startswith("torch") or any(name.startswith("torch") for name in modules)


def keeps_bytes(model: Model, layout: Layout) -> bool:
    """Whether the new file's tensor data is the source file's, byte for byte."""
    if model.format != "safetensors" or model.history.left_out or model.history.sources:
        return False
    shifts: set[tuple[Root, int]] = set()
    for offset, _, node in layout.placements:
        if not isinstance(node, Stored) or node.strides is not None:
            return False
        shifts.add((node.source.root, (node.source.position(node.offset) or 0) - offset))
    if len(shifts) != 1:
        return False
    ((root, shift),) = shifts
    start = 8 + int.from_bytes(root.read(0, 8), "little")
    return (layout.placements[0].offset + shift, layout.size + shift) == (start, root.size)
