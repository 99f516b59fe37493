"""Indexing, transposing and reshaping. A stored tensor stays stored wherever strides can say it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import Any

from loadstone._engine.boxes import (
    Box,
    Shape,
    as_slice,
    c_strides,
    flat_boxes,
    matching_axes,
    shape_of,
    whole,
)
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed, Nibbles, PackedNibbles
from loadstone._engine.evaluation import Part, Request
from loadstone._engine.node import PIECE, Node
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._numpy import Array, np

Axes = tuple[int | None, ...]
"""For each axis of a view, the axis that it comes from, or None for a new one of size 1."""


def view(node: Node, picks: tuple[range, ...], axes: Axes) -> Node:
    """Take a range, rising or falling, of each axis. Those left out of `axes` pick one index."""
    if picks == whole(node.shape) and axes == tuple(range(len(picks))):
        return node
    if isinstance(node, _View) and all(picks):
        inner = tuple(None if axis is None else node.axes[axis] for axis in axes)
        if 0 not in node.shape:
            return view(node.operands[0], node.picked(picks), inner)
    shape = tuple(1 if axis is None else len(picks[axis]) for axis in axes)
    if not isinstance(node, Stored):
        return _View(shape, node, picks, axes)
    old = node.byte_strides()
    offset = node.offset + sum(p.start * stride for p, stride in zip(picks, old, strict=True))
    strides = tuple(0 if axis is None else old[axis] * picks[axis].step for axis in axes)
    return node.like(offset, shape, strides)


def transpose(node: Node, axes: Sequence[int]) -> Node:
    return view(node, whole(node.shape), tuple(axes))


def reshape(node: Node, shape: Shape) -> Node:
    """The same elements in C order. The caller has checked that their number agrees."""
    if shape == node.shape:
        return node
    if isinstance(node, _Reshaped):
        return reshape(node.operands[0], shape)
    if isinstance(node, Stored):
        if node.strides is None or 0 in shape:
            return node.like(node.offset, shape, None)
        strides: list[int] = []
        for old, new in matching_axes(node.shape, shape):
            steps = [(node.shape[a], node.strides[a]) for a in old if node.shape[a] > 1]
            if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(steps)):
                break
            strides += c_strides(shape[new.start : new.stop], steps[-1][1] if steps else 0)
        else:
            return node.like(node.offset, shape, tuple(strides))
    return _Reshaped(shape, node)


def unpack_nibbles(packed: Node, shape: Shape) -> Node:
    """4-bit floats stored two to a byte, as one to a byte."""
    return reshape(Nibbles(reshape(packed, (*packed.shape, 1))), shape)


def pack_nibbles(node: Node) -> Node:
    """An even number of 4-bit floats, as a flat run of bytes."""
    count = prod(node.shape) // 2
    return reshape(PackedNibbles(reshape(node, (count, 2))), (count,))


class _View(Computed):
    __slots__ = ("_order", "axes", "picks")

    def __init__(self, shape: Shape, base: Node, picks: tuple[range, ...], axes: Axes) -> None:
        super().__init__(shape, base.dtype, base)
        self.picks, self.axes = picks, axes
        places = {axis: place for place, axis in enumerate(base.order())}
        ranks = [-1 if axis is None else places[axis] for axis in axes]
        self._order = tuple(sorted(range(len(ranks)), key=ranks.__getitem__))

    def parameters(self) -> Hashable:
        return self.picks, self.axes

    def shallow_weight(self) -> int:
        return self.operands[0].weight()

    def order(self) -> Shape:
        return self._order

    def picked(self, box: Box) -> tuple[range, ...]:
        """What ranges of this view's axes pick from the base."""
        picks = list(self.picks)
        for axis, span in zip(self.axes, box, strict=True):
            if axis is not None:
                pick = picks[axis][as_slice(span)]
                picks[axis] = range(pick[0], pick[0] + 1) if len(pick) == 1 else pick
        return tuple(picks)

    def needs(self, box: Box) -> Sequence[Request]:
        rising = tuple(pick if pick.step > 0 else pick[::-1] for pick in self.picked(box))
        return [(self.operands[0], rising)]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        for place, axis in enumerate(self.axes):
            if axis is not None and self.picks[axis].step < 0:
                out = np.flip(out, place)
        kept = [axis for axis in self.axes if axis is not None]
        out = out.squeeze(tuple(place for place, axis in enumerate(self.axes) if axis is None))
        out = out.transpose(sorted(range(len(kept)), key=kept.__getitem__))
        dropped = [slice(None) if axis in kept else None for axis in range(len(self.picks))]
        parts[0].fill(out[(*dropped, ...)])


class _Reshaped(Computed):
    """Within each group of matching axes, a box lies in one run of flat indexes.

    The base fills those runs, and the box is then a strided view of them.
    """

    __slots__ = ("_groups", "_order")

    def __init__(self, shape: Shape, base: Node) -> None:
        super().__init__(shape, base.dtype, base)
        self._groups = [] if 0 in shape else matching_axes(base.shape, shape)
        places = {axis: place for place, axis in enumerate(base.order())}
        groups = sorted(self._groups, key=lambda group: places[group[0][-1]] if group[0] else -1)
        self._order = tuple(axis for _, new in groups for axis in new) or super().order()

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


def _placed(shape: Shape, span: range) -> list[tuple[slice, Box]]:
    """The boxes of a run of flat indexes, each with its place in the run."""
    found, start = [], 0
    for box in flat_boxes(shape, span.start, span.stop):
        stop = start + prod(shape_of(box))
        found.append((slice(start, stop), box))
        start = stop
    return found
