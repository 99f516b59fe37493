"""Writing values over a stored tensor, whatever its strides, and keeping its checksum true."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from math import prod

from loadstone._engine.boxes import Box, c_strides, merge_near, offsets, shape_of
from loadstone._engine.buffers import as_bytes, copy, swap_bytes
from loadstone._engine.node import PIECE, Node
from loadstone._engine.reader import ChecksumTracker, Reader
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import sweep
from loadstone._engine.views import view
from loadstone._errors import io_error
from loadstone._numpy import Array, np
from loadstone._storage.base import Window
from loadstone._storage.descriptors import Descriptor
from loadstone._storage.editable import EditableFile

_SCRATCH = PIECE // 2

Update = Callable[[Array, Array], object]
"""Changes the old values of a piece in place, given the new ones. Both have carrier dtypes."""


def overwrite(name: str | None, target: Stored, values: Node, update: Update | None = None) -> None:
    """Write values of the target's shape, in fixed memory. They must not be read from it."""
    file = target.source.root
    assert isinstance(file, EditableFile)
    # Turn both so that the target's strides are positive and fall from axis to axis.
    picks = tuple(
        range(size)[:: -1 if stride < 0 else 1]
        for size, stride in zip(target.shape, target.byte_strides(), strict=True)
    )
    turned, values = view(target, picks, target.order()), view(values, picks, target.order())
    assert isinstance(turned, Stored)
    with file.editing() as descriptor:
        edit = _Edit(turned, descriptor)
        anew = False

        def visit(_: int, box: Box, reader: Reader) -> None:
            piece = values.take(box, reader)
            if update:
                # Unchecked: the checksum is out of date until the edit ends.
                piece, given = turned.take(box, Reader(ChecksumTracker(verify=False))), piece
                update(piece, given)
            edit.write(box, piece)

        try:
            sweep([(name, values)], visit, writing=True)
            anew = not update and target.nbytes == target.source.size
        finally:
            edit.finish(file, anew)


class _Edit:
    def __init__(self, target: Stored, descriptor: Descriptor) -> None:
        self._target, self._descriptor = target, descriptor
        self._source, self._origin = target.source, target.source.position(0) or 0
        self._change = 0  # what the writes so far have done to the CRC
        self._lock = threading.Lock()

    def write(self, box: Box, values: Array) -> None:
        target = self._target
        if target.byteorder != sys.byteorder:
            values = values.copy()
            swap_bytes(values, target.dtype)
        strides = target.byte_strides()
        offset = target.offset + sum(s.start * n for s, n in zip(box, strides, strict=True))
        with self._lock:  # pieces interleave, and each writes back what lies between its elements
            self._scatter(offset, strides, values.reshape(shape_of(box)))

    def _scatter(self, offset: int, strides: Sequence[int], values: Array) -> None:
        """Write near elements as one run, with the bytes between them as they were."""
        strides = [stride for stride, size in zip(strides, values.shape, strict=True) if size > 1]
        values = values.squeeze()
        shape = values.shape
        split, run, dense = merge_near(shape, strides, values.itemsize, self._source.root.gap)
        size = prod(shape[:split]) * run
        if size > _SCRATCH and not dense:
            step = max(1, shape[0] * _SCRATCH // size)
            for row in range(0, shape[0], step):
                self._scatter(offset + row * strides[0], strides, values[row : row + step])
            return
        starts = offsets(offset, shape[:split], strides[:split])
        old = None
        if self._source.checksum or not dense:
            old = np.empty(size, np.uint8)
            self._source.read_runs(starts, old.data)
        new = values
        if not dense or not values.flags.c_contiguous:
            if old is None:
                new = np.empty(size, np.uint8)
            else:
                new = old.copy() if self._source.checksum else old
            layout = (*c_strides(shape[:split], run), *strides[split:])
            copy(np.ndarray(shape, values.dtype, new, strides=layout), values)
        self._put(starts, as_bytes(new), None if old is None else old.data)

    def _put(self, starts: list[int], new: memoryview, old: memoryview | None) -> None:
        run, checksum = len(new) // len(starts), self._source.checksum
        try:
            for number, start in enumerate(starts):
                part = slice(number * run, (number + 1) * run)
                self._descriptor.write(self._origin + start, new[part])
                if checksum and old:
                    # A CRC is linear, so a change can be added in without reading the rest,
                    # and damage elsewhere in the tensor still shows afterwards.
                    crc = checksum.crc
                    change = crc.update(old[part], 0) ^ crc.update(new[part], 0)
                    self._change ^= crc.combine(change, 0, self._source.size - start - run)
        except OSError as error:
            raise io_error(self._source.name, "write it", error) from error

    def finish(self, file: EditableFile, anew: bool) -> None:
        """Store the checksum. `anew` is for when all was replaced, any earlier damage included."""
        source, checksum = self._source, self._source.checksum
        if not checksum:
            return
        assert isinstance(source, Window)
        value = source.sum(checksum.crc, 0, source.size) if anew else checksum.value ^ self._change
        source.checksum = checksum._replace(value=value)
        try:
            file.record(self._descriptor, self._origin, value)
        except OSError as error:
            raise io_error(source.name, "write it", error) from error
