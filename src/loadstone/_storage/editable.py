"""A local file that is changed in place."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from loadstone._errors import SourceError, UsageError, io_error
from loadstone._storage.descriptors import Descriptor
from loadstone._storage.file import File, stamp_of
from loadstone._storage.folders import LocalFolder


class Sums(Protocol):
    """A header that holds the checksums of the data after it."""

    def record(self, start: int, value: int) -> list[tuple[int, bytes]]:
        """Take a new CRC for the record at that offset; give what to write, and where."""


class EditableFile(File):
    """Its data may change while it is open, through this object or another, but not its layout.

    It is read as any file is. Only an edit opens it for writing.
    """

    writable = False
    sums: Sums | None = None
    edited_head: bytes | None = None
    """What the first edit, by any process, makes of the head."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._head: bytearray | None = None
        self._edited = False
        self._make_locks()

    def _make_locks(self) -> None:
        self._edit_lock, self._head_lock = threading.Lock(), threading.Lock()

    def follow(self, head: int) -> None:
        """Accept changes to the file from now on, as long as its first `head` bytes stay."""
        self._head = bytearray(self.read(0, head))

    def allow_edits(self) -> None:
        """Fail now, and not at the first edit, if the file cannot be written."""
        try:
            Descriptor(self.path, "r+").close()
        except OSError as error:
            raise io_error(self.label, "open it for writing", error) from error
        self.writable = True

    def _require_unchanged(self, descriptor: Descriptor, complete: bool = True) -> None:
        if stamp_of(os.fstat(descriptor.number)) != self._stamp or not complete:
            self._require_layout(descriptor, complete)

    def _require_layout(self, descriptor: Descriptor, complete: bool = True) -> None:
        with self._head_lock:
            stamp, head = stamp_of(os.fstat(descriptor.number)), bytearray(len(self._head or b""))
            same = complete and stamp[:2] == self._stamp[:2]
            same = same and descriptor.read_into(0, memoryview(head))
            if not same or head not in (self._head, self.edited_head):
                raise self._changed()
            self._stamp, self._head = stamp, head

    def _changed(self) -> SourceError:
        return SourceError(
            self.label, "the file was changed or replaced while it was open. Open it again."
        )

    @contextlib.contextmanager
    def editing(self) -> Iterator[Descriptor]:
        """The file open for writing, with other threads' and processes' edits kept waiting."""
        if self.closed:
            raise UsageError(self.label, "the file is closed. Assign inside the `with` block.")
        with self._edit_lock:
            try:
                # Opened anew each time: forked workers would share the lock of an older one.
                descriptor = Descriptor(self.path, "r+")
            except OSError as error:
                raise io_error(self.label, "write it", error) from error
            with contextlib.closing(descriptor), _locked(descriptor):
                self._require_layout(descriptor)
                self._edited = True
                with self._head_lock:
                    if self.edited_head:
                        descriptor.write(0, memoryview(self.edited_head))
                        self._head, self.edited_head = bytearray(self.edited_head), None
                yield descriptor

    def record(self, descriptor: Descriptor, start: int, value: int) -> None:
        """Write the new checksum of the record at that offset into the header."""
        assert self.sums and self._head is not None
        with self._head_lock:
            for offset, data in self.sums.record(start, value):
                descriptor.write(offset, memoryview(data))
                self._head[offset : offset + len(data)] = data

    def close(self) -> None:
        """The edits are durable when this returns."""
        with self._edit_lock:
            edited, self._edited = self._edited, False
            super().close()
        if edited:
            try:
                with contextlib.closing(Descriptor(self.path, "r+")) as descriptor:
                    os.fsync(descriptor.number)
            except FileNotFoundError:  # removed since, so there is nothing to keep
                pass
            except OSError as error:
                raise io_error(self.label, "write it", error) from error

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_edit_lock": None, "_head_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_locks()


class EditableFolder(LocalFolder):
    def open(self, name: str) -> EditableFile:
        return EditableFile(self.describe(name))


@contextlib.contextmanager
def _locked(descriptor: Descriptor) -> Iterator[None]:
    """Wait for other processes, where the system has such locks."""
    if sys.platform == "win32":
        yield
        return
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            fcntl.flock(descriptor.number, fcntl.LOCK_EX)
            # Closing is not enough if a child has been forked meanwhile.
            stack.callback(fcntl.flock, descriptor.number, fcntl.LOCK_UN)
        yield
