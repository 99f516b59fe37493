"""Files that are compressed as a whole."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import sys
import threading
import weakref
from typing import Any

from loadstone._errors import (
    CUT_SHORT,
    GET_AGAIN,
    DamagedError,
    FormatError,
    LoadstoneError,
    io_error,
    missing_extra,
)
from loadstone._limits import LimitUsage
from loadstone._storage.base import Root, Source
from loadstone._storage.decoded import stored_size
from loadstone._storage.inflating import GZIP, ZLIB, Inflating

_STEP = 1 << 20
# Each signature, with zlib's number for it, or the module whose `open` decodes it.
_CODECS: dict[bytes, int | str] = {
    rb"\x1f\x8b\x08": GZIP,
    rb"\x78[\x01\x5e\x9c\xda]": ZLIB,
    rb"BZh[1-9]": "bz2",
    rb"\xfd7zXZ\0|\x5d\0\0": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
    rb"\x04\x22\x4d\x18": "lz4.frame",
}
SIGNATURE = b"|".join(_CODECS)


def decompressed(stored: Source, head: bytes, usage: LimitUsage) -> Root | None:
    """What the file decodes to, or None if it is not compressed. This takes one pass over it."""
    codec = next((codec for start, codec in _CODECS.items() if re.match(start, head)), None)
    if codec is None:
        return None
    root = Inflating(stored, codec, stored.name) if type(codec) is int else _Spooled(stored, codec)
    root.verify, on_disk = stored.root.verify, stored_size(stored)
    root.measure(usage.most_expanded(on_disk))
    if error := usage.expand(on_disk, root.size, stored.name, "its start alone"):
        root.close()
        raise error
    return root


class SourceFile(io.RawIOBase):
    """A source as a file object, for the libraries that take one."""

    def __init__(self, source: Source) -> None:
        self.source, self._at = source, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self.source.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(0, self.source.size - self._at)]
        if target:
            self.source.read_into(self._at, target)
        self._at += len(target)
        return len(target)


class _Scratch:
    """A file with no name. It closes with its last user, so never under a read."""

    def __init__(self) -> None:
        import tempfile

        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._discard, self.file)

    @staticmethod
    def _discard(file: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk, what is buffered cannot be written
            file.close()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # a forked process shares the position
            return os.pread(self.file.fileno(), size, offset)
        with self._lock:
            self.file.seek(offset)
            return self.file.read(size)


class _Spooled(Root):
    """Only zlib's decoder can be copied. Others could not go back, so they decode to disk, once."""

    def __init__(self, stored: Source, module: Any) -> None:
        super().__init__(stored.name, 0)
        self.stored, self._module = stored, module
        self._scratch: _Scratch | None = None
        self._decoding: Any = threading.Lock()

    def measure(self, most: int) -> None:
        """Find the size by decoding everything, but stop soon after `most` bytes."""
        try:
            scratch, size = _Scratch(), 0
            with self._open() as stream:
                while size <= most and (data := self._read(stream)):
                    size += scratch.file.write(data)
            scratch.file.flush()
        except OSError as error:
            raise io_error(self.label, "decompress it to a file in TMPDIR", error) from error
        self._scratch, self.size = scratch, size

    def _open(self) -> Any:
        try:
            module = importlib.import_module(self._module)
        except ImportError as error:
            if self._module == "lz4.frame":
                raise missing_extra(self.label, "an LZ4 file", "lz4") from error
            cause = f"this Python has no {self._module} module. Decompress the file first."
            raise FormatError(self.label, cause) from error
        return module.open(io.BufferedReader(SourceFile(self.stored), _STEP), "rb")

    def _read(self, stream: Any) -> bytes:
        try:
            data: bytes = stream.read(_STEP)
        except LoadstoneError:
            raise
        except EOFError as error:
            cause = f"the compressed data stops unfinished. {CUT_SHORT}"
            raise DamagedError(self.label, cause) from error
        except Exception as error:  # each decoder has an exception of its own
            raise DamagedError(self.label, f"it cannot be decompressed. {GET_AGAIN}") from error
        return data

    def fetch(self, offset: int, buffer: memoryview) -> None:
        if self._scratch is None:  # it was sent to another process
            with self._decoding:
                if self._scratch is None:
                    self.measure(self.size)
        scratch = self._scratch
        self.require_open()
        assert scratch
        try:
            for start in range(0, len(buffer), _STEP):
                part = buffer[start : start + _STEP]
                part[:] = scratch.read(offset + start, len(part))
        except OSError as error:
            raise io_error(self.label, "read its decompressed copy", error) from error

    def close(self) -> None:
        super().close()
        self._scratch = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_scratch": None, "_decoding": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_decoding": threading.Lock()})
