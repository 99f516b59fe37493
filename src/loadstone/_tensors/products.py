"""The matrix product of two nodes, such as LoRA's `matmul(up, down)`.

A BLAS rounds differently for different sizes and numbers of threads. So it is held to one thread,
and always given the same tiles of a fixed grid, whatever box is asked for. Any slice then has the
bytes that it has in the whole.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from loadstone._codecs.floats import Typed, cast_into
from loadstone._dtypes import FLOAT32, DType
from loadstone._engine.boxes import Box, as_slice
from loadstone._engine.computed import Computed, broadcast_box
from loadstone._engine.evaluation import SHALLOW
from loadstone._engine.node import Node
from loadstone._engine.passes import Kept
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._tensors.blas import one_blas_thread

_THIN = 128  # an inner size up to which the operands cost little beside the result
_THIN_TILE, _TILE = (32, 2048), (256, 512)  # rows and columns
_INNER = 512  # terms that are summed in one call
_BAND = 1 << 18  # elements of an operand that are read at a time


def matmul(left: Node, right: Node, dtype: DType = FLOAT32) -> Node:
    """(..., m, k) by (..., k, n), with the operands cast to `dtype`, which NumPy must have.

    The operands have one rank, of 2 or more, and broadcast along leading axes of size 1. Cast the
    result, or use it as an operand, to round it.
    """
    return _Product(_cheap(left), _cheap(right), dtype)


def _cheap(node: Node) -> Node:
    """Each element of an operand is asked for many times."""
    return Kept(node) if node.nesting or node.height > SHALLOW else node


class _Product(Computed):
    __slots__ = ()

    def __init__(self, left: Node, right: Node, dtype: DType) -> None:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        super().__init__((*batch, left.shape[-2], right.shape[-1]), dtype, left, right)
        self.nesting += 1

    def weight(self) -> int:
        return self.dtype.itemsize

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        inner = self.operands[0].shape[-1]
        if not inner:
            out[...] = 0
            return
        height, width = _THIN_TILE if inner <= _THIN else _TILE
        rows = _tiles(box[-2], height, self.shape[-2])
        columns = _tiles(box[-1], width, self.shape[-1])
        with one_blas_thread(), np.errstate(all="ignore"):
            for places in itertools.product(*map(enumerate, box[:-2])):
                batch = tuple(range(index, index + 1) for _, index in places)
                matrix = out[tuple(place for place, _ in places)]
                self._fill_matrix(batch, rows, columns, matrix, reader)

    def _fill_matrix(
        self, batch: Box, rows: list[_Tile], columns: list[_Tile], out: Array, reader: Reader
    ) -> None:
        left, right = self.operands
        for start in range(0, left.shape[-1], _INNER):
            terms = range(start, min(start + _INNER, left.shape[-1]))
            for row_band in _bands(rows, len(terms)):
                reach = _reach(row_band)
                factors = self._matrix(left, (*batch, reach, terms), reader)
                lefts = [factors[_within(tile.span, reach)] for tile in row_band]
                for column in columns:
                    b = self._matrix(right, (*batch, terms, column.span), reader)
                    for row, a in zip(row_band, lefts, strict=True):
                        product = np.matmul(a, b)[row.wanted, column.wanted]
                        if start:
                            out[row.place, column.place] += product
                        else:
                            out[row.place, column.place] = product

    def _matrix(self, node: Node, box: Box, reader: Reader) -> Array:
        """Always a new array, since NumPy calls other routines for other strides."""
        values = node.take(broadcast_box(box, node.shape), reader)
        matrix = Typed.empty(values.shape[-2:], self.dtype)
        cast_into(matrix, Typed(values, node.dtype))
        return matrix.array


class _Tile(NamedTuple):
    """One step of the grid along an axis."""

    span: range
    wanted: slice
    """The part of it that the box holds."""
    place: slice
    """Where that part is in the box."""


def _tiles(wanted: range, step: int, size: int) -> list[_Tile]:
    tiles, at = [], 0
    while at < len(wanted):
        start = wanted[at] - wanted[at] % step
        span = range(start, min(start + step, size))
        place = slice(at, bisect.bisect_left(wanted, span.stop))
        tiles.append(_Tile(span, _within(wanted[place], span), place))
        at = place.stop
    return tiles


def _bands(rows: list[_Tile], width: int) -> Iterator[list[_Tile]]:
    band: list[_Tile] = []
    for tile in rows:
        if band and (tile.span.stop - band[0].span.start) * width > _BAND:
            yield band
            band = []
        band.append(tile)
    yield band


def _reach(band: list[_Tile]) -> range:
    return range(band[0].span.start, band[-1].span.stop)


def _within(part: range, whole: range) -> slice:
    return as_slice(range(part.start - whole.start, part.stop - whole.start, part.step))
