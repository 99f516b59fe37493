"""Plain values and containers: what may take their place, and how."""

from __future__ import annotations

import copy
import enum
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from loadstone._frameworks import framework_of
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor
from loadstone._trees import live
from loadstone._trees.values import enum_member, fields_of, is_path

REFILLABLE = (dict, list, set, deque, bytearray)
_COLLECTIONS = (list, tuple, deque, set, frozenset)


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
        return framework.keeps_place(node)
    if isinstance(node, tuple):
        return all(map(stays, node))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return all(map(stays, node.values()))
    return node is None or isinstance(node, REFILLABLE) or not live.is_plain(node)


def retyped(old: Any, new: Any) -> Any:
    """Enums and special containers are stored as plain values, and get back the old one's class.

    Neither argument is changed. Raises ValueError if an enum has no such member.
    """
    if isinstance(old, enum.Enum):
        return new if new is None else enum_member(type(old), new)
    if is_path(old) and (is_path(new) or type(new) is str):
        return type(old)(new)
    if isinstance(old, dict) and isinstance(new, dict):
        return _retyped_dict(old, new)
    if isinstance(old, np.ndarray) and old.dtype.kind in "USTO" and type(new) is list:
        return np.array(new, object if old.dtype.kind == "O" else None)
    if isinstance(old, tuple) and hasattr(old, "_fields"):
        named = new._asdict() if fields_of(new) else new
        if isinstance(named, dict) and named.keys() == set(fields_of(old)):
            new = tuple(named[field] for field in fields_of(old))
    if isinstance(old, _COLLECTIONS) and isinstance(new, _COLLECTIONS) and not fields_of(new):
        return _retyped_collection(old, new)
    return new


def _retyped_dict(old: dict[Any, Any], new: dict[Any, Any]) -> Any:
    kinds = {type(key) for key in old if isinstance(key, enum.Enum)}
    members = {str(member): member for kind in kinds for member in kind}  # keys are stored as text
    keeps_class = type(new) is dict and type(old) is not dict
    result = copy.copy(old if keeps_class else new)
    result.clear()
    for stored, value in new.items():
        key = members.get(stored, stored)
        result[key] = retyped(old[key], value) if key in old else value
    return result


def _retyped_collection(old: Any, new: Any) -> Any:
    if len(old) == len(new) and not isinstance(old, set | frozenset):
        values = list(map(retyped, old, new))
    else:  # it has grown or shrunk, so only a class that all its items share says anything
        first = next(iter(old), None)
        is_special = isinstance(first, enum.Enum) or fields_of(first)
        if not is_special or any(type(item) is not type(first) for item in old):
            return new
        values = [retyped(first, item) for item in new]
    if isinstance(new, deque):
        return deque(values, new.maxlen)
    if type(new) is tuple and len(old) == len(new):
        return getattr(old, "_make", tuple)(values)
    return type(new)(values)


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


def set_attribute(node: Any, name: str, value: Any) -> None:
    if name in getattr(node, "__dict__", ()):
        vars(node)[name] = value
    else:
        object.__setattr__(node, name, value)  # a slot, perhaps a frozen one
