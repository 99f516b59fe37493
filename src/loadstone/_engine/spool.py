"""Scratch space on disk, for what is too large to hold and too costly to work out again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

from loadstone._errors import SourceError
from loadstone._storage.base import Root, Source, Window
from loadstone._storage.decoded import Decoded
from loadstone._text import human_bytes

_STEP = 1 << 20
_LEAST_COPIED = 16 << 20  # a smaller source is read in a few pieces at most
_MOST_SPANNED = 1.25  # times its size: reading a source through in order spans it once
_MOST_COPIES = 8  # the threads of a job work on neighbouring tensors


class Spool(Root):
    """A temporary file with no name, which goes when it is dropped. It belongs to one job."""

    def __init__(self, size: int) -> None:
        import tempfile

        super().__init__("a temporary file", size)
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        weakref.finalize(self, self._file.close)

    def write_runs(self, offsets: Sequence[int], data: memoryview) -> None:
        run = len(data) // len(offsets)
        try:
            with self._lock:
                for number, offset in enumerate(offsets):
                    self._file.seek(offset)
                    rest = data[number * run : (number + 1) * run]
                    while rest:
                        rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise self._failure(error) from error

    def read_runs(self, offsets: Sequence[int], buffer: memoryview) -> None:
        run = len(buffer) // len(offsets)
        try:
            with self._lock:
                for number, offset in enumerate(offsets):
                    self._file.seek(offset)
                    rest = buffer[number * run : (number + 1) * run]
                    while rest and (count := self._file.readinto(rest)):
                        rest = rest[count:]
                    if rest:
                        raise OSError("it was cut short")
        except OSError as error:
            raise self._failure(error) from error

    def fetch(self, offset: int, buffer: memoryview) -> None:
        self.read_runs((offset,), buffer)

    def _failure(self, error: OSError) -> SourceError:
        return SourceError(
            f"this job needs a temporary file of {human_bytes(self.size)}, which failed: "
            f"{error.strerror or error}. Set TMPDIR to a folder with room for it."
        )


class Rereads:
    """Notices a compressed source that a job keeps going back over, and decodes it once."""

    def __init__(self) -> None:
        self._spanned: dict[Source, int] = {}
        self._copies: dict[Source, Spool] = {}
        self._lock = threading.Lock()

    def copy_of(
        self, source: Source, span: int, read: Callable[[Source, int, memoryview], None]
    ) -> Spool | None:
        """A plain copy to read from instead, for a read that reaches over `span` bytes."""
        if source.size < _LEAST_COPIED or not _is_decoded(source):
            return None
        with self._lock:
            if source not in self._copies:
                self._spanned[source] = self._spanned.get(source, 0) + span
                if self._spanned[source] < _MOST_SPANNED * source.size:
                    return None
                del self._spanned[source]
                if len(self._copies) == _MOST_COPIES:
                    del self._copies[next(iter(self._copies))]
                spool, buffer = Spool(source.size), memoryview(bytearray(_STEP))
                for offset in range(0, source.size, _STEP):
                    part = buffer[: source.size - offset]
                    read(source, offset, part)
                    spool.write_runs((offset,), part)
                self._copies[source] = spool
            return self._copies[source]


def _is_decoded(source: Source) -> bool:
    while isinstance(source, Window):
        source = source.parent
    return isinstance(source, Decoded)
