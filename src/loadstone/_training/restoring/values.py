"""Plain values and containers: what may take their place, and how."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from loadstone._frameworks import framework_of
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor
from loadstone._training.restoring.tensors import is_writable
from loadstone._trees import live

REFILLABLE = (dict, list, set, deque, bytearray)


def can_grow(node: Any, path: str | None, saved: Any) -> bool:
    """Whether a plain value may be standing in for tensors that do not exist yet."""
    if node is None:  # a layer built without a bias is another layer, not an empty one
        return (path or "").rpartition(".")[2] not in ("weight", "bias")
    if isinstance(saved, Tensor):
        return saved.shape in ((), (1,))
    return isinstance(node, (dict, *live.SEQUENCES))


def stays(node: Any) -> bool:
    """Whether restoring changes this object, instead of making another."""
    if framework := framework_of(node):
        return is_writable(node, framework)
    if isinstance(node, tuple):
        return all(map(stays, node))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return all(map(stays, node.values()))
    return node is None or isinstance(node, REFILLABLE) or not live.is_plain(node)


def retyped(old: Any, new: Any) -> Any:
    """Special containers are stored as plain ones, and get their class from what they replace."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new.keys() & old.keys():
            new[key] = retyped(old[key], new[key])
        return refill(copy.copy(old), new) if type(new) is dict and type(old) is not dict else new
    if isinstance(old, np.ndarray) and type(new) is list:  # of strings or objects
        return np.array(new, object if old.dtype.kind == "O" else None)
    if isinstance(old, list | tuple) and type(new) in (list, tuple) and len(old) == len(new):
        values = map(retyped, old, new)
        return list(values) if type(new) is list else getattr(old, "_make", tuple)(values)
    return new


def refill(container: Any, content: Any) -> Any:
    """The same container with other contents, so that all who hold it see them."""
    if isinstance(container, dict) and type(content) in (dict, type(container)):
        container.clear()
        for key, value in content.items():
            container[key] = value
    elif isinstance(container, set) and isinstance(content, set):
        container.clear()
        container.update(content)
    elif isinstance(container, list | deque | bytearray) and type(content) in (
        list,
        type(container),
    ):
        container.clear()
        container.extend(content)
    else:
        return content
    return container
