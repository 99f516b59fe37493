"""Copying many small tensors as plain bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loadstone._engine.reader import ChecksumTracker, Reader
from loadstone._engine.small import FEWEST, batches, read_small, small_extent
from loadstone._formats.writing import Placement

Write = Callable[[int, memoryview], None]


class SmallTensors:
    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._extents = [small_extent(placement.node) for placement in placements]
        self._small = [index for index, extent in enumerate(self._extents) if extent]
        if len(self._small) < FEWEST:
            self._small, self._extents = [], [None] * len(placements)
        self.others = [index for index, extent in enumerate(self._extents) if not extent]
        """The indexes of the placements that are left to the engine."""

    def copy(self, write: Write, seen: Write | None) -> None:
        """`write` takes an offset and bytes; `seen` an index and that placement's bytes."""
        reader, placements = Reader(ChecksumTracker()), self._placements
        for batch in batches(self._small):
            wanted = [(*placements[i][1:], extent) for i in batch if (extent := self._extents[i])]
            run: list[bytearray] = []
            start = end = placements[batch[0]].offset
            for index, data in zip(batch, read_small(wanted, reader), strict=True):
                if (offset := placements[index].offset) != end:
                    write(start, memoryview(b"".join(run)))
                    run, start = [], offset
                run.append(data)
                end = offset + len(data)
                if seen:
                    seen(index, memoryview(data))
            write(start, memoryview(b"".join(run)))
        reader.tracker.finish()
