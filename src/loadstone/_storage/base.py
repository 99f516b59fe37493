"""What every source of bytes can do."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from loadstone._errors import CUT_SHORT, GET_AGAIN, DamagedError, UsageError
from loadstone._storage.checksums import Checksum, Crc

_STREAM = 1 << 20


class Extent(NamedTuple):
    """A range of a root that contains some wanted bytes."""

    root: Root
    start: int
    end: int


class Source:
    """Bytes by offset, readable from many threads at once."""

    __slots__ = ("checksum", "root", "size")
    size: int
    root: Root
    checksum: Checksum | None

    @property
    def name(self) -> str:
        """The file, as messages call it."""
        return self.root.label

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes. The caller has checked that the range lies inside."""
        raise NotImplementedError

    def read_runs(self, offsets: Sequence[int], buffer: memoryview) -> None:
        """Fill a buffer with equally long runs, one from each of the rising offsets."""
        run = len(buffer) // len(offsets)
        for index, offset in enumerate(offsets):
            self.read_into(offset, buffer[index * run : (index + 1) * run])

    def read_summing(self, offset: int, buffer: memoryview, crc: Crc) -> int:
        """Fill a buffer, and give the CRC of its bytes."""
        self.read_into(offset, buffer)
        return crc.update(buffer, 0)

    def extent(self, start: int, end: int) -> Extent:
        """What reading this range will touch, as far as can be told without reading."""
        raise NotImplementedError

    def position(self, offset: int) -> int | None:
        """Where this byte is in the root, or None if it is not stored there as it is."""
        return None

    def guard(self) -> Source | None:
        """The nearest source, this one or one under it, whose checksum protects these bytes."""
        return self if self.checksum else None

    def require(self, offset: int, size: int, what: str = "a record") -> None:
        """Refuse a range that does not lie inside."""
        if offset < 0 or size < 0 or offset + size >= 1 << 64:
            raise DamagedError(self.name, f"{what} has an impossible place or size. {GET_AGAIN}")
        if offset + size > self.size:
            whole = self is self.root
            raise DamagedError(
                self.name,
                f"{what} ends at byte {offset + size:,}, but "
                f"{'the file' if whole else 'the record that holds it'} has only "
                f"{self.size:,} bytes. {CUT_SHORT if whole else GET_AGAIN}",
            )

    def read(self, offset: int, size: int, what: str = "a record") -> bytes:
        self.require(offset, size, what)
        buffer = bytearray(size)
        if size:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_all(self) -> bytes:
        """All of a small source, held against its checksum."""
        data = self.read(0, self.size)
        if self.checksum and self.root.verify:
            self.compare(self.checksum.crc.update(data, 0))
        return data

    def sum(self, crc: Crc, start: int, end: int) -> int:
        """The CRC of a range, in fixed memory."""
        value, buffer = 0, memoryview(bytearray(min(max(_STREAM, self.root.run), end - start)))
        for offset in range(start, end, len(buffer) or 1):
            piece = buffer[: end - offset]
            self.read_into(offset, piece)
            value = crc.update(piece, value)
        return value

    def compare(self, found: int) -> None:
        """Raise unless `found` is the checksum that the file gives for this source."""
        if self.checksum and found != self.checksum.value:
            raise DamagedError(
                self.name,
                f"the {self.checksum.crc.name} checksum of {self.describe()} is {found:08x}, "
                f"but should be {self.checksum.value:08x}. {GET_AGAIN}",
            )

    def describe(self) -> str:
        return "its data"


class _Held(threading.local):
    block: tuple[Root, int, memoryview] | None = None


_held = _Held()


class Root(Source):
    """A source that rests on no other. A subclass supplies `fetch`."""

    gap = 4096
    """Bytes between two wanted ranges that cost less to read than to skip."""
    run = 4096
    """The shortest read that is worth its fixed cost."""
    threads = 0
    """Reads to keep in flight where waiting dominates; 0 leaves it to the engine."""
    verify = True
    """Whether reads check the checksums that they cover, unless told otherwise."""
    closed = False

    def __init__(self, label: str, size: int) -> None:
        self.label, self.size, self.checksum = label, size, None
        self.sound: set[Hashable] = set()
        """The records that were checked whole for the sake of a part. It travels in a pickle."""

    @property
    def root(self) -> Root:  # type: ignore[override]
        return self  # not an attribute: the cycle would keep a dropped file open

    def fetch(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from the medium itself."""
        raise NotImplementedError

    def read_into(self, offset: int, buffer: memoryview) -> None:
        block = _held.block
        if block and block[0] is self and 0 <= offset - block[1] <= len(block[2]) - len(buffer):
            start = offset - block[1]
            buffer[:] = block[2][start : start + len(buffer)]
        else:
            self.require_open()
            self.fetch(offset, buffer)

    @contextmanager
    def holding(self, start: int, end: int) -> Iterator[None]:
        """Read a range once, and answer this thread's reads inside it from memory."""
        data = memoryview(bytearray(end - start))
        self.read_into(start, data)
        before, _held.block = _held.block, (self, start, data)
        try:
            yield
        finally:
            _held.block = before

    def extent(self, start: int, end: int) -> Extent:
        return Extent(self, start, end)

    def position(self, offset: int) -> int:
        return offset

    def map(self) -> Any | None:
        """A new copy-on-write map of the whole, or None where there can be none."""
        return None

    def is_cached(self, offset: int) -> bool:
        """Whether a read there is known not to wait."""
        return False

    def end_read_ahead(self) -> None:
        """The index has been read: from now on, read only what is asked for."""

    def require_current(self) -> None:
        """Raise if the name that it was opened by has since come to mean another file."""

    def require_open(self) -> None:
        if self.closed:
            raise UsageError(
                self.label, "the checkpoint is closed. Read its tensors inside the `with` block."
            )

    def close(self) -> None:
        self.closed = True

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "size": self.size, "checksum": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


class Window(Source):
    """A range of another source."""

    __slots__ = ("parent", "start")

    def __init__(
        self,
        parent: Source,
        start: int,
        size: int,
        what: str = "a record",
        checksum: Checksum | None = None,
    ) -> None:
        parent.require(start, size, what)
        self.parent, self.root, self.start = parent, parent.root, start
        self.size, self.checksum = size, checksum

    def origin(self) -> int:
        """The offset in the parent. A subclass may have to read a header to know it."""
        return self.start

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.parent.read_into(self.origin() + offset, buffer)

    def read_runs(self, offsets: Sequence[int], buffer: memoryview) -> None:
        origin = self.origin()
        self.parent.read_runs([origin + offset for offset in offsets], buffer)

    def read_summing(self, offset: int, buffer: memoryview, crc: Crc) -> int:
        return self.parent.read_summing(self.origin() + offset, buffer, crc)

    def extent(self, start: int, end: int) -> Extent:
        return self.parent.extent(self.start + start, self.start + end)

    def guard(self) -> Source | None:
        return self if self.checksum else self.parent.guard()

    def position(self, offset: int) -> int | None:
        return self.parent.position(self.origin() + offset)
