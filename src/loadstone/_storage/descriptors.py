"""Open files: positional reads and writes, and a cap on how many stay open."""

from __future__ import annotations

import io
import os
import sys
import threading
import weakref
from collections import OrderedDict

MOST_OPEN = 64  # a quarter of the lowest usual limit on open files, macOS's 256


class Descriptor:
    """An open file. It closes with its last reference, so a read under way always finishes."""

    def __init__(self, path: str, mode: str = "r") -> None:
        self._file = io.FileIO(path, mode)
        self._lock = threading.Lock()
        self.number = self._file.fileno()

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer. False if the file ends first."""
        while buffer:
            if hasattr(os, "preadv"):
                count = os.preadv(self.number, (buffer,), offset)
            else:
                with self._lock:
                    self._file.seek(offset)
                    count = self._file.readinto(buffer)
            if not count:
                return False
            offset, buffer = offset + count, buffer[count:]
        return True

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self.number, data, offset)
            else:
                with self._lock:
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
                allocate(self.number, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    __del__ = close


class Slot:
    """Where a file keeps its descriptor. The longest open are emptied to make room."""

    descriptor: Descriptor | None = None

    def put(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        with _lock:
            _filled.pop(id(self), None)
            _filled[id(self)] = weakref.ref(self)
            if len(_filled) > MOST_OPEN:
                live = [(k, slot) for k, ref in _filled.items() if (slot := ref())]
                live = [(k, slot) for k, slot in live if slot.descriptor]
                for _, slot in live[:-MOST_OPEN]:
                    slot.descriptor = None
                _filled.clear()
                _filled.update((k, weakref.ref(slot)) for k, slot in live[-MOST_OPEN:])


_filled: OrderedDict[int, weakref.ref[Slot]] = OrderedDict()
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if not hasattr(os, "preadv"):  # seeking would move the parent's position too
        for ref in _filled.values():
            if slot := ref():
                slot.descriptor = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
