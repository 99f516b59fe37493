"""A file on a local or mounted disk."""

from __future__ import annotations

import mmap
import os
import stat
import sys
from collections.abc import Sequence
from typing import Any

from loadstone._errors import SourceError, io_error
from loadstone._storage.base import Root
from loadstone._storage.checksums import Crc
from loadstone._storage.descriptors import CachedDescriptor, Descriptor
from loadstone._storage.direct import LEAST_FILE, LEAST_READ, Direct, is_cached

_STEP = 2 << 20  # one huge page, which is still in the processor's cache when it is summed
_CHANGED = "the file was changed or replaced while it was open. Open it again."


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _map_privately(number: int, size: int) -> mmap.mmap:
    """A copy-on-write map. Linux refuses one larger than memory, unless told to reserve none."""
    if sys.platform != "linux":
        return mmap.mmap(number, size, access=mmap.ACCESS_COPY)
    # Python names the flag only from 3.13. Its value depends on the processor.
    usual = 0x40 if os.uname().machine.startswith(("ppc", "sparc")) else 0x4000
    no_reserve = getattr(mmap, "MAP_NORESERVE", usual)
    return mmap.mmap(number, size, flags=mmap.MAP_PRIVATE | no_reserve)


class File(Root):
    """Reads give the bytes that the file had when it was opened, or an error."""

    def __init__(self, path: str) -> None:
        self._cached, self._direct = CachedDescriptor(), Direct()
        try:
            # Absolute, because the file may be opened again after a chdir.
            self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            # Asked first, because opening a pipe would wait for a writer.
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise SourceError(
                    path, "this is not a regular file. Save its content to one and open that."
                )
            descriptor = Descriptor(self.path)
            self._stamp = stamp_of(os.fstat(descriptor.number))
        except OSError as error:
            raise io_error(path, "open it", error) from error
        super().__init__(path, self._stamp[1])
        self._cached.keep(descriptor)

    def _descriptor(self) -> Descriptor:
        descriptor = self._cached.descriptor
        if descriptor is None:
            descriptor = Descriptor(self.path)
            self._cached.keep(descriptor)
        return descriptor

    def _require_unchanged(self, descriptor: Descriptor, complete: bool = True) -> None:
        if not complete or stamp_of(os.fstat(descriptor.number)) != self._stamp:
            raise SourceError(self.label, _CHANGED)

    def require_current(self) -> None:
        try:
            current = stamp_of(os.stat(self.path)) == self._stamp
        except OSError:
            current = False
        if not current:
            raise SourceError(self.label, _CHANGED)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        self.read_runs((offset,), buffer)

    def read_runs(self, offsets: Sequence[int], buffer: memoryview) -> None:
        self.require_open()
        run = len(buffer) // len(offsets)
        try:
            descriptor = self._descriptor()
            direct, complete = self._direct_for(run), True
            for index, offset in enumerate(offsets):
                part = buffer[index * run : (index + 1) * run]
                if not (direct and direct.read_into(descriptor, offset, part)):
                    complete &= descriptor.read_into(offset, part)
            self._require_unchanged(descriptor, complete)
        except OSError as error:
            raise io_error(self.label, "read it", error) from error

    def read_summing(self, offset: int, buffer: memoryview, crc: Crc) -> int:
        if len(buffer) <= _STEP:
            return super().read_summing(offset, buffer, crc)
        self.require_open()
        try:
            descriptor = self._descriptor()
            direct, complete, value = self._direct_for(len(buffer)), True, 0
            filled = direct and direct.read_into(descriptor, offset, buffer)
            for start in range(0, len(buffer), _STEP):
                part = buffer[start : start + _STEP]
                if not filled:
                    complete &= descriptor.read_into(offset + start, part)
                value = crc.update(part, value)
            self._require_unchanged(descriptor, complete)
        except OSError as error:
            raise io_error(self.label, "read it", error) from error
        return value

    def _direct_for(self, run: int) -> Direct | None:
        return self._direct if run >= LEAST_READ and self.size >= LEAST_FILE else None

    def is_cached(self, offset: int) -> bool:
        descriptor = self._cached.descriptor
        return descriptor is not None and is_cached(descriptor, offset)

    def map(self) -> mmap.mmap | None:
        self.require_open()
        try:
            descriptor = self._descriptor()
            self._require_unchanged(descriptor)
            return _map_privately(descriptor.number, self.size)
        except (OSError, ValueError):  # not every file system can map; reading still works
            return None

    def close(self) -> None:
        super().close()
        self._cached.drop()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached": CachedDescriptor(), "_direct": Direct()}
