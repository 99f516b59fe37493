"""Tensors that lie in a source, with any strides."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, c_strides, merge_near, offsets
from loadstone._engine.buffers import as_bytes, copy, swap_bytes
from loadstone._engine.node import PIECE, Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._storage.base import Extent, Source
from loadstone._storage.editable import EditableFile

_SCRATCH = PIECE // 2
_AT_ONCE = 256 << 10


class Stored(Node):
    """Offset and strides count bytes; no strides means C order. Bounds are checked here."""

    __slots__ = ("byteorder", "offset", "source", "strides")

    def __init__(
        self,
        source: Source,
        offset: int,
        dtype: DType,
        shape: Shape,
        strides: Shape | None = None,
        *,
        byteorder: str = "little",
        what: str = "a tensor",
    ) -> None:
        self.source, self.offset, self.dtype, self.shape = source, offset, dtype, shape
        self.byteorder = byteorder
        if strides is not None:
            step = dtype.itemsize
            for size, stride in zip(reversed(shape), reversed(strides), strict=True):
                if stride != step and size != 1:
                    break
                step *= size
            else:
                strides = None
        self.strides = strides
        start, end = (
            (offset, offset + prod(shape) * dtype.itemsize) if strides is None else self.span()
        )
        if end > start and (start < 0 or end > source.size):
            source.require(start, end - start, what)

    def byte_strides(self) -> Shape:
        return self.strides or c_strides(self.shape, self.dtype.itemsize)

    def span(self) -> tuple[int, int]:
        """The first byte that the tensor touches, and the one after its last."""
        if self.strides is None or 0 in self.shape:
            return self.offset, self.offset + prod(self.shape) * self.dtype.itemsize
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize,
        )

    def like(self, offset: int, shape: Shape, strides: Shape | None) -> Stored:
        """Another view of the same source."""
        return Stored(self.source, offset, self.dtype, shape, strides, byteorder=self.byteorder)

    def rows(self, index: Any) -> Stored | None:
        """`self[index]`, quickly, for one index or a run of them along the first axis.

        None for any other index, and for strides.
        """
        shape = self.shape
        if self.strides is not None or not shape:
            return None
        if type(index) is slice:
            start, stop, step = index.indices(shape[0])
            if step != 1 or not 0 < stop - start < shape[0]:
                return None
            picked = (stop - start, *shape[1:])
        elif type(index) is int and 0 <= index < shape[0]:
            start, picked = index, shape[1:]
        else:
            return None
        part = Stored.__new__(Stored)  # it lies inside, so there is nothing to check
        part.source, part.dtype, part.shape = self.source, self.dtype, picked
        part.offset = self.offset + start * prod(shape[1:]) * self.dtype.itemsize
        part.strides, part.byteorder = None, self.byteorder
        return part

    def read_at_once(self) -> Array | None:
        """The values in their NumPy dtype, if one small read with no checksum to sum gives them."""
        source, dtype = self.source, self.dtype
        size = prod(self.shape) * dtype.itemsize
        if self.strides is not None or self.byteorder != sys.byteorder or not 0 < size <= _AT_ONCE:
            return None
        checksum = source.checksum
        if checksum and size >= source.size - checksum.lead:
            return None
        buffer = bytearray(size)
        source.read_into(self.offset, memoryview(buffer))
        return np.ndarray(self.shape, dtype.numpy, buffer)

    def order(self) -> Shape:
        strides = self.strides
        if strides is None:
            return super().order()
        return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))

    def extent(self) -> Extent | None:
        start, end = self.span()
        return self.source.extent(start, end) if end > start else None

    def identity(self) -> Hashable:
        if 0 in self.shape:  # empty tensors share a place by chance
            return id(self)
        return id(self.source), self.offset, self.dtype, self.shape, self.strides

    def may_change(self) -> bool:
        return isinstance(self.source.root, EditableFile)

    def leaves(self) -> Iterator[Node]:
        yield self

    def problem(self) -> None:
        return None

    def weight(self) -> int:
        return self.dtype.itemsize

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        if self.strides is None and out.shape == self.shape and out.flags.c_contiguous:
            reader.read(self.source, self.offset, as_bytes(out))
        else:
            offset, strides, target = self.offset, [], out
            for axis, (span, stride) in enumerate(zip(box, self.byte_strides(), strict=True)):
                offset += span[-1 if stride < 0 else 0] * stride
                strides.append(abs(stride) * span.step)
                if stride < 0:
                    target = np.flip(target, axis)
            axes = sorted(range(out.ndim), key=lambda axis: -strides[axis])
            self._gather(offset, [strides[axis] for axis in axes], target.transpose(axes), reader)
        if self.byteorder != sys.byteorder:
            swap_bytes(out, self.dtype)

    def _gather(self, offset: int, strides: Sequence[int], out: Array, reader: Reader) -> None:
        """Read elements whose strides fall from axis to axis, merging those that lie near."""
        strides = [stride for stride, size in zip(strides, out.shape, strict=True) if size > 1]
        out = out.squeeze()
        shape = out.shape
        split, run, dense = merge_near(shape, strides, out.itemsize, self.source.root.gap)
        size = prod(shape[:split]) * run
        direct = dense and out.flags.c_contiguous
        if size > _SCRATCH and (split or not direct):
            step = max(1, shape[0] * _SCRATCH // size)
            for row in range(0, shape[0], step):
                self._gather(offset + row * strides[0], strides, out[row : row + step], reader)
            return
        starts = offsets(offset, shape[:split], strides[:split])
        if direct:
            reader.read_runs(self.source, starts, as_bytes(out))
            return
        scratch = np.empty(size, np.uint8)
        reader.read_runs(self.source, starts, scratch.data)
        layout = (*c_strides(shape[:split], run), *strides[split:])
        copy(out, np.ndarray(shape, out.dtype, scratch, strides=layout))
