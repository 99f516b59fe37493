"""Large reads that miss the page cache go around it, which takes the kernel far less work."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections import deque

from loadstone._numpy import np
from loadstone._storage.descriptors import Descriptor

LEAST_FILE = 256 << 20
LEAST_READ = 1 << 20
_BLOCK = 4096
_CHUNK = 4 << 20
_spare: deque[mmap.mmap] = deque(maxlen=8)  # aligned buffers, shared by all files


class Direct:
    """Reads one file with O_DIRECT, until that turns out not to work there."""

    def __init__(self) -> None:
        self._usable = (
            all(hasattr(os, name) for name in ("O_DIRECT", "RWF_NOWAIT", "preadv", "posix_fadvise"))
            and os.environ.get("LOADSTONE_DIRECT") != "0"
        )

    def read_into(self, descriptor: Descriptor, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer if its bytes are not cached. False if the usual read is still to do."""
        if not self._usable:
            return False
        try:
            return _is_cold(descriptor, offset + len(buffer) // 2) and self._read(
                descriptor, offset, buffer
            )
        except OSError:  # not on this file system; a true fault will show in the usual read
            self._usable = False
            return False

    def _read(self, descriptor: Descriptor, offset: int, buffer: memoryview) -> bool:
        if not os.major(os.fstat(descriptor.number).st_dev):  # no disk of its own: NFS, FUSE...
            self._usable = False
            return False
        try:
            pages = _spare.pop()
        except IndexError:
            pages = mmap.mmap(-1, _CHUNK, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        # By the descriptor, not the path, so that it is the same file even if replaced since.
        number = os.open(f"/proc/self/fd/{descriptor.number}", os.O_RDONLY | os.O_DIRECT)
        try:
            source, out = np.frombuffer(pages, np.uint8), np.frombuffer(buffer, np.uint8)
            while len(out):
                skip = offset % _BLOCK
                count = min(len(out), _CHUNK - skip)
                whole_blocks = source[: skip + count + -(skip + count) % _BLOCK]
                if os.preadv(number, (whole_blocks.data,), offset - skip) < skip + count:
                    return False
                out[:count] = source[skip : skip + count]
                offset, out = offset + count, out[count:]
        finally:
            os.close(number)
            _spare.append(pages)
        return True


def is_cached(descriptor: Descriptor, offset: int) -> bool:
    """Whether the page cache has that byte. False where the system cannot tell."""
    try:
        os.preadv(descriptor.number, (bytearray(1),), offset, os.RWF_NOWAIT)
    except (OSError, AttributeError):
        return False
    return True


def _is_cold(descriptor: Descriptor, offset: int) -> bool:
    try:
        os.preadv(descriptor.number, (bytearray(1),), offset, os.RWF_NOWAIT)
    except BlockingIOError:
        # With this one page cached, the next reader takes the usual way and fills the cache. So a
        # file that is read once costs no cache, and one that is read again and again gets warm.
        os.posix_fadvise(descriptor.number, offset, 1, os.POSIX_FADV_WILLNEED)
        return True
    return False
