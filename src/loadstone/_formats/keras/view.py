"""Lending a source to h5py, so that it reads remote files and zip members as it does local ones."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, LoadstoneError, missing_extra
from loadstone._formats.keras.structures import SUPERBLOCK, Structures
from loadstone._storage.base import Source

_BLOCKS = 256
# The exceptions to which h5py maps the errors of the HDF5 library.
_FAULTS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)


class _View(io.RawIOBase):
    """HDF5 reads its structure a few bytes at a time, so small reads share blocks."""

    def __init__(self, source: Source, reads_text: bool) -> None:
        self._source, self._at, self._reads_text = source, 0, reads_text
        self._step = min(source.root.run, 1 << 16)
        self._blocks: dict[int, bytes] = {}
        self._structures = Structures(source, self._small)
        self.failure: LoadstoneError | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._source.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._source.size - self._at)]
        try:
            if len(target) > self._step:
                self._source.read_into(self._at, target)
            else:
                target[:] = self._small(self._at, len(target))
            self._structures.check(self._at, bytes(target[: len(SUPERBLOCK)]))
            if self._reads_text:
                self._structures.check_strings(self._at, bytes(target))
        except LoadstoneError as error:
            # Raised through HDF5, it would leave a file half open, which crashes Python at exit.
            self.failure = self.failure or error.with_traceback(None)
        if self.failure:
            target[:] = bytes(len(target))  # in which HDF5 finds nothing to follow
        self._at += len(target)
        return len(target)

    def _small(self, offset: int, size: int) -> bytes:
        """Up to a block's worth of bytes, or fewer at the end of the source."""
        size = min(size, self._source.size - offset)
        if size <= 0:
            return b""
        index, skip = divmod(offset, self._step)
        data = self._block(index)[skip : skip + size]
        return (
            data if len(data) == size else data + self._small(offset + len(data), size - len(data))
        )

    def _block(self, index: int) -> bytes:
        if index not in self._blocks:
            if len(self._blocks) == _BLOCKS:
                del self._blocks[next(iter(self._blocks))]
            start = index * self._step
            size = min(self._step, self._source.size - start)
            self._blocks[index] = self._source.read(start, size)
        return self._blocks[index]


@contextmanager
def opened(source: Source, *, reads_text: bool = False) -> Iterator[Any]:
    """The source as an `h5py.File`. What HDF5 finds wrong with it becomes a DamagedError."""
    try:
        import h5py
    except ImportError as error:
        raise missing_extra(source.name, "a Keras or HDF5 file", "h5py") from error
    view = _View(source, reads_text)
    try:
        with h5py.File(view, "r") as file:
            yield file
    except (LoadstoneError, *_FAULTS) as error:
        if view.failure:
            raise view.failure from None
        if isinstance(error, LoadstoneError):
            raise
        cause = f"HDF5 cannot read it: {str(error)[:200]}. {GET_AGAIN}"
        raise DamagedError(source.name, cause) from error
    if view.failure:
        raise view.failure
