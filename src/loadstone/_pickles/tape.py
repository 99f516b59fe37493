"""The bytes of a pickle, read ahead a little at a time."""

from __future__ import annotations

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._limits import LimitUsage
from loadstone._storage.base import Source, Window
from loadstone._storage.decoded import Latin1

AHEAD = 272
"""Enough for any instruction whose length takes one byte."""
_LEAST, _MOST = 1024, 1 << 16


class Tape:
    """`data[at]` is the next byte. After a jump little is read: more array data may follow."""

    def __init__(self, source: Source, offset: int, usage: LimitUsage) -> None:
        self.source, self._usage = source, usage
        self.data, self.at = b"", 0
        self._base, self._step = offset, _LEAST

    @property
    def offset(self) -> int:
        return self._base + self.at

    def refill(self, least: int = AHEAD) -> int:
        """Have `least` bytes ahead if the source has them. Returns the `at` of the next refill."""
        end = self._base + len(self.data)
        missing = least - (len(self.data) - self.at)
        if missing > 0 and end < self.source.size:
            count = min(max(missing, self._step), self.source.size - end)
            self.hold(count)
            self.data = self.data[self.at :] + self.source.read(end, count)
            self._base, self.at = self.offset, 0
            self._step = min(self._step * 2, max(_MOST, self.source.root.run))
            end += count
        return len(self.data) - (AHEAD if end < self.source.size else 0)

    def hold(self, count: int) -> None:
        """Count bytes that are kept in memory."""
        usage = self._usage
        usage.pickle_bytes += count
        if usage.pickle_bytes > usage.limits.pickle_bytes:
            raise usage.limits._exceeded("pickle_bytes", self.source.name, "its pickle is too big")

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data) or size < 0:
            self.source.require(self.offset, size, "a value in the pickle")
            self.refill(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def peek(self, size: int) -> bytes:
        """Up to so many of the next bytes, which stay the next."""
        if self.at + size > len(self.data):
            self.refill(size)
        return self.data[self.at : self.at + size]

    def number(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def line(self) -> bytes:
        while (end := self.data.find(b"\n", self.at)) < 0:
            have = len(self.data) - self.at
            self.source.require(self.offset, have + 1, "a line of the pickle")
            self.refill(2 * have + AHEAD)
        return self.take(end + 1 - self.at)[:-1]

    def window(self, size: int) -> Window:
        """Step over bytes, leaving them in the file."""
        window = Window(self.source, self.offset, size, "an array's data")
        self._usage.pickle_bytes -= min(size, len(self.data) - self.at)  # read ahead, but not kept
        if self.at + size <= len(self.data):
            self.at += size
        else:
            self._base, self.data, self.at, self._step = self.offset + size, b"", 0, _LEAST
        return window


class Blob:
    """Array data that stayed in the file. With `text`, it is there as Latin-1 in UTF-8."""

    __slots__ = ("stored", "text")

    def __init__(self, stored: Source, *, text: bool) -> None:
        self.stored, self.text = stored, text

    def source(self, size: int | None = None) -> Source:
        """The bytes. Text has to be counted through unless the caller knows their number."""
        stored = self.stored
        if not self.text:
            return stored
        if size is None:
            size = stored.size
            for at in range(0, stored.size, 1 << 22):
                piece = stored.read(at, min(1 << 22, stored.size - at))
                size -= piece.count(b"\xc2") + piece.count(b"\xc3")
        if not size <= stored.size <= 2 * size:
            raise DamagedError(stored.name, f"an array's data does not fit its shape. {GET_AGAIN}")
        return Latin1(stored, size)

    def __repr__(self) -> str:
        return f"<{self.stored.size:,} bytes of array data>"


class FileBlob(Blob):
    """Bytes that are no array's data, and start as a checkpoint does."""

    __slots__ = ()
