"""A long deflate stream, such as a .tar.gz, made readable at any offset in fixed memory.

Copies of the decoder are kept at intervals, and a read starts from the nearest one before it.
"""

from __future__ import annotations

import copy
from typing import Any

from zlib_ng import zlib_ng

from loadstone._errors import CUT_SHORT, GET_AGAIN, DamagedError
from loadstone._storage.base import Root, Source

GZIP, ZLIB, RAW = 31, 15, -15
"""zlib's numbers for the three wrappings of a stream."""

_BLOCK = 256 << 10
_FEED = 32 << 10  # a copy of the decoder keeps what it has not used of this
_MOST_MARKS = 512  # of about 70 kB each
_LEAST_SPACING = 4  # in blocks
_MOST_PARKED = 16  # one for each thread of a job
_MOST_CACHED = 32

BlockCache = dict[tuple[object, int], bytes]
"""The blocks that were decoded last. The members of one archive share one."""


class _Cursor:
    """A decoder, at the start of a block."""

    def __init__(self, stored: Source, wrapping: int) -> None:
        self._stored, self._wrapping = stored, wrapping
        self._decoder: Any = zlib_ng.decompressobj(wrapping)
        self._used, self._ahead = 0, memoryview(b"")
        self.index = self.crc = 0

    def copy(self) -> _Cursor:
        twin = copy.copy(self)
        twin._decoder, twin._ahead = self._decoder.copy(), memoryview(b"")
        return twin

    @property
    def finished(self) -> bool:
        return bool(self._decoder.eof)

    def next_block(self) -> bytes:
        """A short one is the last."""
        parts, missing = [], _BLOCK
        while missing and (not self.finished or self._start_next_member()):
            parts.append(self._decode(missing))
            missing -= len(parts[-1])
        block = b"".join(parts)
        self.index += 1
        if self._wrapping == RAW:  # the others have a checksum that zlib checks
            self.crc = zlib_ng.crc32(block, self.crc)
        return block

    def _decode(self, most: int) -> bytes:
        stored, decoder = self._stored, self._decoder
        if not self._ahead:
            size = min(max(8 * _FEED, stored.root.run), stored.size - self._used)
            self._ahead = memoryview(stored.read(self._used, size))
        fed = self._ahead[:_FEED]
        try:
            data: bytes = decoder.decompress(fed, most)
        except zlib_ng.error as error:  # type: ignore[misc]
            cause = f"{stored.describe()} cannot be decompressed, or fails its checksum."
            raise DamagedError(stored.name, f"{cause} {GET_AGAIN}") from error
        if not (fed or data or decoder.eof):
            raise DamagedError(stored.name, f"the compressed data stops unfinished. {CUT_SHORT}")
        used = len(fed) - len(decoder.unused_data if decoder.eof else decoder.unconsumed_tail)
        self._used, self._ahead = self._used + used, self._ahead[used:]
        return data

    def _start_next_member(self) -> bool:
        """Streams may follow one another, as bgzip and repeated saves write them."""
        left = self._stored.size - self._used
        if self._wrapping == RAW or not any(self._stored.read(self._used, min(left, 16))):
            return False
        self._decoder = zlib_ng.decompressobj(self._wrapping)
        return True


class Inflating(Root):
    """Threads share it without a lock: each takes a cursor out, and puts it back afterwards."""

    def __init__(
        self,
        stored: Source,
        wrapping: int,
        label: str,
        size: int = 0,
        crc: int | None = None,
        cache: BlockCache | None = None,
    ) -> None:
        """`crc` is checked by whichever read reaches the end."""
        super().__init__(label, size)
        self.stored, self._wrapping, self._crc = stored, wrapping, crc
        self._spacing = max(_LEAST_SPACING, stored.root.size // (_BLOCK * _MOST_MARKS))
        self._marks: dict[int, _Cursor] = {}
        self._parked: dict[int, _Cursor] = {}
        self._cache, self._token = {} if cache is None else cache, object()

    def measure(self, most: int) -> None:
        """Find the size by decoding everything, but stop soon after `most` bytes."""
        cursor = _Cursor(self.stored, self._wrapping)
        while self.size == cursor.index * _BLOCK and self.size <= most:
            self.size += len(self._advance(cursor))

    def fetch(self, offset: int, buffer: memoryview) -> None:
        cursor = None
        while buffer:
            index, skip = divmod(offset, _BLOCK)
            block = self._cache.get((self._token, index))
            if block is None:
                cursor = cursor or self._cursor_before(index)
                while cursor.index <= index:
                    block = self._advance(cursor)
                    self._check(cursor, block)
            assert block is not None
            part = memoryview(block)[skip : skip + len(buffer)]
            buffer[: len(part)] = part
            offset, buffer = offset + len(part), buffer[len(part) :]
        if cursor and cursor.index * _BLOCK < self.size:
            self._parked[cursor.index] = cursor
            _trim(self._parked, _MOST_PARKED)

    def _cursor_before(self, index: int) -> _Cursor:
        marks = self._marks.copy()
        marked = max((at for at in marks if at <= index), default=0)
        for at in sorted(self._parked, reverse=True):
            if marked <= at <= index and (cursor := self._parked.pop(at, None)):
                return cursor
        return marks[marked].copy() if marked else _Cursor(self.stored, self._wrapping)

    def _advance(self, cursor: _Cursor) -> bytes:
        key = self._token, cursor.index
        block = cursor.next_block()
        if not (cursor.index % self._spacing or cursor.finished or cursor.index in self._marks):
            self._marks[cursor.index] = cursor.copy()
            if len(self._marks) > _MOST_MARKS:
                self._spacing *= 2
                marks = self._marks.copy()
                self._marks = {at: mark for at, mark in marks.items() if not at % self._spacing}
        self._cache[key] = block
        _trim(self._cache, _MOST_CACHED)
        return block

    def _check(self, cursor: _Cursor, block: bytes) -> None:
        """Hold a block against the size and the checksum that were promised."""
        left = self.size - (cursor.index - 1) * _BLOCK
        wrong_crc = left <= _BLOCK and self.verify and self._crc not in (None, cursor.crc)
        if wrong_crc or len(block) != min(left, _BLOCK):
            self._cache.pop((self._token, cursor.index - 1), None)
            raise DamagedError(
                self.label, f"it does not decompress to its size and CRC-32 checksum. {GET_AGAIN}"
            )

    def close(self) -> None:
        super().close()
        self._marks, self._parked = {}, {}
        for key in [key for key in list(self._cache) if key[0] is self._token]:
            self._cache.pop(key, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_marks": {}, "_parked": {}, "_cache": {}}


def _trim(table: dict[Any, Any], most: int) -> None:
    """Forget the oldest entries."""
    for key in list(table)[:-most]:
        table.pop(key, None)
