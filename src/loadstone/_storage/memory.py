"""Sources that the caller holds: bytes, and open file objects."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from loadstone._errors import SourceError, UsageError, io_error
from loadstone._storage.base import Root
from loadstone._storage.locks import SourceLock


class Memory(Root):
    def __init__(self, data: bytes | bytearray | memoryview, label: str = "<bytes>") -> None:
        self._data = memoryview(data).cast("B") if len(data) else memoryview(b"")
        super().__init__(label, len(self._data))

    def fetch(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_data": bytes(self._data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_data": memoryview(state["_data"])})


class Stream(Root):
    """A seekable binary file object, from its first byte. It stays the caller's to close."""

    def __init__(self, file: IO[bytes]) -> None:
        name = getattr(file, "name", None)
        label = name if isinstance(name, str) else f"<{type(file).__name__}>"
        if isinstance(file, io.TextIOBase):
            raise UsageError(label, "the file is open in text mode. Open it with 'rb'.")
        try:
            file.seek(0, io.SEEK_END)
            size = file.tell()
        except (OSError, ValueError) as error:
            raise SourceError(
                label, "the file object is closed or cannot seek. Pass a path or bytes instead."
            ) from error
        super().__init__(label, size)
        self._file, self._lock, self._reading = file, SourceLock(), False

    def fetch(self, offset: int, buffer: memoryview) -> None:
        try:
            with self._lock, self._turn():
                self._file.seek(offset)
                while buffer and (count := self._read_some(buffer)):
                    buffer = buffer[count:]
        except OSError as error:
            raise io_error(self.label, "read it", error) from error
        except ValueError as error:
            raise SourceError(self.label, "the file object was closed. Keep it open.") from error
        if buffer:
            raise SourceError(self.label, "the file became shorter while open. Open it again.")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A read that interrupts another leaves the file where that one had it."""
        interrupts, self._reading = self._reading, True
        position = self._file.tell() if interrupts else None
        try:
            yield
        finally:
            self._reading = interrupts
            if position is not None:
                self._file.seek(position)

    def _read_some(self, buffer: memoryview) -> int:
        try:
            return self._file.readinto(buffer) or 0  # type: ignore[attr-defined]
        except (AttributeError, NotImplementedError, io.UnsupportedOperation):
            data = self._file.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)
