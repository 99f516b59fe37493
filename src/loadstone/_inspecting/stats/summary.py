"""What has been seen of one tensor, piece by piece."""

from __future__ import annotations

import math
import threading
from fractions import Fraction

from loadstone._codecs import sums
from loadstone._codecs.floats import KERNEL_TYPES, Typed, to_float32
from loadstone._codecs.patterns import PatternCounts
from loadstone._engine.node import Node
from loadstone._inspecting.numbers import dot, doubles, exact, exponent, native, scaled, square_root
from loadstone._inspecting.stats.floats import describe
from loadstone._inspecting.stats.report import BINS, TensorStats
from loadstone._numpy import Array, np


class Summary:
    """Takes the pieces of one tensor from any thread, and gives the same result in any order."""

    _lock = threading.Lock()

    def __init__(self, name: str, node: Node) -> None:
        self.name, self.node = name, node
        self.finite = self.zeros = self.nan = self.inf = 0
        self.least, self.most = math.inf, -math.inf
        self.total = self.squares = Fraction()
        self.bins: list[int] = []
        self._tables: list[PatternCounts] = []  # one for each thread that has been at work
        self._counted = 0
        self._described: TensorStats | None = None

    def count_patterns(self, data: memoryview) -> None:
        """Narrow values have few bit patterns. Counting those is quick, and takes one sweep."""
        dtype = self.node.dtype
        with self._lock:
            table = self._tables.pop() if self._tables else PatternCounts(dtype)
        table.add(data)
        with self._lock:
            self._counted += data.nbytes
            if self._counted < self.node.nbytes:
                self._tables.append(table)
                return
        while self._tables:
            table.merge(self._tables.pop())
        if dtype in KERNEL_TYPES:
            self._described = describe(self.node, table)
            return
        values, counts = table.distinct()
        with np.errstate(all="ignore"):
            distinct = native(*values)
            self.add(distinct, counts)
            self.bin(distinct, counts)

    def add(self, values: Array, counts: Array | None = None) -> None:
        """`counts` says how often each value occurs, if not once."""
        values = _real(values)
        least, most, nan, inf = values.min().item(), values.max().item(), 0, 0
        if not math.isfinite(least) or not math.isfinite(most):
            nan, inf = _count(np.isnan(values), counts), _count(np.isinf(values), counts)
            values, counts = _finite(values, counts)
            least = values.min(initial=math.inf).item()
            most = values.max(initial=-math.inf).item()
        count = values.size if counts is None else int(counts.sum())
        zeros, total, squares = _count(values == 0, counts), Fraction(), Fraction()
        if count:
            total, squares = _moments(values, counts, count, exponent(max(most, -least)))
        self._merge(sums.Summary(nan, inf, zeros, least, most, 0, 0), count, total, squares)

    def add_floats(self, values: Typed) -> None:
        """`add`, by a kernel. The sums are taken about one of the values, where little cancels."""
        values = values.flat()
        first = float(to_float32(values.part(slice(1)))[0])
        centre = first if math.isfinite(first) else 0.0
        found = sums.summarize(values, centre)
        count, middle, residue = (
            values.array.size - found.nan - found.inf,
            Fraction(centre),
            Fraction(found.total),
        )
        total = count * middle + residue
        self._merge(found, count, total, Fraction(found.squares) + middle * (total + residue))

    def bin_floats(self, values: Typed) -> None:
        """`bin`, by a kernel."""
        found = np.zeros(BINS, np.int64)
        sums.count_bins(found, values, self.least, self.most)
        with self._lock:
            self.bins = (found + (self.bins or 0)).tolist()

    def _merge(self, found: sums.Summary, count: int, total: Fraction, squares: Fraction) -> None:
        nan, inf, zeros, least, most, *_ = found
        with self._lock:
            # Adding 0 turns -0.0 into 0.0. Which of the two min() gives would depend on the order.
            self.least, self.most = min(self.least, least + 0), max(self.most, most + 0)
            self.total, self.squares = self.total + total, self.squares + squares
            self.finite, self.zeros = self.finite + count, self.zeros + zeros
            self.nan, self.inf = self.nan + nan, self.inf + inf

    def bin(self, values: Array, counts: Array | None = None) -> None:
        """Call it once every value has been added."""
        values = _real(values)
        if self.nan or self.inf:
            values, counts = _finite(values, counts)
        if not values.size:
            return
        if self.least == self.most:
            places = np.full(values.size, BINS // 2)
        else:
            power = exponent(max(self.most, -self.least))
            least, most = (Fraction(end) * exact(1, -power) for end in (self.least, self.most))
            near, rest = doubles(values)
            above = scaled(near, power) - float(least)
            if rest is not None:
                above += rest
            above += float(Fraction(float(least)) - least)
            above *= BINS
            above /= float(most - least)
            places = above.astype(np.intp)
        *found, top = np.bincount(places, counts, BINS + 1).tolist()
        found[-1] += top  # the greatest value belongs to the last bin
        with self._lock:
            self.bins = [int(a + b) for a, b in zip(found, self.bins or [0] * BINS, strict=True)]

    def result(self) -> TensorStats:
        if self._described:
            return self._described
        dtype, shape = self.node.dtype.name, self.node.shape
        if 0 not in shape and (problem := self.node.problem()):
            return TensorStats(dtype=dtype, shape=shape, unreadable=problem._cause)
        if not self.finite:
            return TensorStats(dtype=dtype, shape=shape, zeros=0, nan=self.nan, inf=self.inf)
        mean = self.total / self.finite
        return TensorStats(
            dtype=dtype,
            shape=shape,
            min=self.least,
            max=self.most,
            mean=float(min(max(mean, Fraction(self.least)), Fraction(self.most))),
            std=square_root(max(self.squares / self.finite - mean**2, Fraction())),
            norm=square_root(max(self.squares, Fraction())),
            zeros=self.zeros,
            nan=self.nan,
            inf=self.inf,
            histogram=tuple(self.bins),
        )


def _real(values: Array) -> Array:
    if values.dtype.kind == "c":
        magnitudes: Array = np.abs(values.astype(np.complex128, copy=False))
        magnitudes[np.isnan(values)] = np.nan  # the magnitude of inf + NaN j is infinite
        return magnitudes
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _finite(values: Array, counts: Array | None) -> tuple[Array, Array | None]:
    keep = np.isfinite(values)
    return values[keep], None if counts is None else counts[keep]


def _count(where: Array, counts: Array | None) -> int:
    return int(np.count_nonzero(where) if counts is None else counts[where].sum())


def _moments(
    values: Array, counts: Array | None, count: int, power: int
) -> tuple[Fraction, Fraction]:
    """The sum, and the sum of squares. They are taken about the mean, where little cancels."""
    near, rest = doubles(values)
    near = scaled(near, power)
    rough = (float(near.sum()) if counts is None else dot(near, counts)) / count
    spread = near - rough
    if rest is not None:
        spread += rest
    weighted = spread if counts is None else spread * counts
    centre, residue = exact(rough, power), exact(float(weighted.sum()), power)
    total = count * centre + residue
    return total, exact(dot(weighted, spread), 2 * power) + centre * (total + residue)
