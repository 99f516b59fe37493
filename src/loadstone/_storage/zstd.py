"""Zstandard streams of any length, readable at any offset in fixed memory.

A decoder only goes forwards and cannot be copied. Three things keep the time linear all the same:
a stream keeps its decoder between reads; blocks that were passed over wait in a small cache for
the thread that wants them; and a stream that is rewound again and again goes to a temporary file.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, io_error
from loadstone._storage.base import Extent, Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 256 << 10
CACHED_BYTES = 48 << 20  # about what the engine's threads can be apart within one stream
_CURSORS = 64  # each holds a decoder's window, which is 0.5 MiB at Orbax's level
_REWINDS = 2  # the times that a stream's length may be passed over before it is kept in a file
_SPILLS, _SPILL_BYTES = 4, 1 << 30  # temporary files, and the size at which one takes no more
_ENTRY_COST = 256  # bytes that the cache takes for a block, besides its data


def blocks(stored: Source) -> Iterator[bytes]:
    """The decoded bytes of one or more frames, in blocks of which only the last is short."""
    decoder, ready, is_in_frame = zstd.ZstdDecompressor(), b"", False
    step = max(BLOCK // 2, stored.root.run)
    for offset in range(0, stored.size, step):
        data = stored.read(offset, min(step, stored.size - offset))
        while data or (is_in_frame and not decoder.needs_input):
            try:
                ready += decoder.decompress(data, BLOCK - len(ready))
            except zstd.ZstdError as error:
                raise _garbled(stored) from error
            data, is_in_frame = b"", not decoder.eof
            if decoder.eof:
                data, decoder = decoder.unused_data, zstd.ZstdDecompressor()
            if len(ready) == BLOCK:
                yield ready
                ready = b""
    if is_in_frame:
        raise _garbled(stored)
    if ready:
        yield ready


def _garbled(stored: Source) -> DamagedError:
    return DamagedError(stored.name, f"a part of it cannot be decompressed. {GET_AGAIN}")


def decompress(stored: Source, most: int) -> bytes | None:
    """All of a small stream, or None if it is longer than `most` bytes."""
    whole = bytearray()
    for block in blocks(stored):
        whole += block
        if len(whole) > most:
            return None
    return bytes(whole)


class Zstandard(Source):
    """A stream that must decode to exactly `size` bytes."""

    __slots__ = ("_key", "_passed_over", "_spilled", "_stored")

    def __init__(self, stored: Source, size: int) -> None:
        self._stored, self.root, self.size, self.checksum = stored, stored.root, size, None
        self._key, self._passed_over = next(_keys), 0
        self._spilled: tuple[weakref.ref[_Spill], int] | None = None

    @classmethod
    def of_unknown_size(cls, stored: Source, most: int) -> Zstandard | None:
        """Decodes it once to learn its size. None if that is more than `most`."""
        source = cls(stored, 0)
        for index, block in enumerate(blocks(stored)):
            source.size += len(block)
            if source.size > most:
                return None
            _shared.keep((source._key, index), block)
        return source

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.root.require_open()
        cursor = _shared.cursor(self._key)
        with cursor.lock:
            while buffer and not self._read_spilled(offset, buffer):
                index, start = divmod(offset, BLOCK)
                block = _shared.take((self._key, index)) or self._decode(cursor, index)
                part = memoryview(block)[start : start + len(buffer)]
                buffer[: len(part)] = part
                if len(part) < len(block):  # a neighbouring read will want the rest
                    _shared.keep((self._key, index), block)
                offset, buffer = offset + len(part), buffer[len(part) :]

    def _decode(self, cursor: _Cursor, index: int) -> bytes:
        # Taken out of the cursor, so that an error leaves no half-moved decoder behind.
        stream, cursor.stream = cursor.stream, None
        if stream is None or index < cursor.next_index:
            stream, cursor.next_index = self._checked_blocks(), 0
        for passed in range(cursor.next_index, index):
            _shared.keep((self._key, passed), next(stream))
            self._passed_over += BLOCK
        block = next(stream)
        if (index + 1) * BLOCK < self.size:
            cursor.stream, cursor.next_index = stream, index + 1
        return block

    def _checked_blocks(self) -> Iterator[bytes]:
        stream = blocks(self._stored)
        for start in range(0, self.size, BLOCK):
            block, rest = next(stream, b""), self.size - start
            # Going on to the end also checks the frame's checksum, if it has one.
            if len(block) != min(BLOCK, rest) or (rest <= BLOCK and next(stream, b"")):
                raise DamagedError(
                    self.name, f"a chunk does not decompress to its size. {GET_AGAIN}"
                )
            yield block

    def _read_spilled(self, offset: int, buffer: memoryview) -> bool:
        """Read from a temporary file, if this stream is in one or has earned a place in one."""
        try:
            spill = self._spilled[0]() if self._spilled else None
            if spill is None or spill.pid != os.getpid():
                if self._passed_over <= _REWINDS * self.size:
                    return False
                spill, self._passed_over = _shared.spill(), 0
                self._spilled = weakref.ref(spill), spill.append(self._checked_blocks())
            assert self._spilled
            spill.read_into(self._spilled[1] + offset, buffer)
        except OSError as error:
            raise io_error(self.name, "decode it to a temporary file", error) from None
        return True

    def extent(self, start: int, end: int) -> Extent:
        return self._stored.extent(0, self._stored.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Zstandard, (self._stored, self.size)


class _Cursor:
    """How far one source has been decoded."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stream: Iterator[bytes] | None = None
        self.next_index = 0


class _Spill:
    """Decoded streams, end to end in a file that has no name."""

    def __init__(self) -> None:
        import tempfile

        self._file = tempfile.TemporaryFile(prefix="loadstone-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock, self.pid, self.size = threading.Lock(), os.getpid(), 0

    def append(self, stream: Iterator[bytes]) -> int:
        """Returns where it starts."""
        with self._lock:
            start = self._file.seek(self.size)
            self._file.writelines(stream)
            self._file.flush()
            self.size = self._file.tell()
            return start

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)


class _Shared:
    """The cursors, blocks and temporary files that were used last, over all sources."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self._blocks: OrderedDict[tuple[int, int], bytes] = OrderedDict()
        self._cached = 0
        self._spills: deque[_Spill] = deque(maxlen=_SPILLS)

    def cursor(self, key: int) -> _Cursor:
        with self._lock:
            cursor = self._cursors.setdefault(key, _Cursor())
            self._cursors.move_to_end(key)
            if len(self._cursors) > _CURSORS:
                self._cursors.popitem(last=False)
            return cursor

    def spill(self) -> _Spill:
        with self._lock:
            if not self._spills or self._spills[-1].size > _SPILL_BYTES:
                self._spills.append(_Spill())
            return self._spills[-1]

    def take(self, key: tuple[int, int]) -> bytes | None:
        with self._lock:
            block = self._blocks.pop(key, None)
            self._cached -= 0 if block is None else len(block) + _ENTRY_COST
            return block

    def keep(self, key: tuple[int, int], block: bytes) -> None:
        with self._lock:
            self.take(key)
            self._blocks[key] = block
            self._cached += len(block) + _ENTRY_COST
            while self._cached > CACHED_BYTES:
                self.take(next(iter(self._blocks)))


_keys = itertools.count()
_shared = _Shared()
_inherited: list[_Shared] = []


def _after_fork() -> None:
    """The parent's threads may hold locks, and its temporary files would share their position."""
    global _shared
    _inherited.append(_shared)  # closing those files would wait for their locks
    _shared = _Shared()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
