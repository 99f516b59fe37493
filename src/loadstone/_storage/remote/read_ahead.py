"""What has been read of a file while its index is parsed, and how much to ask for next.

Readers parse in many small reads, and a request costs as much as a megabyte. Nothing here does I/O.
"""

from __future__ import annotations

EDGE = 8 << 10
"""The least that is read at the head and at the tail."""
_BEFORE, _AFTER = 1 << 10, 4 << 10  # margins around a read, for the headers beside it
_NEAR = 16 << 10  # a read that skips no more than this counts as reading on
_MOST_AHEAD = 4 << 20
_MOST_BLOCKS, _MOST_BYTES = 32, 128 << 20


class ReadAhead:
    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: list[tuple[int, memoryview]] = []  # replaced, never changed: threads share it

    def add(self, start: int, data: memoryview) -> None:
        blocks = [*self._blocks, (start, data)][-_MOST_BLOCKS:]
        while len(blocks) > 1 and sum(len(block) for _, block in blocks) > _MOST_BYTES:
            del blocks[0]
        self._blocks = blocks

    def at(self, offset: int) -> memoryview | None:
        """The bytes that are known from this offset on."""
        for start, data in reversed(self._blocks):
            if start <= offset < start + len(data):
                return data[offset - start :]
        return None

    def plan(self, start: int, end: int) -> tuple[int, int]:
        """The range to ask for, given a wanted one whose first byte is not known."""
        blocks = self._blocks
        ends = [(at + len(data), len(data)) for at, data in blocks if at < start]
        reached, step = max(ends, default=(0, EDGE // 2))
        limit = min((at for at, _ in blocks if at > start), default=self._size)
        # An archive's directory tells the scale of the index that precedes its data.
        directory = sum(len(data) for at, data in blocks if at > start)
        if start - reached <= _NEAR:  # reading on, so take twice as much as last time
            start, end = reached, max(end + _BEFORE, reached + min(2 * step, _MOST_AHEAD))
        elif reached <= EDGE and start <= 4 * directory and end - start < _AFTER:
            start, end = reached, end + _AFTER
        else:
            start = max(reached, min(start - _BEFORE, self._size - EDGE))
            end += _AFTER
        return start, min(end, limit)
