"""A planned file's bytes from first to last, in fixed memory, for a sink that cannot seek."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from loadstone._engine import views
from loadstone._engine.boxes import flat_boxes
from loadstone._engine.buffers import allocate, as_bytes, swap_bytes
from loadstone._engine.node import Node
from loadstone._engine.reader import ChecksumTracker
from loadstone._engine.sweep import read_into
from loadstone._formats.writing import Layout, Placement
from loadstone._progress import Advance

_WINDOW = 32 << 20  # read at once: a few pieces for each of the engine's threads


class _Slab(NamedTuple):
    """Consecutive values of one placement."""

    placement: int
    offset: int
    name: str
    node: Node


def in_order(layout: Layout, advance: Advance | None = None) -> Iterator[bytes | memoryview]:
    """The last bytes come only when the source's checksums have held."""
    frame = sorted(layout.frame(_checksums(layout)), reverse=True)
    reached = 0

    def up_to(end: int) -> Iterator[bytes]:
        nonlocal reached
        while reached < end:
            if frame and frame[-1][0] <= reached:
                offset, data = frame.pop()
                data = data[reached - offset :]
            else:
                data = bytes(min(end, frame[-1][0] if frame else end) - reached)
            reached += len(data)
            yield data

    for slab, values in _read(layout.placements, advance):
        yield from up_to(slab.offset)
        reached += len(values)
        yield values
    yield from up_to(layout.size)


def _checksums(layout: Layout) -> list[int]:
    """They come before the values in the file, so they take a pass of their own."""
    if layout.crc is None:
        return []
    sums = [0] * len(layout.placements)
    for slab, values in _read(layout.placements, None):
        sums[slab.placement] = layout.crc.update(values, sums[slab.placement])
    return sums


def _read(
    placements: Sequence[Placement], advance: Advance | None
) -> Iterator[tuple[_Slab, memoryview]]:
    tracker = ChecksumTracker()
    windows = _windows(placements)
    window = next(windows, None)
    while window:
        arrays = [allocate(slab.node.shape, slab.node.dtype) for slab in window]
        named = [(slab.name, slab.node) for slab in window]
        read_into(named, arrays, advance=advance, tracker=tracker)
        following = next(windows, None)
        if following is None:
            tracker.finish()
        for slab, array in zip(window, arrays, strict=True):
            if sys.byteorder == "big":
                swap_bytes(array, slab.node.dtype)
            yield slab, as_bytes(array)
        window = following


def _windows(placements: Sequence[Placement]) -> Iterator[list[_Slab]]:
    window: list[_Slab] = []
    size = 0
    for index in sorted(range(len(placements)), key=lambda index: placements[index].offset):
        offset, name, node = placements[index]
        for part in _parts(node):
            if window and size + part.nbytes > _WINDOW:
                yield window
                window, size = [], 0
            window.append(_Slab(index, offset, name, part))
            size += part.nbytes
            offset += part.nbytes
    if window:
        yield window


def _parts(node: Node) -> Iterator[Node]:
    count = prod(node.shape)
    if node.nbytes <= _WINDOW:
        yield from [node] if count else []
        return
    step = _WINDOW // node.dtype.itemsize
    for start in range(0, count, step):
        for box in flat_boxes(node.shape, start, min(count, start + step)):
            yield views.view(node, box, tuple(range(len(box))))
