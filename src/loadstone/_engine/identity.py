"""Telling whether two graphs of nodes are the same tensor."""

from __future__ import annotations

from collections.abc import Hashable, Sequence


class Identity:
    """Compares as nested tuples would, but in linear time and without recursion."""

    __slots__ = ("_hash", "_label", "_operands")

    def __init__(self, label: Hashable, operands: Sequence[Hashable]) -> None:
        self._label, self._operands = label, operands
        self._hash = hash((label, *operands))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        pending: list[tuple[object, object]] = [(self, other)]
        compared: set[tuple[int, int]] = set()
        while pending:
            ours, theirs = pending.pop()
            if ours is theirs or (id(ours), id(theirs)) in compared:
                continue
            if not isinstance(ours, Identity) or not isinstance(theirs, Identity):
                if isinstance(ours, Identity) or isinstance(theirs, Identity) or ours != theirs:
                    return False
                continue
            if ours._summary() != theirs._summary():
                return False
            compared.add((id(ours), id(theirs)))
            pending += zip(ours._operands, theirs._operands, strict=True)
        return True

    def _summary(self) -> tuple[int, int, Hashable]:
        return self._hash, len(self._operands), self._label
