"""The part of a model that lies under a prefix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from loadstone._errors import MissingNameError
from loadstone._models import components
from loadstone._models.history import History
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, suggestion
from loadstone._trees.naming import LONE_TENSOR, children


def subtree(model: Model, prefix: str) -> Model:
    """What lies under a prefix, with the prefix removed."""
    if not prefix:
        return model
    if prefix.rstrip("./") in model.components:
        part = components.split(model)[1][prefix.rstrip("./")]
        history = History(prefix=f"{prefix.rstrip('./')}.", notes=model.history.notes)
        if part.tensors:
            return replace(part, history=history).closing_too(model)
    path, start = prefix.removesuffix("."), start_of(model, prefix)
    history = History(prefix=start, notes=model.history.notes)
    tensors = _under(model.tensors, start)
    if not tensors and path in model.tensors:
        tensors = {LONE_TENSOR: model.tensors[path]}
    for node in _descend(model.tree, path):
        part = model.holding(node, history)
        if part.tensors == tensors:
            return part
    flat = {**tensors, **_under(model.extras, start)}
    if not flat:
        prefixes = (n[:i] for n in model.tensors for i, letter in enumerate(n) if letter in "./")
        hint = suggestion(prefix, dict.fromkeys(prefixes))
        raise MissingNameError(
            model.label, f"nothing is under {quoted(prefix)}.{hint} {model.overview()}"
        )
    return model.holding(flat, history)


def start_of(model: Model, prefix: str) -> str:
    """The prefix, with the separator that follows it in the names."""
    if prefix.endswith((".", "/")):
        return prefix
    for start in (f"{prefix}.", f"{prefix}/"):
        if any(name.startswith(start) for name in model.tensors):
            return start
    return f"{prefix}."


def _under(named: Mapping[str, Any], start: str) -> dict[str, Any]:
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


def _descend(node: Any, path: str) -> Iterator[Any]:
    """The containers and tensors that have this path; keys with dots can make it several."""
    for key, child in children(node) or ():
        name = str(key)
        if name == path and (isinstance(child, Tensor) or children(child) is not None):
            yield child
        elif path.startswith(f"{name}."):
            yield from _descend(child, path[len(name) + 1 :])
