"""Passing tensors through small buffers, to memory that cannot be read into directly."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod

from loadstone._engine.boxes import Box, cut, index_of, shape_of
from loadstone._engine.reader import ChecksumTracker
from loadstone._engine.ring import Ring
from loadstone._engine.sweep import Named, read_into
from loadstone._engine.views import view
from loadstone._frameworks import Piece
from loadstone._numpy import Array
from loadstone._progress import Advance

BUFFER = 32 << 20
_ALIGNMENT = 64


def buffer_size(tensors: Sequence[Named]) -> int:
    return min(BUFFER, sum(node.nbytes + _ALIGNMENT for _, node in tensors))


def relay(
    tensors: Sequence[Named],
    ring: Ring,
    *,
    verify: bool | None = None,
    thorough: bool = True,
    advance: Advance | None = None,
) -> Iterator[tuple[int, Iterator[Piece]]]:
    """The index of each tensor that is not empty, and its pieces, which are runs in C order.

    A piece lies in the ring, and its copy must begin before the next is taken. The last checksums
    are checked only when the iterator is exhausted.
    """
    pieces = _pieces(tensors, ring, ChecksumTracker(verify, thorough=thorough), advance)
    for index, group in itertools.groupby(pieces, key=lambda item: item[0]):
        yield index, (piece for _, piece in group)


def _pieces(
    tensors: Sequence[Named], ring: Ring, tracker: ChecksumTracker, advance: Advance | None
) -> Iterator[tuple[int, Piece]]:
    for load in _loads(tensors, ring):
        parts = [
            (tensors[index][0], view(tensors[index][1], box, tuple(range(len(box)))))
            for index, box, _ in load
        ]
        read_into(parts, [values for _, _, values in load], advance=advance, tracker=tracker)
        for index, box, values in load:
            yield index, (index_of(box), values)
    tracker.finish()


def _loads(tensors: Sequence[Named], ring: Ring) -> Iterator[list[tuple[int, Box, Array]]]:
    """As many boxes as fit in a buffer at once, each with its place there."""
    load: list[tuple[int, Box, Array]] = []
    buffer, used = ring.take(), 0
    for index, (_, node) in enumerate(tensors):
        if 0 in node.shape:
            continue
        room = len(buffer) // node.dtype.itemsize
        for box in cut(node.shape, room, tuple(range(len(node.shape))), room):
            size = prod(shape_of(box)) * node.dtype.itemsize
            if used + size > len(buffer):
                yield load
                load, buffer, used = [], ring.take(), 0
            values = buffer[used : used + size].view(node.dtype.carrier).reshape(shape_of(box))
            load.append((index, box, values))
            used += size + -size % _ALIGNMENT
    if load:
        yield load
