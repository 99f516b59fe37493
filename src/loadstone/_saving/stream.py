"""Writing one planned file, in fixed memory."""

from __future__ import annotations

import contextlib
import os
import sys
import threading

from loadstone._engine.boxes import Box, runs
from loadstone._engine.buffers import as_bytes, copy, swap_bytes
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import sweep
from loadstone._formats.writing import Layout
from loadstone._numpy import np
from loadstone._progress import Advance
from loadstone._saving.small_tensors import SmallTensors
from loadstone._storage.checksums import Runs
from loadstone._storage.descriptors import Descriptor
from loadstone._storage.file import File

_FLUSH = 1 << 18


def write_file(
    path: str,
    layout: Layout,
    advance: Advance | None = None,
    *,
    sparse: bool = False,
    most_threads: int | None = None,
) -> None:
    """Create the file and sync it. Pieces are written where they belong, in any order.

    A sparse file takes its blocks only as it is written, so others can see how far it has come.
    """
    placements, crc = layout.placements, layout.crc
    sums = [Runs(crc) for _ in placements] if crc else []
    lock, turn = threading.Lock(), threading.Lock()

    small = SmallTensors(placements)

    def write_small(offset: int, data: memoryview) -> None:
        file.write(offset, data)
        if advance:
            advance(len(data))

    def sum_small(index: int, data: memoryview) -> None:
        assert crc
        sums[index].add(0, len(data), crc.update(data, 0))

    def visit(place: int, box: Box, reader: Reader) -> None:
        index = small.others[place]
        offset, _, node = placements[index]
        values = node.take(box, reader)
        if not values.flags.c_contiguous or sys.byteorder == "big":
            values, given = np.empty(values.shape, values.dtype), values
            copy(values, given)
            if sys.byteorder == "big":
                swap_bytes(values, node.dtype)
        data = as_bytes(values)
        starts, run = runs(node.shape, box, node.dtype.itemsize)
        with turn:  # the kernel lets one thread write to a file at a time, and the others spin
            for number, start in enumerate(starts):
                file.write(offset + start, data[number * run : (number + 1) * run])
        if len(starts) > 1:
            return
        if crc:
            value = crc.update(data, 0)
            with lock:
                sums[index].add(starts[0], starts[0] + run, value)
        if run >= _FLUSH and hasattr(os, "posix_fadvise"):
            # This starts the disk on the piece now, instead of on everything at the sync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.number, offset + starts[0], run, os.POSIX_FADV_DONTNEED)

    with contextlib.closing(Descriptor(path, "x")) as file:
        os.ftruncate(file.number, layout.size)
        if not sparse:
            file.reserve(layout.size)
        small.copy(write_small, sum_small if crc else None)
        others = [placements[index][1:] for index in small.others]
        sweep(others, visit, advance=advance, writing=True, most_threads=most_threads)
        for offset, data in layout.frame(_finish_sums(path, layout, sums)):
            file.write(offset, memoryview(data))
        os.fsync(file.number)


def _finish_sums(path: str, layout: Layout, sums: list[Runs]) -> list[int]:
    """Each placement's CRC. One that was written in scattered runs is read back."""
    if layout.crc is None:
        return []
    values = []
    with contextlib.closing(File(path)) as written:
        for (offset, _, node), known in zip(layout.placements, sums, strict=True):
            value = known.value(0, node.nbytes)
            if value is None:
                value = written.sum(layout.crc, offset, offset + node.nbytes)
            values.append(value)
    return values
