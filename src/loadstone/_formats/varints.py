"""Numbers that protobuf packs as varints, read as if they had a fixed width."""

from __future__ import annotations

import copy
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._numpy import np
from loadstone._storage.base import Source
from loadstone._storage.decoded import Cursor, Decoded

_LONGEST = 10  # bytes in a varint
_STEP = 1 << 16  # the scratch arrays of this many values stay in the cache


class Varints(Decoded):
    """Little-endian values of `width` bytes. Reaching the end checks the stored checksum."""

    __slots__ = ("_width",)

    def __init__(self, stored: Source, count: int, width: int) -> None:
        super().__init__(stored, count * width)
        self._width = width

    @staticmethod
    def could_hold(size: int, count: int) -> bool:
        return count <= size <= _LONGEST * count

    def start(self) -> Cursor:
        return _Widener(self.stored, self._width)

    def __reduce__(self) -> tuple[Any, ...]:
        return Varints, (self.stored, self.size // self._width, self._width)


class _Widener:
    def __init__(self, stored: Source, width: int) -> None:
        self._stored, self._width = stored, width
        self._at = self._crc = 0
        self._ready = memoryview(b"")

    def next(self, most: int) -> bytes:
        if not self._ready and self._at < self._stored.size:
            self._decode()
        data, self._ready = self._ready[:most], self._ready[most:] or memoryview(b"")
        return bytes(data)

    def _decode(self) -> None:
        stored = self._stored
        data = stored.read(self._at, min(max(_STEP, stored.root.run), stored.size - self._at))
        raw = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(raw < 0x80) + 1
        lengths = np.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > _LONGEST:
            raise DamagedError(stored.name, f"its numbers are garbled. {GET_AGAIN}")
        starts, values = ends - lengths, np.zeros(len(ends), f"u{self._width}")
        for place in range(min(int(lengths.max()), -(-8 * self._width // 7))):
            groups = raw.take(starts + place, mode="clip") & 0x7F
            values |= (groups * (lengths > place)).astype(values.dtype) << 7 * place
        used = int(ends[-1])
        self._at += used
        if stored.checksum and stored.root.verify:
            self._crc = stored.checksum.crc.update(data[:used], self._crc)
            if self._at == stored.size:
                stored.compare(self._crc)
        self._ready = values.astype(f"<u{self._width}", copy=False).data.cast("B")

    def copy(self) -> _Widener | None:
        return None if self._ready else copy.copy(self)  # a mark must not hold decoded values
