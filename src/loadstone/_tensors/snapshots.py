"""Copies of live tensors, to be written while the originals go on changing."""

from __future__ import annotations

from collections.abc import Hashable

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._engine.buffers import allocate
from loadstone._engine.node import Constant
from loadstone._engine.sweep import Named, read_into
from loadstone._tensors.tensor import Tensor, derive, node_of


class _Copy(Constant):
    __slots__ = ()

    def __init__(self, shape: Shape, dtype: DType) -> None:
        super().__init__(allocate(shape, dtype), dtype)

    def may_change(self) -> bool:
        return True  # the next snapshot takes over its memory


class Snapshot:
    """Takes over the memory of the one before: the first use of a page costs more than the copy."""

    def __init__(self, before: Snapshot | None) -> None:
        self._spare: dict[tuple[Shape, DType], list[_Copy]] = {}
        self._copies: dict[Hashable, _Copy] = {}
        self._originals: list[Named] = []
        if before:
            for node in before._copies.values():
                self._spare.setdefault((node.shape, node.dtype), []).append(node)
            before._copies = {}

    def add(self, tensor: Tensor) -> Tensor:
        """The copy, which has no values until `take`. Tied tensors share one."""
        node = node_of(tensor)
        if (identity := node.identity()) not in self._copies:
            spare = self._spare.get((node.shape, node.dtype))
            self._copies[identity] = spare.pop() if spare else _Copy(node.shape, node.dtype)
            self._originals.append((tensor._name, node))
        return derive(tensor, self._copies[identity])

    def take(self) -> None:
        self._spare.clear()
        read_into(self._originals, [node.array for node in self._copies.values()])
        self._originals.clear()
