"""Replacing, adding and removing tensors by name, with a model's nesting kept."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from loadstone._models.history import History
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, bare
from loadstone._trees.plain import FLATTENED

Replacements = Mapping[str, Mapping[str, Tensor]]
"""From a name to the tensors that take its place: none, one or several."""


def replacing(model: Model, replacements: Replacements, history: History) -> Model:
    """The model with each named tensor replaced. It is flattened only if it has to be."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        if name in replacements:
            tensors.update(replacements[name])
        else:
            tensors[name] = tensor
    if type(model.tree) is dict and model.tree.keys() == model.tensors.keys():
        return model.holding(tensors, history)
    parents = {name[: end + 1] for name in replacements for end in _dots(name)}
    nested = model.holding(_edited(model.tree, "", replacements, parents), history)
    if nested.tensors == tensors:
        return nested
    flat = {name: bare(tensor) for name, tensor in tensors.items()} | model.extras
    return model.holding(flat, history).noting(FLATTENED)


def _dots(name: str) -> list[int]:
    return [place for place, letter in enumerate(name) if letter == "."]


def _edited(node: Any, start: str, replacements: Replacements, parents: set[str]) -> Any:
    if not isinstance(node, dict):
        return node
    edited = copy.copy(node)
    edited.clear()
    for key, value in node.items():
        name = f"{start}{key}"
        if name in replacements and isinstance(value, Tensor):
            for new, tensor in replacements[name].items():
                edited[key if new == name else new.removeprefix(start)] = tensor
        elif f"{name}." in parents:
            edited[key] = _edited(value, f"{name}.", replacements, parents)
        else:
            edited[key] = value
    return edited
