"""Tensor names as a tree, with repeated layers folded."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import human_bytes

_PART = re.compile(r"(?<=[^./][./])")
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)
_DEEPEST = 24

_Cells = tuple[str, str, str]
Row = tuple[str, str, str, str, str]
"""The name with its branch lines, the dtype, the shape, the size and a remark."""
_LONGEST_FOLDED = 200  # characters; the pattern is quadratic in them


class _Branch:
    """Repeated layers share one, so there are about as many as the lines of a folded listing."""

    __slots__ = ("branches", "cells", "look", "nbytes")

    def __init__(
        self, branches: dict[str, _Branch], cells: _Cells | None, nbytes: int, look: int
    ) -> None:
        self.branches, self.cells, self.nbytes = branches, cells, nbytes
        self.look = look
        """Equal for branches that would be printed alike, in whatever order."""


def outline(
    tensors: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    remarks: Mapping[str, str],
    *,
    fold: bool,
    lines: str,
) -> Iterator[Row]:
    """`lines` has the three characters for a branch, the last branch and a line going past."""
    tree: dict[str, Any] = {}  # of dicts, with branches as leaves
    known: dict[Hashable, _Branch] = {}
    looks: dict[Hashable, int] = {}
    for name, tensor in tensors.items():
        node = node_of(tensor)
        remark = "tied" if name in aliases else remarks.get(name) or tensor.encoding or ""
        key = node.dtype.name, node.shape, remark
        if key not in known:
            cells = node.dtype.name, str(list(node.shape)), remark
            size = 0 if name in aliases else node.nbytes
            known[key] = _Branch({}, cells, size, looks.setdefault(key, len(looks)))
        *path, last = _PART.split(name, _DEEPEST)
        below = tree
        for part in path:
            below = below.get(part) or below.setdefault(part, {})
        below[last] = known[key]
    return _rows(_shared(tree, known, looks), None, fold, lines)


def _shared(
    tree: dict[str, Any], known: dict[Hashable, _Branch], looks: dict[Hashable, int]
) -> _Branch:
    for part, below in tree.items():
        if type(below) is dict:
            tree[part] = _shared(below, known, looks)
    key = tuple(tree.items())
    if key not in known:
        look = looks.setdefault(frozenset((part, child.look) for part, child in key), len(looks))
        known[key] = _Branch(tree, None, sum(child.nbytes for _, child in key), look)
    return known[key]


def _rows(parent: _Branch, indent: str | None, fold: bool, lines: str) -> Iterator[Row]:
    groups = _folded(parent) if fold else [(k, b, 1) for k, b in parent.branches.items()]
    for place, (label, branch, count) in enumerate(groups):
        while len(branch.branches) == 1 and branch.cells is None:
            ((key, branch),) = branch.branches.items()
            label += key
        last = place == len(groups) - 1
        stem = "" if indent is None else f"{indent}{lines[last]} "
        dtype, shape, remark = branch.cells or ("", "", "")
        label = stem + (label if branch.cells else label.removesuffix("."))
        size = "" if remark == "tied" else human_bytes(branch.nbytes)
        yield label, dtype, shape, size, f"x{count} {remark}".strip() if count > 1 else remark
        below = "" if indent is None else indent + ("  " if last else f"{lines[2]} ")
        yield from _rows(branch, below, fold, lines)


def _folded(parent: _Branch) -> list[tuple[str, _Branch, int]]:
    """Siblings that differ only in a number, as one line for each run of numbers."""
    families: dict[Hashable, list[tuple[int, str]]] = {}
    for key, branch in parent.branches.items():
        match = _LAST_NUMBER.fullmatch(key) if len(key) < _LONGEST_FOLDED else None
        family: Hashable = (match[1], match[3], branch.look) if match else key
        families.setdefault(family, []).append((int(match[2]) if match else 0, key))
    groups = []
    for family, members in families.items():
        members.sort()
        if len(members) == 1 or not isinstance(family, tuple):
            groups.append((members[0][1], parent.branches[members[0][1]], 1))
            continue
        spans = []
        for _, run in itertools.groupby(enumerate(members), lambda pair: pair[1][0] - pair[0]):
            numbers = [number for _, (number, _) in run]
            spans.append(f"{numbers[0]}..{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]))
        shown = ",".join(spans if len(spans) <= 6 else [*spans[:3], "...", spans[-1]])
        label = f"{family[0]}{{{shown}}}{family[1]}"
        groups.append((label, parent.branches[members[0][1]], len(members)))
    return groups
