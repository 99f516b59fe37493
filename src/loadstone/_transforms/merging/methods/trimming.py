"""Which of a fine-tune's differences from its base are kept: the largest, or some at random.

All tensors here are flat, so that an element's index decides ties and draws.
"""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from loadstone._codecs.floats import Typed, steps, to_float32
from loadstone._codecs.merging import MAGNITUDE_BINS, Task, count_magnitudes
from loadstone._dtypes import DTYPES
from loadstone._engine.boxes import Box
from loadstone._engine.node import Node
from loadstone._engine.passes import Pass, Scan, Scans, gather, total
from loadstone._engine.views import view
from loadstone._numpy import Array, np

_LOW_BITS = 16
_LEAST_SUM = 1e-7  # mergekit does not rescale below this
_MIXERS = (0x7FEB352D, 0x846CA68B)  # odd multipliers that spread each bit of an index over all


class Trim(NamedTuple):
    """How one fine-tune is thinned out."""

    density: float
    seed: str | None
    """Without one, the largest differences are kept."""
    rescales: bool
    """Whether what is kept grows to the L1 norm that the whole had."""

    @property
    def needs_pass(self) -> bool:
        return 0 < self.density < 1 and (self.seed is None or self.rescales)

    def task(self, values: Typed, span: range, found: Sequence[float]) -> Task:
        """For the elements at those indexes. `found` is this fine-tune's row of `Thresholds`."""
        threshold, ties_end, rescale = found
        if not 0 < self.density < 1:
            return Task(values, keep=None if self.density else np.zeros(len(span), bool))
        if self.seed is not None:
            return Task(values, keep=_draw(span, self.seed, self.density), rescale=rescale)
        return Task(values, 1, threshold, bisect.bisect_left(span, ties_end), rescale=rescale)


UNTRIMMED = (0.0, 0.0, 1.0)


def _draw(span: range, seed: str, density: float) -> Array:
    """A hash of each index, so that the draws do not depend on how the tensor is cut."""
    keys = np.frombuffer(hashlib.sha256(seed.encode(errors="replace")).digest(), "<u4")
    keep = np.empty(len(span), bool)
    for part in steps(len(span)):
        indexes = span[part]
        bits = np.arange(len(indexes), dtype=np.uint32)
        bits *= np.uint32(indexes.step & 0xFFFFFFFF)
        bits += np.uint32(indexes.start & 0xFFFFFFFF)
        for key, mixer in zip(keys, _MIXERS, strict=False):
            bits += key
            bits ^= bits >> 16
            bits *= np.uint32(mixer)
        bits ^= bits >> 15
        np.less(bits, np.uint32(density * (1 << 32)), out=keep[part])
    return keep


class Thresholds(Pass):
    """A row for each fine-tune: the least magnitude kept, where its ties end, and the rescaling.

    The threshold is the k-th largest magnitude exactly. One scan counts the high halves of the bit
    patterns, and a second the low halves under the high half that it has. Of equal magnitudes, the
    first are kept.
    """

    __slots__ = ("_trims",)

    def __init__(self, base: Node, tuned: Sequence[Node], trims: Sequence[Trim]) -> None:
        super().__init__((len(tuned), len(UNTRIMMED)), DTYPES["float64"], base, *tuned)
        self._trims = tuple(trims)

    def parameters(self) -> Hashable:
        return self._trims

    def run(self) -> Scans[Array]:
        rows = np.array([UNTRIMMED] * len(self._trims))
        ranked = [n for n, trim in enumerate(self._trims) if trim.needs_pass and trim.seed is None]
        if ranked:
            rows[ranked, :2] = yield from self._largest(ranked)
        for number, trim in enumerate(self._trims):
            if trim.needs_pass and trim.rescales:
                rows[number, 2] = yield from self._rescaling(number, rows[number].tolist())
        return rows

    def _largest(self, numbers: list[int]) -> Scans[list[tuple[float, int]]]:
        nodes = [self.operands[0], *(self.operands[1 + number] for number in numbers)]
        size = nodes[0].shape[0]

        def count(values: Sequence[Array], prefixes: Sequence[int | None]) -> Array:
            base, *tuned = (Typed(v, node.dtype) for v, node in zip(values, nodes, strict=True))
            counts = np.zeros((len(tuned), MAGNITUDE_BINS), np.int64)
            for row, own, prefix in zip(counts, tuned, prefixes, strict=True):
                count_magnitudes(row, own, base, prefix)
            return counts

        zeros = np.zeros((len(numbers), MAGNITUDE_BINS), np.int64)
        counts = yield from total(
            nodes, lambda _, *v: count(v, [None] * len(numbers)), zeros.copy()
        )
        wanted = [max(1, int(self._trims[number].density * size)) for number in numbers]
        highs, wanted_there = zip(*map(_from_the_top, counts, wanted), strict=True)
        pieces: list[list[tuple[range, Array, Array]]] = [[] for _ in numbers]

        def note(box: Box, measured: Array) -> None:
            np.add(zeros, measured, out=zeros)
            for own, row in zip(pieces, measured, strict=True):
                (bins,) = row.nonzero()
                own.append((box[0], bins.astype(np.uint16), row[bins].astype(np.uint32)))

        yield Scan(nodes, lambda _, *values: count(values, highs), note)
        found = []
        for place, tuned in enumerate(nodes[1:]):
            low, ties = _from_the_top(zeros[place], wanted_there[place])
            threshold = float(np.uint32(highs[place] << _LOW_BITS | low).view(np.float32))
            end = size
            if ties < zeros[place, low]:
                end = yield from _end_of_ties(nodes[0], tuned, pieces[place], threshold, low, ties)
            found.append((threshold, end))
        return found

    def _rescaling(self, number: int, row: list[float]) -> Scans[float]:
        nodes, trim = [self.operands[0], self.operands[1 + number]], self._trims[number]

        def measure(box: Box, base: Array, tuned: Array) -> Array:
            values = Typed(tuned, nodes[1].dtype)
            sizes, task = (
                _sizes(Typed(base, nodes[0].dtype), values),
                trim.task(values, box[0], row),
            )
            kept = task.keep
            if kept is None:
                kept = sizes > task.threshold
                kept[: task.ties_end] |= sizes[: task.ties_end] == task.threshold
            return np.array([sizes.sum(dtype=np.float64), (sizes * kept).sum(dtype=np.float64)])

        before, after = yield from total(nodes, measure, np.zeros(2))
        return 1.0 if min(before, after) < _LEAST_SUM else float(before / after)


def _sizes(base: Typed, tuned: Typed) -> Array:
    difference: Array = to_float32(tuned) - to_float32(base)
    return np.abs(difference, out=difference)


def _from_the_top(counts: Array, wanted: int) -> tuple[int, int]:
    """The bin in which the `wanted` largest values end, and how many of them lie in it."""
    reached = counts[::-1].cumsum()
    place = int(reached.searchsorted(wanted))
    found = len(counts) - 1 - place
    return found, wanted - int(reached[place] - counts[found])


def _end_of_ties(
    base: Node,
    tuned: Node,
    pieces: list[tuple[range, Array, Array]],
    threshold: float,
    low: int,
    ties: int,
) -> Scans[int]:
    """The index after the last of the first `ties` values that equal the threshold."""
    for span, bins, counts in pieces:
        here = int(counts[bins == low].sum())
        if ties <= here:
            origin = yield from gather(view(base, (span,), (0,)))
            values = yield from gather(view(tuned, (span,), (0,)))
            sizes = _sizes(Typed(origin, base.dtype), Typed(values, tuned.dtype))
            is_tied = np.isnan(sizes) if np.isnan(threshold) else sizes == threshold
            return span.start + int(np.flatnonzero(is_tied)[ties - 1]) + 1
        ties -= here
    raise AssertionError("the pieces hold every tie")
