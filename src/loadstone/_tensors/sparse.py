"""Tensors that store only some entries, made dense a box at a time in fixed memory."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from loadstone._engine.boxes import Box, Shape
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._numpy import Array, np

_STEP = 1 << 16  # entries, pointers or values in memory at a time


class _Run(NamedTuple):
    """Consecutive entries, and the pointers that place them if the layout has any."""

    entries: range
    pointers: range = range(0)


class Sparse(Computed):
    """Entries added into zeros. Each has an index on the leading axes and fills the others.

    The first operand is the values, one entry to a row.
    """

    __slots__ = ("_file", "_reaches")

    def __init__(self, file: str, shape: Shape, values: Node, *indices: Node) -> None:
        super().__init__(shape, values.dtype, values, *indices)
        self._file = file
        self._reaches: list[tuple[_Run, Box]] | None = None

    def runs(self, reader: Reader) -> Iterator[_Run]:
        raise NotImplementedError

    def coordinates(self, run: _Run, reader: Reader) -> list[Array]:
        """For each sparse axis, the index of each entry."""
        raise NotImplementedError

    def weight(self) -> int:
        return 2 * self.dtype.itemsize

    def damaged(self, what: str) -> DamagedError:
        return DamagedError(self._file, f"a sparse tensor has {what}. {GET_AGAIN}")

    def _survey(self, reader: Reader) -> list[tuple[_Run, Box]]:
        """Check every index once, and note each run's reach so that a box can skip most runs."""
        if self._reaches is None:
            reaches = []
            for run in self.runs(reader):
                axes = self.coordinates(run, reader)
                reach = tuple(range(int(axis.min()), int(axis.max()) + 1) for axis in axes)
                if any(r.start < 0 or r.stop > n for r, n in zip(reach, self.shape, strict=False)):
                    raise self.damaged("an index outside its shape")
                reaches.append((run, reach))
            self._reaches = reaches
        return self._reaches

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        values = self.operands[0]
        split = len(box) - len(values.shape) + 1
        dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        dense[...] = 0
        width = prod(out.shape[split:])
        rows, step = dense.reshape(-1, width), max(1, _STEP // width)
        for run, reach in self._survey(reader):
            if any(r.stop <= s[0] or s[-1] < r.start for r, s in zip(reach, box, strict=False)):
                continue
            inside, places = _locate(self.coordinates(run, reader), box, len(run.entries))
            at = 0
            while at < len(inside):
                end = int(np.searchsorted(inside, inside[at] + step))
                first, last = int(inside[at]), int(inside[end - 1])
                part = values.take((run.entries[first : last + 1], *box[split:]), reader)
                self._add(rows, places[at:end], part.reshape(-1, width)[inside[at:end] - first])
                at = end
        if dense is not out:
            copy(out, dense)

    def _add(self, rows: Array, places: Array, values: Array) -> None:
        """Repeated indices add up in the order stored, rounding each time as torch does."""
        rows, values = rows.view(self.dtype.numpy), values.view(self.dtype.numpy)
        with np.errstate(all="ignore"):
            if rows.shape[1] == 1:
                np.add.at(rows[:, 0], places, values[:, 0])
            elif (places[1:] > places[:-1]).all():
                rows[places] += values
            else:
                np.add.at(rows, places, values)


def _locate(coordinates: list[Array], box: Box, count: int) -> tuple[Array, Array]:
    """Which entries lie in a box, and the flat place in it of each of those."""
    wanted, places = np.ones(count, bool), np.zeros(count, np.int64)
    for indices, span in zip(coordinates, box, strict=False):
        place = indices - span.start
        if span.step > 1 and len(span) > 1:
            place, rest = np.divmod(place, span.step)
            wanted &= rest == 0
        wanted &= (place >= 0) & (place < len(span))
        places = places * len(span) + place
    inside = np.flatnonzero(wanted)
    return inside, places[inside]


def _steps(start: int, stop: int) -> Iterator[range]:
    return (range(at, min(at + _STEP, stop)) for at in range(start, stop, _STEP))


class CooSparse(Sparse):
    """COO: a row of indices for each sparse axis."""

    __slots__ = ()

    def runs(self, reader: Reader) -> Iterator[_Run]:
        return map(_Run, _steps(0, self.operands[0].shape[0]))

    def coordinates(self, run: _Run, reader: Reader) -> list[Array]:
        indices = self.operands[1]
        rows = indices.take((range(indices.shape[0]), run.entries), reader)
        return list(rows.astype(np.int64, copy=False))


class CsrSparse(Sparse):
    """CSR with a leading axis of batches: the flat pointers, then the flat column indices."""

    __slots__ = ()

    def _starts(self, span: range, reader: Reader) -> Array:
        """Pointers that count entries from the start of the first batch, not of their own."""
        batches, rows = self.shape[:2]
        count = self.operands[0].shape[0] // batches
        pointers = self.operands[1].take((span,), reader).astype(np.int64)
        batch, row = np.divmod(np.arange(span.start, span.stop), rows + 1)
        starts: Array = pointers + batch * count
        if (
            pointers[row == 0].any()
            or (pointers[row == rows] != count).any()
            or ((pointers < 0) | (pointers > count)).any()
            or (starts[1:] < starts[:-1]).any()
        ):
            raise self.damaged("compressed indices that do not rise from 0 to its count of values")
        return starts

    def runs(self, reader: Reader) -> Iterator[_Run]:
        for rows in _steps(0, self.operands[1].shape[0] - 1):
            starts = self._starts(range(rows.start, rows.stop + 1), reader)
            for entries in _steps(int(starts[0]), int(starts[-1])):
                first, last = np.searchsorted(starts, [entries[0], entries[-1]], "right").tolist()
                yield _Run(entries, range(rows.start + first - 1, rows.start + last + 1))

    def coordinates(self, run: _Run, reader: Reader) -> list[Array]:
        entries, pointers = run
        starts = self._starts(pointers, reader).clip(entries.start, entries.stop)
        if (starts[0], starts[-1]) != (entries.start, entries.stop):
            raise self.damaged("indices that changed while it was open")
        lines = np.repeat(np.arange(pointers.start, pointers.stop - 1), np.diff(starts))
        columns = self.operands[2].take((entries,), reader).astype(np.int64, copy=False)
        return [*np.divmod(lines, self.shape[1] + 1), columns]
