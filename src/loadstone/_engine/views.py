"""Indexing, transposing and reshaping. A stored tensor stays stored wherever strides can say it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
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
    return _Reshaped(shape, node.dtype, node)


def unpack_nibbles(packed: Node, shape: Shape) -> Node:
    """4-bit floats stored two to a byte, as one to a byte."""
    return reshape(Nibbles(reshape(packed, (*packed.shape, 1))), shape)


def pack_nibbles(node: Node) -> Node:
    """An even number of 4-bit floats, as a flat run of bytes."""
    count = prod(node.shape) // 2
    return reshape(PackedNibbles(reshape(node, (count, 2))), (count,))


class _View(Computed):
    __slots__ = ("_axes", "_picks")

    def __init__(self, shape: Shape, base: Node, picks: tuple[range, ...], axes: Axes) -> None:
        super().__init__(shape, base.dtype, base)
        self._picks, self._axes = picks, axes

    def parameters(self) -> Hashable:
        return self._picks, self._axes

    def weight(self) -> int:
        return self.operands[0].weight()

    def order(self) -> Shape:
        places = {axis: place for place, axis in enumerate(self.operands[0].order())}
        ranks = [-1 if axis is None else places[axis] for axis in self._axes]
        return tuple(sorted(range(len(ranks)), key=ranks.__getitem__))

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        picks = list(self._picks)
        for place, (axis, span) in enumerate(zip(self._axes, box, strict=True)):
            if axis is not None:
                picks[axis] = picks[axis][as_slice(span)]
                if picks[axis].step < 0:
                    out = np.flip(out, place)
        kept = [axis for axis in self._axes if axis is not None]
        out = out.squeeze(tuple(place for place, axis in enumerate(self._axes) if axis is None))
        out = out.transpose(sorted(range(len(kept)), key=kept.__getitem__))
        out = np.expand_dims(out, [axis for axis in range(len(picks)) if axis not in kept])
        rising = tuple(pick if pick.step > 0 else pick[::-1] for pick in picks)
        self.operands[0].fill(rising, out, reader)


class _Reshaped(Computed):
    __slots__ = ()

    def weight(self) -> int:
        return self.operands[0].weight()

    def order(self) -> Shape:
        base = self.operands[0]
        if 0 in self.shape:
            return super().order()
        places = {axis: place for place, axis in enumerate(base.order())}
        groups = matching_axes(base.shape, self.shape)
        groups.sort(key=lambda group: places[group[0][-1]] if group[0] else -1)
        return tuple(axis for _, new in groups for axis in new)

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        # Within each group of axes the box lies in one run of flat indexes. The base fills those
        # runs, and the box is then a strided view of them.
        base = self.operands[0]
        groups = matching_axes(base.shape, self.shape)
        spans, steps = [], []
        for _, new in groups:
            strides = c_strides(self.shape[new.start : new.stop], 1)
            pairs = list(zip(box[new.start : new.stop], strides, strict=True))
            spans.append(
                range(sum(s[0] * n for s, n in pairs), sum(s[-1] * n for s, n in pairs) + 1)
            )
            steps.append([s.step * n if len(s) > 1 else 0 for s, n in pairs])
        size = prod(map(len, spans))
        if size > out.size and size * self.weight() > PIECE // 2:
            self._fill_halves(box, out, reader, groups, spans)
            return
        direct = size == out.size and out.flags.c_contiguous
        sizes = shape_of(tuple(spans))
        flat = out.reshape(sizes) if direct else np.empty(sizes, out.dtype)
        parts = [
            _placed(base.shape[old.start : old.stop], span)
            for (old, _), span in zip(groups, spans, strict=True)
        ]
        for choice in itertools.product(*parts):
            inner = tuple(span for _, part in choice for span in part)
            # This reshape only splits axes, so it is always a view.
            places: tuple[Any, ...] = (*(place for place, _ in choice), ...)
            target = flat[places].reshape(shape_of(inner))
            base.fill(inner, target, reader)
        if not direct:
            layout = [n * s for group, s in zip(steps, flat.strides, strict=True) for n in group]
            copy(out, np.ndarray(out.shape, out.dtype, flat, strides=layout))

    def _fill_halves(
        self,
        box: Box,
        out: Array,
        reader: Reader,
        groups: list[tuple[range, range]],
        spans: list[range],
    ) -> None:
        """Split a box whose runs hold much that it does not want."""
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
