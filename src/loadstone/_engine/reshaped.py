"""A reshape that strides cannot express."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from loadstone._engine.boxes import Box, Shape, c_strides, flat_boxes, matching_axes, shape_of
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed
from loadstone._engine.evaluation import Part, Request
from loadstone._engine.node import PIECE, Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np


class Reshaped(Computed):
    """Within each group of matching axes, a box lies in one run of flat indexes.

    The base fills those runs, and the box is then a strided view of them.
    """

    __slots__ = ("_groups", "_order")

    def __init__(self, shape: Shape, base: Node, *, tangled: bool = False) -> None:
        super().__init__(shape, base.dtype, base)
        self._groups = [] if 0 in shape else matching_axes(base.shape, shape)
        places = {axis: place for place, axis in enumerate(base.order())}
        groups = sorted(self._groups, key=lambda group: places[group[0][-1]] if group[0] else -1)
        self._order = tuple(axis for _, new in groups for axis in new) or super().order()
        if tangled or any(_is_crossed(base.shape, old, places) for old, _ in self._groups):
            self.tangles += 1

    def shallow_weight(self) -> int:
        return self.operands[0].weight()

    def order(self) -> Shape:
        return self._order

    def _spans(self, box: Box) -> list[range]:
        spans = []
        for _, new in self._groups:
            first = last = 0
            for axis in new:
                first = first * self.shape[axis] + box[axis][0]
                last = last * self.shape[axis] + box[axis][-1]
            spans.append(range(first, last + 1))
        return spans

    def _choices(self, spans: list[range]) -> Iterator[tuple[tuple[slice, Box], ...]]:
        """Each box of the base that the runs hold, as one box of each group and its place."""
        shape = self.operands[0].shape
        groups = zip(self._groups, spans, strict=True)
        return itertools.product(*[_placed(shape[o.start : o.stop], s) for (o, _), s in groups])

    def needs(self, box: Box) -> Sequence[Request]:
        spans = self._spans(box)
        size = prod(map(len, spans))
        if size > prod(shape_of(box)) and size * self.weight() > PIECE // 2:
            return []  # too much that is not wanted: `assemble` splits the box
        return [
            (self.operands[0], tuple(span for _, part in choice for span in part))
            for choice in self._choices(spans)
        ]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        spans = self._spans(box)
        if not parts:
            self._fill_halves(box, out, reader, spans)
            return
        sizes = shape_of(tuple(spans))
        direct = prod(sizes) == out.size and out.flags.c_contiguous
        flat = out.reshape(sizes) if direct else np.empty(sizes, out.dtype)
        for choice, part in zip(self._choices(spans), parts, strict=True):
            places: tuple[Any, ...] = (*(place for place, _ in choice), ...)
            # This reshape only splits axes, so it is always a view.
            part.fill(flat[places].reshape(shape_of(part.box)))
        if not direct:
            layout = []
            for (_, new), stride in zip(self._groups, flat.strides, strict=True):
                strides = c_strides(self.shape[new.start : new.stop], stride)
                for axis, step in zip(new, strides, strict=True):
                    layout.append(box[axis].step * step if len(box[axis]) > 1 else 0)
            copy(out, np.ndarray(out.shape, out.dtype, flat, strides=layout))

    def _fill_halves(self, box: Box, out: Array, reader: Reader, spans: list[range]) -> None:
        """Split a box whose runs hold much that it does not want."""
        groups = self._groups
        waste = [
            len(span) / prod(out.shape[new.start : new.stop])
            for (_, new), span in zip(groups, spans, strict=True)
        ]
        axis = next(a for a in groups[waste.index(max(waste))][1] if out.shape[a] > 1)
        middle = out.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            part = (*box[:axis], box[axis][half], *box[axis + 1 :])
            self.fill(part, out[(slice(None),) * axis + (half,)], reader)


def _is_crossed(shape: Shape, axes: range, places: dict[int, int]) -> bool:
    """Whether axes that are merged do not follow each other in the source."""
    ranks = sorted(places[axis] for axis, size in enumerate(shape) if size > 1)
    merged = [ranks.index(places[axis]) for axis in axes if shape[axis] > 1]
    return any(inner != outer + 1 for outer, inner in itertools.pairwise(merged))


def _placed(shape: Shape, span: range) -> list[tuple[slice, Box]]:
    """The boxes of a run of flat indexes, each with its place in the run."""
    found, start = [], 0
    for box in flat_boxes(shape, span.start, span.stop):
        stop = start + prod(shape_of(box))
        found.append((slice(start, stop), box))
        start = stop
    return found
