"""Copying many small tensors as plain bytes, where the engine's work for each would dominate."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from math import prod

from loadstone._engine.reader import ChecksumTracker, Reader, blame
from loadstone._engine.stored import Stored
from loadstone._errors import DamagedError
from loadstone._formats.writing import Placement
from loadstone._storage.base import Root

_SMALL = 32 << 10
_FEWEST = 256  # with fewer, the engine's threads do as well
_WINDOW = 4 << 20  # read at once

# Where its record starts and ends in the source file, its offset in the target, its size, and
# its index among the placements. Plain tuples, as there are very many.
_Copy = tuple[int, int, int, int, int]
Write = Callable[[int, memoryview], None]


class SmallTensors:
    """Those placements that are a few bytes in a row of a local file, and so need no decoding."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._copies: dict[Root, list[_Copy]] = {}
        self.others: list[int] = []
        """The indexes of the rest."""
        for index, (offset, _, node) in enumerate(placements):
            if type(node) is Stored and node.strides is None and node.byteorder == "little":
                source, size = node.source, prod(node.shape) * node.dtype.itemsize
                if 0 < size <= _SMALL and (size == source.size or source is source.root):
                    root, start, end = source.extent(node.offset, node.offset + size)
                    if not root.threads and end - start <= 2 * _SMALL:
                        self._copies.setdefault(root, []).append((start, end, offset, size, index))
                        continue
            self.others.append(index)
        if len(placements) - len(self.others) < _FEWEST:
            self._copies, self.others = {}, list(range(len(placements)))

    def copy(self, write: Write, seen: Callable[[int, memoryview], None] | None) -> None:
        """`write` takes an offset and bytes; `seen` an index and that placement's bytes."""
        reader = Reader(ChecksumTracker())
        try:
            for root, copies in self._copies.items():
                copies.sort()
                for start, end, window in _windows(copies, root.gap):
                    with root.holding(start, end):
                        self._copy_window(window, reader, write, seen)
        except DamagedError as error:
            raise blame(error, reader.name) from None
        reader.tracker.finish()

    def _copy_window(
        self,
        window: list[_Copy],
        reader: Reader,
        write: Write,
        seen: Callable[[int, memoryview], None] | None,
    ) -> None:
        window.sort(key=operator.itemgetter(2))
        buffer = memoryview(bytearray(sum(map(operator.itemgetter(3), window))))
        filled = written = 0
        run_offset = window[0][2]
        for _, _, offset, size, index in window:
            if offset != run_offset + filled - written:
                write(run_offset, buffer[written:filled])
                run_offset, written = offset, filled
            _, reader.name, node = self._placements[index]
            assert isinstance(node, Stored)
            data = buffer[filled : filled + size]
            reader.read(node.source, node.offset, data)
            filled += size
            if seen:
                seen(index, data)
        write(run_offset, buffer[written:filled])


def _windows(copies: list[_Copy], gap: int) -> Iterator[tuple[int, int, list[_Copy]]]:
    """Neighbours in the source, with the range that covers them."""
    first, size = 0, 0
    start, end = copies[0][:2]
    for place, copy in enumerate(copies):
        if copy[0] > end + gap or copy[1] - start > _WINDOW or size > _WINDOW:
            yield start, end, copies[first:place]
            first, size, start, end = place, 0, copy[0], copy[1]
        size += copy[3]
        if copy[1] > end:
            end = copy[1]
    yield start, end, copies[first:]
