"""Tensors put together from boxes of other tensors."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._numpy import Array

Tile = tuple[Shape, Node]
"""A part, and the index of its first element in the whole."""

_MOST_CUT_AXES = 8  # the check below takes two to that power for each tile


class Tiled(Node):
    """The tiles must cover the shape exactly once. `file` and `what` go into the refusal."""

    __slots__ = ("_axis", "_longest", "_starts", "tiles")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        tiles: Sequence[Tile],
        file: str | None = None,
        what: str = "a tensor",
    ) -> None:
        self.shape, self.dtype = shape, dtype
        if fault := _fault(shape, dtype, tiles):
            raise DamagedError(file, f"the parts of {what} {fault}. {GET_AGAIN}")
        self.tiles = [tile for tile in tiles if 0 not in tile[1].shape]
        if shape:  # sorted along the most finely cut axis, so that a box finds its tiles quickly
            axis = max(range(len(shape)), key=lambda a: len({at[a] for at, _ in self.tiles}))
            self.tiles.sort(key=lambda tile: tile[0][axis])
            self._axis, self._starts = axis, [at[axis] for at, _ in self.tiles]
            self._longest = max((node.shape[axis] for _, node in self.tiles), default=0)

    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for _, node in self.tiles)

    def order(self) -> Shape:
        return self.tiles[0][1].order() if self.tiles else super().order()

    def weight(self) -> int:
        return max((node.weight() for node in self.inputs()), default=self.dtype.itemsize)

    def identity(self) -> Hashable:
        return tuple((at, node.identity()) for at, node in self.tiles) or id(self)

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        near = self.tiles
        if box:
            span = box[self._axis]
            first = bisect.bisect_right(self._starts, span[0] - self._longest)
            near = near[first : bisect.bisect_right(self._starts, span[-1])]
        for origin, node in near:
            inner, place = [], list[Any]()
            for span, start, size in zip(box, origin, node.shape, strict=True):
                cut = slice(bisect.bisect_left(span, start), bisect.bisect_left(span, start + size))
                part = span[cut]
                inner.append(range(part.start - start, part.stop - start, part.step))
                place.append(cut)
            if all(inner):
                node.fill(tuple(inner), out[(*place, ...)], reader)


def _fault(shape: Shape, dtype: DType, tiles: Sequence[Tile]) -> str | None:
    boxes = []
    for origin, node in tiles:
        if node.dtype is not dtype or not len(origin) == len(node.shape) == len(shape):
            return "differ in dtype or rank"
        if 0 not in node.shape:
            box = [(at, at + size) for at, size in zip(origin, node.shape, strict=True)]
            if any(a < 0 or b > size for (a, b), size in zip(box, shape, strict=True)):
                return "reach outside it"
            boxes.append(box)
    if 0 in shape:
        return None
    axes = [a for a, size in enumerate(shape) if any(box[a] != (0, size) for box in boxes)]
    if len(axes) > _MOST_CUT_AXES:
        return f"are cut along {len(axes)} axes"
    # A box is a signed sum of the orthants at its corners, so tiles add up to the whole exactly
    # when their corners cancel against its corners.
    corners: Counter[Shape] = Counter()
    for sign, box in [(-1, [(0, size) for size in shape]), *((1, box) for box in boxes)]:
        for sides in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(box[axis][side] for axis, side in zip(axes, sides, strict=True))
            corners[corner] += -sign if sum(sides) % 2 else sign
    return "overlap or leave a gap" if any(corners.values()) else None
