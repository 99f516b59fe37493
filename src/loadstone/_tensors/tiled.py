"""Tensors put together from boxes of other tensors."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, shape_of
from loadstone._engine.computed import Computed
from loadstone._engine.evaluation import SHALLOW, Part, Request
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.views import view
from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._numpy import Array

Tile = tuple[Shape, Node]
"""A part, and the index of its first element in the whole."""

_MANY = 32  # tiles
_MOST_CUT_AXES = 8  # the check below takes two to that power for each tile


class Tiled(Computed):
    """The tiles must cover the shape exactly once, unless that is `checked` already.

    `file` and `what` go into the refusal.
    """

    __slots__ = ("_axis", "_order", "_origins", "_reaches", "_starts")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        tiles: Sequence[Tile],
        file: str | None = None,
        what: str = "a tensor",
        *,
        checked: bool = False,
    ) -> None:
        if not checked and (fault := _fault(shape, dtype, tiles)):
            raise DamagedError(file, f"the parts of {what} {fault}. {GET_AGAIN}")
        tiles = [tile for tile in tiles if 0 not in tile[1].shape]
        # Sorted along the most finely cut axis, so that a box finds its tiles quickly.
        self._axis = axis = max(
            range(len(shape)), key=lambda axis: len({at[axis] for at, _ in tiles}), default=0
        )
        if shape:
            tiles.sort(key=lambda tile: tile[0][axis])
            self._starts = [at[axis] for at, _ in tiles]
            ends = (at[axis] + node.shape[axis] for at, node in tiles)
            self._reaches = list(itertools.accumulate(ends, max))
        super().__init__(shape, dtype, *[node for _, node in tiles])
        self._origins = tuple(at for at, _ in tiles)
        self._order = tiles[0][1].order() if tiles else super().order()
        if len(tiles) > _MANY:  # or every piece would take a sliver of every tile
            self._order = (axis, *(other for other in self._order if other != axis))

    @property
    def tiles(self) -> list[Tile]:
        return list(zip(self._origins, self.operands, strict=True))

    def order(self) -> Shape:
        return self._order

    def shallow_weight(self) -> int:
        return max((node.weight() for node in self.operands), default=self.dtype.itemsize)

    def parameters(self) -> Hashable:
        return self._origins or id(self)

    def cropped(self, box: Box) -> Node | None:
        if self.height > SHALLOW:
            return None
        axes = tuple(range(len(box)))
        tiles = [
            (tuple(cut.start for cut in place), view(node, inner, axes))
            for node, inner, place in self._overlaps(box)
        ]
        if len(tiles) == 1:
            return tiles[0][1]
        return Tiled(shape_of(box), self.dtype, tiles, checked=True)

    def _overlaps(self, box: Box) -> Iterator[tuple[Node, Box, list[slice]]]:
        """Each tile that a box meets, with the box of it that is met and its place in the box."""
        near = range(len(self.operands))
        if box:
            span = box[self._axis]
            first = bisect.bisect_right(self._reaches, span[0])
            near = near[first : bisect.bisect_right(self._starts, span[-1])]
        for number in near:
            node, inner, place = self.operands[number], [], []
            for span, start, size in zip(box, self._origins[number], node.shape, strict=True):
                cut = slice(bisect.bisect_left(span, start), bisect.bisect_left(span, start + size))
                part = span[cut]
                inner.append(range(part.start - start, part.stop - start, part.step))
                place.append(cut)
            if all(inner):
                yield node, tuple(inner), place

    def needs(self, box: Box) -> Sequence[Request]:
        return [(node, inner) for node, inner, _ in self._overlaps(box)]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        for (_, _, place), part in zip(self._overlaps(box), parts, strict=True):
            index: tuple[Any, ...] = (*place, ...)
            part.fill(out[index])


def join(parts: Sequence[Node], axis: int) -> Node:
    """Concatenate nodes that agree in dtype and in every other axis.

    A tensor that grows in a loop becomes a balanced tree, so that neither growing it nor reading
    it takes quadratic time.
    """
    if len(parts) <= _MANY:
        parts = [inner for part in parts for inner in _joined_parts(part, axis)]
        while len(parts) > _MANY:
            runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.height)]
            longest = max(runs, key=len)
            if len(longest) == 1:
                break
            longest[:] = [_join(longest, axis)]
            parts = [part for run in runs for part in run]
    return _join(parts, axis)


def _joined_parts(node: Node, axis: int) -> Sequence[Node]:
    """The parts of a short concatenation along that axis, or else the node."""
    if isinstance(node, Tiled) and node._axis == axis and 0 < len(node.operands) <= _MANY:
        lengths = sum(part.shape[axis] for part in node.operands)
        if lengths == node.shape[axis] and all(sum(at) == at[axis] for at in node._origins):
            return node.operands
    return [node]


def _join(parts: Sequence[Node], axis: int) -> Node:
    shape = parts[0].shape
    before, after = (0,) * axis, (0,) * (len(shape) - axis - 1)
    *starts, size = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    tiles = [((*before, start, *after), part) for start, part in zip(starts, parts, strict=True)]
    return Tiled((*shape[:axis], size, *shape[axis + 1 :]), parts[0].dtype, tiles, checked=True)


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
