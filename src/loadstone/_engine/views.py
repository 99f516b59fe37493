"""Indexing, transposing and reshaping. A stored tensor stays stored wherever strides can say it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from math import prod

from loadstone._engine.boxes import (
    Box,
    Shape,
    as_slice,
    c_strides,
    cut,
    finest,
    matching_axes,
    shape_of,
    whole,
)
from loadstone._engine.computed import Computed, Nibbles, PackedNibbles
from loadstone._engine.evaluation import Part, Request
from loadstone._engine.node import PIECE, Node
from loadstone._engine.passes import Kept
from loadstone._engine.reader import Reader
from loadstone._engine.reshaped import Reshaped
from loadstone._engine.stored import Stored
from loadstone._numpy import Array, np

# Each reshape across transposed axes splits a box into several. Past this many, a chain of them is
# worked out step by step, or its time would grow exponentially.
_MOST_TANGLES = 2
_FEW_PIECES = 4  # reading the source this many times costs about as much as a temporary copy
_SHORT_RUN = 1024  # bytes

Axes = tuple[int | None, ...]
"""For each axis of a view, the axis that it comes from, or None for a new one of size 1."""


def view(node: Node, picks: tuple[range, ...], axes: Axes) -> Node:
    """Take a range, rising or falling, of each axis. Those left out of `axes` pick one index."""
    if picks == whole(node.shape) and axes == tuple(range(len(picks))):
        return node
    if isinstance(node, _View) and all(picks) and 0 not in node.shape:
        inner = tuple(None if axis is None else node.axes[axis] for axis in axes)
        return view(node.operands[0], node.picked(picks), inner)
    is_whole = picks == whole(node.shape)
    if isinstance(node, Reshaped):
        if is_whole and (transposed := _transposed_under(node, axes)):
            return transposed
        if _base(node) is not node.operands[0] and prod(shape_of(picks)) * node.weight() <= PIECE:
            node = Reshaped(node.shape, _base(node))
    is_crop = node.height and not is_whole and all(p and p.step == 1 for p in picks)
    if is_crop and (part := node.cropped(picks)):
        return view(part, whole(part.shape), axes)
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
    if isinstance(node, Reshaped):
        return reshape(_base(node), shape)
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
    reshaped = Reshaped(shape, node)
    if reshaped.tangles == node.tangles:
        return reshaped
    if node.tangles and (node.tangles >= _MOST_TANGLES or _is_transposed(node)):
        return Reshaped(shape, Kept(_with_kept_base(node)), tangled=True)
    return Reshaped(shape, _Straightened(node), tangled=True) if _is_scattered(node) else reshaped


class _Straightened(Kept):
    """A transposed tensor put in C order first, which only a read of much of it gains from."""

    __slots__ = ()


def _base(node: Reshaped) -> Node:
    (base,) = node.operands
    return base.operands[0] if isinstance(base, _Straightened) else base


def _is_transposed(node: Node) -> bool:
    """Whether its last axis is not the source's fastest."""
    axes = [axis for axis in node.order() if node.shape[axis] > 1]
    return axes[-1] != max(axes)


def _with_kept_base(node: Node) -> Node:
    """A view of a tangled reshape is slow to read in tiles, unless that has a base in C order."""
    if isinstance(node, _View) and isinstance(inner := node.operands[0], Reshaped):
        base = inner.operands[0]
        if inner.tangles > base.tangles and not isinstance(base, Kept):
            inner = Reshaped(inner.shape, Kept(base), tangled=True)
            return _View(node.shape, inner, node.picks, node.axes)
    return node


def _is_scattered(node: Node) -> bool:
    """Whether a piece in C order would be a great many short runs of the source."""
    room = max(1, PIECE // node.weight())
    if prod(node.shape) <= _FEW_PIECES * room:
        return False
    box, run = next(cut(node.shape, room, tuple(range(len(node.shape))), room)), 1
    for axis in reversed(node.order()):
        run *= len(box[axis])
        if len(box[axis]) < node.shape[axis]:
            break
    return run * node.dtype.itemsize < _SHORT_RUN


def _transposed_under(node: Reshaped, axes: Axes) -> Node | None:
    """A reshaped stored tensor, transposed by its strides, so that a chain stays one step long."""
    base = _base(node)
    fine = finest(base.shape, node.shape) if isinstance(base, Stored) and base.nbytes else None
    if fine is None:
        return None
    splits = {new.start: old for old, new in matching_axes(fine, node.shape) if new}
    order = [split for axis in axes if axis is not None for split in splits[axis]]
    shape = tuple(1 if axis is None else node.shape[axis] for axis in axes)
    return reshape(transpose(reshape(base, fine), order), shape)


def is_view(node: Node) -> bool:
    """Whether it only moves the elements of a tensor that is not computed."""
    while isinstance(node, _View | Reshaped | Kept):
        node = node.operands[0]
    return not node.height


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
