"""Counting the bit patterns of narrow values, from which all of their statistics follow."""

from __future__ import annotations

import math

from loadstone._codecs.floats import KERNEL_TYPES, Typed, steps, to_float32
from loadstone._codecs.sums import Summary, place_in_bins, zero_counts
from loadstone._dtypes import DType
from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np


class PatternCounts:
    """How often each bit pattern of a 1- or 2-byte dtype occurs.

    `summarize` and `histogram` are for float16 and bfloat16, and sum in the order of the patterns.
    """

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.size = dtype, 0
        self._counts = zero_counts(256**dtype.itemsize)

    def add(self, data: memoryview) -> None:
        itemsize = self.dtype.itemsize
        self.size += data.nbytes // itemsize
        if enabled():
            native.count_patterns(self._counts, data, itemsize == 2)
            return
        counts, patterns = np.asarray(self._counts), np.frombuffer(data, f"u{itemsize}")
        for span in steps(patterns.size):
            counts += np.bincount(patterns[span], minlength=len(counts))

    def merge(self, other: PatternCounts) -> None:
        self.size += other.size
        if enabled():
            native.add_counts(self._counts, other._counts)
            return
        counts = np.asarray(self._counts)
        counts += other._counts

    def distinct(self) -> tuple[Typed, Array]:
        """The values that occur, and how often."""
        counts = np.asarray(self._counts)
        seen = np.flatnonzero(counts != 0)  # several times as fast as on the integers
        values = seen.astype(f"u{self.dtype.itemsize}").view(self.dtype.carrier)
        return Typed(values, self.dtype), counts[seen]

    def summarize(self, centre: float = 0.0) -> Summary:
        if enabled():
            return Summary(*native.summarize_counts(self._counts, KERNEL_TYPES[self.dtype], centre))
        x, counts = self._doubles()
        nan, inf, zeros = (int(counts[kind].sum()) for kind in (np.isnan(x), np.isinf(x), x == 0))
        x, counts = x[np.isfinite(x)], counts[np.isfinite(x)]
        least, most = float(x.min(initial=math.inf)), float(x.max(initial=-math.inf))
        weighted = (x - centre) * counts
        total, squares = _sum_in_turn(weighted), _sum_in_turn(weighted * (x - centre))
        return Summary(nan, inf, zeros, least + 0, most + 0, total, squares)

    def histogram(self, bins: int, least: float, most: float) -> list[int]:
        """With the bins of `count_bins`."""
        found = zero_counts(bins)
        if enabled():
            native.bin_counts(found, self._counts, KERNEL_TYPES[self.dtype], least, most)
            return list(found)
        x, counts = self._doubles()
        inside, places = place_in_bins(x, bins, least, most)
        np.add.at(np.asarray(found), places, counts[inside])
        return list(found)

    def _doubles(self) -> tuple[Array, Array]:
        values, counts = self.distinct()
        with np.errstate(all="ignore"):
            return to_float32(values).astype(np.float64), counts


def _sum_in_turn(terms: Array) -> float:
    return float(np.append(0.0, terms).cumsum()[-1])
