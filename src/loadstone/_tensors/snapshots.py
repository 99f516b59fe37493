"""Copies of live tensors, to be written while the originals go on changing."""

from __future__ import annotations

from collections.abc import Hashable

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, index_of
from loadstone._engine.buffers import allocate, copy
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import Named, read_into
from loadstone._numpy import Array
from loadstone._tensors.tensor import Tensor, derive, node_of


class _Copy(Node):
    __slots__ = ("array",)

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.array = shape, dtype, allocate(shape, dtype)

    def take(self, box: Box, reader: Reader) -> Array:
        part: Array = self.array[index_of(box)]
        return part

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        copy(out, self.take(box, reader))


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
