"""Sources that can only be decoded forwards, made readable at any offset."""

from __future__ import annotations

import bisect
import os
import threading
import weakref
from collections import deque
from typing import Any, Protocol, Self

from zlib_ng import zlib_ng

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._storage.base import Extent, Source
from loadstone._storage.checksums import Checksum

_STEP = 1 << 20
_MARKS = 96  # for each source; an inflater's state takes about 40 kB
_MARKED = 4  # sources that keep their marks; the others keep only their place


class Cursor(Protocol):
    """A decoder and its place in the stored bytes."""

    def next(self, most: int) -> bytes:
        """Decode between one and `most` further bytes; none only at the end."""

    def copy(self) -> Self | None:
        """A twin to come back to later, or None if the decoder cannot be copied."""


class Decoded(Source):
    """Reading on from the last read costs nothing extra, and going back starts from a mark."""

    __slots__ = ("__weakref__", "_at", "_cursor", "_lock", "_marks", "_pid", "stored")

    def __init__(self, stored: Source, size: int, checksum: Checksum | None = None) -> None:
        self.stored, self.root, self.size, self.checksum = stored, stored.root, size, checksum
        self._reset()

    def _reset(self) -> None:
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._marks: list[tuple[int, Cursor]] = []
        self._cursor: Cursor | None = None
        self._at = 0

    def start(self) -> Cursor:
        raise NotImplementedError

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._pid != os.getpid():  # forked, perhaps in the middle of another thread's read
            self._reset()
        self.root.require_open()
        with self._lock:
            cursor, at = self._nearest(offset)
            self._cursor = None  # an error must not leave a half-moved cursor behind
            end, spacing = offset + len(buffer), max(_STEP, self.size // _MARKS)
            while at < end:
                data = cursor.next(min(_STEP, (offset if at < offset else end) - at))
                if not data:
                    raise self._wrong_size("fewer")
                if at >= offset:
                    buffer[at - offset : at - offset + len(data)] = data
                at += len(data)
                marks = self._marks
                if at >= (marks[-1][0] if marks else 0) + spacing and (twin := cursor.copy()):
                    marks.append((at, twin))
                    _keep_marks(self)
            if at == self.size and cursor.next(1):
                raise self._wrong_size("more")
            if _STEP // 16 < at < self.size:  # nearer the start, a decoder is not worth its memory
                self._cursor, self._at = cursor, at

    def _nearest(self, offset: int) -> tuple[Cursor, int]:
        marks = self._marks
        index = bisect.bisect_right(marks, offset, key=lambda mark: mark[0])
        marked = marks[index - 1][0] if index else 0
        if self._cursor and marked <= self._at <= offset:
            return self._cursor, self._at
        twin = marks[index - 1][1].copy() if index else None
        return (twin, marked) if twin else (self.start(), 0)

    def _wrong_size(self, how: str) -> DamagedError:
        return DamagedError(
            self.name, f"{self.describe()} decodes to {how} than {self.size:,} bytes. {GET_AGAIN}"
        )

    def extent(self, start: int, end: int) -> Extent:
        return self.stored.extent(0, self.stored.size)

    def guard(self) -> Source | None:
        return self if self.checksum else self.stored.guard()

    def describe(self) -> str:
        return self.stored.describe()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stored, self.size, self.checksum)


def stored_size(source: Source, size: int | None = None) -> int:
    """What the source, or so many bytes of it, take on disk, under all compression."""
    size = source.size if size is None else size
    layer: Source | None = source
    while layer is not None:
        if (stored := getattr(layer, "stored", None)) is not None and layer.size > stored.size:
            size = size * stored.size // layer.size
        layer = stored or getattr(layer, "parent", None)
    return size


_marked: deque[weakref.ref[Decoded]] = deque()


def _keep_marks(source: Decoded) -> None:
    if len(source._marks) == 1:
        _marked.append(weakref.ref(source))
        if len(_marked) > _MARKED and (oldest := _marked.popleft()()):
            oldest._marks = []


class _Inflater:
    def __init__(self, stored: Source, state: Any, at: int = 0) -> None:
        self._stored, self._state, self._at = stored, state, at

    def next(self, most: int) -> bytes:
        stored, state = self._stored, self._state
        while not state.eof:
            data = state.unconsumed_tail
            if not data:
                step = max(_STEP // 16, stored.root.run)
                data = stored.read(self._at, min(step, stored.size - self._at))
                self._at += len(data)
            try:
                result: bytes = state.decompress(data, most)
            except zlib_ng.error as error:  # type: ignore[misc]
                raise DamagedError(
                    stored.name, f"{stored.describe()} cannot be inflated. {GET_AGAIN}"
                ) from error
            if result or not data:
                return result
        return b""

    def copy(self) -> _Inflater | None:
        if self._state.eof:
            return None
        return _Inflater(self._stored, self._state.copy(), self._at)


class Inflated(Decoded):
    """A raw deflate stream, as in a zip."""

    __slots__ = ()

    def start(self) -> Cursor:
        return _Inflater(self.stored, zlib_ng.decompressobj(-15))


class _Latin1Cursor:
    def __init__(self, stored: Source, at: int = 0) -> None:
        self._stored, self._at = stored, at

    def next(self, most: int) -> bytes:
        stored = self._stored
        data = stored.read(self._at, min(most + 1, stored.size - self._at))
        if len(data) > most and not 0x80 <= data[-1] < 0xC0:  # the spare byte starts a character
            data = data[:-1]
        self._at += len(data)
        try:
            return data.decode().encode("latin-1")
        except UnicodeError as error:
            raise DamagedError(stored.name, f"an array's data is garbled. {GET_AGAIN}") from error

    def copy(self) -> _Latin1Cursor:
        return _Latin1Cursor(self._stored, self._at)


class Latin1(Decoded):
    """Bytes kept as Latin-1 text in UTF-8, as pickle protocol 2 keeps them."""

    __slots__ = ()

    def start(self) -> Cursor:
        return _Latin1Cursor(self.stored)
