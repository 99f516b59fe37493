"""Zstandard streams in distributed checkpoints. Cramjam can only decode a stream whole."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, ClassVar

from loadstone._errors import GET_AGAIN, DamagedError, missing_extra
from loadstone._numpy import np
from loadstone._storage.base import Extent, Source

_KEPT = 64 << 20  # the bytes kept on shelves, beyond the two that were used last
_BLOCK = 128 << 10
_FRAME, _SKIPPABLE = 0xFD2FB528, 0x184D2A5


def decompress(stored: Source, most: int) -> memoryview | None:
    """All of a stream, or None if it may be longer than `most` bytes and does not decode."""
    try:
        import cramjam
    except ImportError as error:
        raise missing_extra(stored.name, "a compressed checkpoint", "cramjam") from error
    data = stored.read(0, stored.size)
    bound = _bound(data)
    buffer = np.empty(min(bound, most), np.uint8).data
    try:
        return buffer[: cramjam.zstd.decompress_into(data, buffer)]
    except (cramjam.DecompressionError, OSError) as error:
        if bound > most:
            return None
        raise DamagedError(stored.name, f"a part cannot be decompressed. {GET_AGAIN}") from error


def _bound(data: bytes) -> int:
    """The most that the blocks can hold. Torch's frames do not state their size."""
    at = total = 0

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(data[at - size : at], "little")

    while (magic := number(4)) == _FRAME or magic >> 4 == _SKIPPABLE:
        if magic != _FRAME:
            skipped = number(4)
            at += skipped
            continue
        flags = number(1)
        single = flags >> 5 & 1
        at += 1 - single + (0, 1, 2, 4)[flags & 3] + (single, 2, 4, 8)[flags >> 6]
        last = False
        while not last and at < len(data):
            header = number(3)
            last, kind, size = bool(header & 1), header >> 1 & 3, header >> 3
            at += 1 if kind == 1 else size
            total += _BLOCK if kind == 2 else min(size, _BLOCK)
        at += flags & 4
    return total


class Shelf:
    """The decoded chunks of one tensor, kept together because one piece of it may need all."""

    def __init__(self) -> None:
        self.chunks: dict[Source, memoryview] = {}
        self.size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()

    def get(self, stored: Source, most: int) -> memoryview:
        data = self.chunks.get(stored)
        if data is not None:
            return data
        with _Shelves.lock:
            data = self.chunks.get(stored)
            if data is None:
                _Shelves.make_room(self)
                data = decompress(stored, most)
                if data is None:
                    raise DamagedError(
                        stored.name, f"a chunk does not decompress to its size. {GET_AGAIN}"
                    )
                self.chunks[stored] = data
                self.size += max(len(data), _BLOCK)
            return data


class _Shelves:
    lock = threading.Lock()
    used: ClassVar[list[weakref.ref[Shelf]]] = []

    @classmethod
    def make_room(cls, newest: Shelf) -> None:
        others = [shelf for ref in cls.used if (shelf := ref()) and shelf is not newest]
        kept = sum(shelf.size for shelf in others[:-1])
        while kept > _KEPT:
            oldest = others.pop(0)
            kept -= oldest.size
            oldest.chunks, oldest.size = {}, 0
        cls.used = [weakref.ref(shelf) for shelf in (*others, newest)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Shelves, "lock", threading.Lock()))


class Unpacked(Source):
    """A stream of at most `most` bytes, which is decoded again if it has left its shelf."""

    __slots__ = ("_most", "_shelf", "_stored")

    def __init__(self, stored: Source, most: int, shelf: Shelf) -> None:
        self._stored, self._most, self._shelf = stored, most, shelf
        self.root, self.checksum = stored.root, None
        self.size = len(shelf.get(stored, most))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.root.require_open()
        data = self._shelf.get(self._stored, self._most)
        if len(data) != self.size:
            raise DamagedError(self.name, "the file changed while it was open. Open it again.")
        buffer[:] = data[offset : offset + len(buffer)]

    def extent(self, start: int, end: int) -> Extent:
        return self._stored.extent(0, self._stored.size)
