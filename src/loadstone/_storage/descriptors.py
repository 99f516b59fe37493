"""Open files: positional reads and writes, and a cap on how many stay open.

The table of open files has no lock, which a fork or a signal handler could find taken. Each change
to it is one operation of a built-in container.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import threading
import weakref
from collections import OrderedDict

MOST_OPEN = 64  # a quarter of the lowest usual limit on open files, macOS's 256


class Descriptor:
    """An open file, which closes with its last reference.

    The system gives a closed descriptor's number to the next file that is opened. So `close`
    refuses new reads and writes at once, but keeps the number until those under way have ended.
    """

    def __init__(self, path: str, mode: str = "r") -> None:
        self._closed = False
        self._users: list[None] = []
        self._file = io.FileIO(path, mode)
        self._seek_lock = threading.RLock()

    @property
    def number(self) -> int:
        """For a system call. Hold `with descriptor:` around it if another thread may close."""
        if self._file.closed:
            raise OSError(errno.EBADF, "the file is closed")
        return self._file.fileno()

    def __enter__(self) -> int:
        self._users.append(None)
        if self._closed:
            self.__exit__()
            raise OSError(errno.EBADF, "the file is closed")
        return self._file.fileno()

    def __exit__(self, *_: object) -> None:
        self._users.pop()
        if self._closed and not self._users:
            self._file.close()

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer. False if the file ends first."""
        with self as number:
            while buffer:
                if hasattr(os, "preadv"):
                    count = os.preadv(number, (buffer,), offset)
                else:
                    with self._seek_lock:
                        self._file.seek(offset)
                        count = self._file.readinto(buffer)
                if not count:
                    return False
                offset, buffer = offset + count, buffer[count:]
        return True

    def write(self, offset: int, data: memoryview) -> None:
        with self as number:
            while data:
                if hasattr(os, "pwrite"):
                    count = os.pwrite(number, data, offset)
                else:
                    with self._seek_lock:
                        self._file.seek(offset)
                        count = self._file.write(data)
                offset, data = offset + count, data[count:]

    def reserve(self, size: int) -> None:
        """Give a new file its blocks, where that is cheap: writes go faster."""
        if sys.platform == "linux" and hasattr(os, "posix_fallocate"):
            import ctypes

            # Not posix_fallocate, which writes to every block where the file system cannot do this.
            # A failure is of no account: if the disk is full, the writes will say so.
            if allocate := getattr(ctypes.CDLL(None), "fallocate64", None):
                with self as number:
                    allocate(number, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def close(self) -> None:
        self._closed = True
        if not self._users:
            self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):  # opening may have failed
            self._file.close()


_kept: OrderedDict[int, weakref.ref[CachedDescriptor]] = OrderedDict()


class CachedDescriptor:
    """A file's descriptor, for as long as it is among the MOST_OPEN that were opened last."""

    descriptor: Descriptor | None = None

    def keep(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        key, kept = id(self), _kept
        kept[key] = weakref.ref(self, lambda _: kept.pop(key, None))
        with contextlib.suppress(KeyError):  # other threads have emptied the table
            while len(kept) > MOST_OPEN:
                _, oldest = kept.popitem(last=False)
                if holder := oldest():
                    holder.descriptor = None

    def drop(self) -> None:
        self.descriptor = None
        _kept.pop(id(self), None)


def _after_fork() -> None:
    if not hasattr(os, "preadv"):  # seeking would move the parent's position too
        for reference in list(_kept.values()):
            if holder := reference():
                holder.drop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
