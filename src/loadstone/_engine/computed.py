"""Tensors whose values are worked out from those of others, a box at a time."""

from __future__ import annotations

from collections.abc import Hashable

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.boxes import Box, Shape, as_slice
from loadstone._engine.buffers import copy
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np


class Computed(Node):
    __slots__ = ("operands",)

    def __init__(self, shape: Shape, dtype: DType, *operands: Node) -> None:
        self.shape, self.dtype, self.operands = shape, dtype, operands

    def inputs(self) -> tuple[Node, ...]:
        return self.operands

    def parameters(self) -> Hashable:
        """Whatever else the values depend on. Two nodes that agree in all are the same tensor."""
        return ()

    def identity(self) -> Hashable:
        operands = tuple(node.identity() for node in self.operands)
        return type(self).__qualname__, self.shape, self.dtype, self.parameters(), operands


class Elementwise(Computed):
    """Operands have the rank of the result, and broadcast along their axes of size 1."""

    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        """Write into `out`, which is C-contiguous. All arrays have their carrier dtypes."""
        raise NotImplementedError

    def order(self) -> Shape:
        return max(self.operands, key=lambda node: node.nbytes).order()

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        values = [
            node.take(
                tuple(s if n > 1 else range(1) for s, n in zip(box, node.shape, strict=True)),
                reader,
            )
            for node in self.operands
        ]
        result = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        self.compute(result, reader, *values)
        if result is not out:
            copy(out, result)


class Blockwise(Computed):
    """Each row along the last axis is decoded from the same row of the operands."""

    __slots__ = ()

    def decode(self, *rows: Array) -> Array:
        """From arrays of shape (rows, bytes or items) to one of (rows, self.shape[-1])."""
        raise NotImplementedError

    def weight(self) -> int:
        row = sum(node.weight() * node.shape[-1] for node in self.operands)
        return 2 * self.dtype.itemsize + -(-row // max(1, self.shape[-1]))

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        rows = [
            node.take((*box[:-1], range(node.shape[-1])), reader).reshape(-1, node.shape[-1])
            for node in self.operands
        ]
        values = self.decode(*rows).reshape(*out.shape[:-1], self.shape[-1])
        copy(out, values[..., as_slice(box[-1])])


class Nibbles(Blockwise):
    """The halves of each byte, low one first, along a last axis that grows from 1 to 2."""

    __slots__ = ()

    def __init__(self, packed: Node, dtype: DType = DTYPES["float4_e2m1fn"]) -> None:
        super().__init__((*packed.shape[:-1], 2), dtype, packed)

    def decode(self, *rows: Array) -> Array:
        return np.concatenate([rows[0] & 15, rows[0] >> 4], axis=1)


class PackedNibbles(Blockwise):
    """The reverse of Nibbles."""

    __slots__ = ()

    def __init__(self, pairs: Node) -> None:
        super().__init__((*pairs.shape[:-1], 1), UINT8, pairs)

    def decode(self, *rows: Array) -> Array:
        packed: Array = rows[0][:, :1] & 15 | rows[0][:, 1:] << 4
        return packed
