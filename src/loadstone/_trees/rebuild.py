"""Copying a tree with its leaves replaced."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from loadstone._tensors.tensor import Tensor
from loadstone._trees.naming import SCALARS
from loadstone._trees.opaque import RECORD_PARTS, Opaque
from loadstone._trees.values import tuple_like


def rebuild(
    tree: Any,
    tensor: Callable[[Tensor], Any],
    record: Callable[[Opaque], Any | None] = lambda _: None,
) -> Any:
    """A copy with the same types, sharing and cycles. `record` may replace an Opaque."""
    made: dict[int, Any] = {}
    # Mutable containers are made empty and filled later, so only tuples recurse.
    unfilled: list[tuple[Any, Any]] = []

    def visit(node: Any) -> Any:
        if type(node) in SCALARS:
            return node
        if isinstance(node, Tensor):
            return tensor(node)
        if id(node) in made:
            return made[id(node)]
        new: Any
        if isinstance(node, tuple):
            new = tuple_like(node, map(visit, node))
        elif isinstance(node, set | frozenset):
            members = list(map(visit, node))
            new = type(node)(members) if all(map(_hashable, members)) else members
        elif type(node) is Opaque and (revived := record(node)) is not None:
            new = revived
        elif isinstance(node, dict | list | deque | Opaque):
            new = copy.copy(node)
            unfilled.append((node, new))
        else:
            new = copy.copy(node)
        made[id(node)] = new
        return new

    result = visit(tree)
    while unfilled:
        node, new = unfilled.pop()
        if type(node) is Opaque:
            for part in RECORD_PARTS:
                setattr(new, part, visit(getattr(node, part)))
            continue
        new.clear()
        if isinstance(node, dict):
            for key, value in node.items():
                # A record stays the key that it was: two revived ones could turn out equal.
                real = visit(key) if isinstance(key, Tensor) else key
                new[real if _hashable(real) else key] = visit(value)
        else:
            new.extend(map(visit, node))
    return result


def _hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
