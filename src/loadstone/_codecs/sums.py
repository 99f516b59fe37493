"""The sums behind norms, `stats` and `diff`.

Values are taken as float32, so float64 and wide integers need other code. They are summed in
float64, where their products are exact and cannot overflow. Value i goes to running sum i % 16,
whatever the processor's vector width, so that every machine gives the same bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from loadstone._codecs.floats import KERNEL_TYPES, Typed, steps, to_float32
from loadstone._dtypes import DType
from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np

_LANES = 16


class _Sum:
    """The NumPy form of a kernel's running sums."""

    def __init__(self) -> None:
        self._lanes = np.zeros(_LANES)

    def add(self, values: Array) -> None:
        rows = np.concatenate([self._lanes, values, np.zeros(-values.size % _LANES)])
        self._lanes = rows.reshape(-1, _LANES).sum(axis=0)  # NumPy adds the rows in turn

    def total(self) -> float:
        return float(self._lanes.cumsum()[-1])


class Products(NamedTuple):
    aa: float
    ab: float
    bb: float


def products(a: Typed, b: Typed | None = None, base: Typed | None = None) -> Products:
    """The dot products of `a - base` and `b - base`, subtracted in float32. `b` defaults to `a`."""
    a, b, base = a.flat(), (b or a).flat(), base and base.flat()
    if enabled():
        sides = a.for_kernel(), b.for_kernel(), base and base.for_kernel()
        return Products(*native.products(*sides))
    aa, ab, bb = _Sum(), _Sum(), _Sum()
    with np.errstate(all="ignore"):
        for span in steps(a.array.size):
            origin = np.float32(0) if base is None else to_float32(base.part(span))
            x, y = ((to_float32(side.part(span)) - origin).astype(np.float64) for side in (a, b))
            aa.add(x * x)
            ab.add(x * y)
            bb.add(y * y)
        return Products(aa.total(), ab.total(), bb.total())


class Summary(NamedTuple):
    """From `least` on, the fields are of the finite values."""

    nan: int
    inf: int
    zeros: int
    least: float
    """Infinity if no value is finite. Neither it nor `most` is ever -0.0."""
    most: float
    total: float
    """The sum of `value - centre`."""
    squares: float
    """The sum of `(value - centre) ** 2`."""


def summarize(values: Typed, centre: float = 0.0) -> Summary:
    """Count and sum values. With a `centre` near their mean, little cancels in their variance."""
    values = values.flat()
    if enabled():
        return Summary(*native.summarize(values.for_kernel(), centre))
    nan = inf = zeros = 0
    least, most, total, squares = math.inf, -math.inf, _Sum(), _Sum()
    with np.errstate(all="ignore"):
        for span in steps(values.array.size):
            x = to_float32(values.part(span)).astype(np.float64)
            finite = np.isfinite(x)
            nan += _count(np.isnan(x))
            inf += _count(np.isinf(x))
            zeros += _count(x == 0)
            least = float(x.min(initial=least, where=finite))
            most = float(x.max(initial=most, where=finite))
            spread = np.where(finite, x - centre, 0)
            total.add(spread)
            squares.add(spread * spread)
    return Summary(nan, inf, zeros, least + 0, most + 0, total.total(), squares.total())


def count_bins(counts: Array, values: Typed, least: float, most: float) -> None:
    """Add to int64 counts in bins of equal width, from `least` to a greater `most`.

    The last bin includes `most`. Values outside, and NaN, are not counted.
    """
    values, bins = values.flat(), len(counts)
    if enabled():
        native.count_bins(counts, values.for_kernel(), least, most)
        return
    with np.errstate(all="ignore"):
        for span in steps(values.array.size):
            x = to_float32(values.part(span)).astype(np.float64)
            _, places = place_in_bins(x, bins, least, most)
            counts += np.bincount(places, minlength=bins)


def place_in_bins(x: Array, bins: int, least: float, most: float) -> tuple[Array, Array]:
    """Which float64 values `count_bins` counts, and the bin of each of those."""
    inside = (x >= least) & (x <= most)
    places = (x[inside] - least) * bins / (most - least)
    return inside, np.minimum(places.astype(np.intp), bins - 1)


def zero_counts(length: int) -> memoryview:
    """int64 zeros, made without NumPy."""
    return memoryview(bytearray(8 * length)).cast("q")


class FloatBytes(NamedTuple):
    """Values of one of `KERNEL_TYPES`, which the kernels take with no need to import NumPy."""

    data: bytearray
    dtype: DType

    @property
    def size(self) -> int:
        return len(self.data) // self.dtype.itemsize

    def summarize(self, centre: float = 0.0) -> Summary:
        if enabled():
            return Summary(*native.summarize((self.data, KERNEL_TYPES[self.dtype]), centre))
        return summarize(Typed.of_bytes(*self), centre)

    def histogram(self, bins: int, least: float, most: float) -> list[int]:
        """With the bins of `count_bins`."""
        found = zero_counts(bins)
        if enabled():
            native.count_bins(found, (self.data, KERNEL_TYPES[self.dtype]), least, most)
        else:
            count_bins(np.asarray(found), Typed.of_bytes(*self), least, most)
        return list(found)


class Comparison(NamedTuple):
    """From `changed` on, the fields are of the pairs in which both values are finite."""

    unlike: int
    """The other pairs that differ. An infinity matches only itself, and a NaN any NaN."""
    changed: int
    mismatched: int
    """Those where `abs(a - b) > abs(b) * rtol + atol`."""
    max_abs: float
    max_rel: float
    """The greatest `abs(a - b) / abs(b)`."""
    aa: float
    ab: float
    bb: float
    squared_error: float


def compare(a: Typed, b: Typed, rtol: float = 0.0, atol: float = 0.0) -> Comparison:
    """How far two runs of values lie apart, worked out in float64."""
    a, b = a.flat(), b.flat()
    if enabled():
        return Comparison(*native.compare(a.for_kernel(), b.for_kernel(), rtol, atol))
    unlike = changed = mismatched = 0
    max_abs = max_rel = 0.0
    sums = [_Sum() for _ in range(4)]
    with np.errstate(all="ignore"):
        for span in steps(a.array.size):
            x, y = (to_float32(side.part(span)).astype(np.float64) for side in (a, b))
            finite = np.isfinite(x) & np.isfinite(y)
            unlike += _count(~finite & (x != y) & ~(np.isnan(x) & np.isnan(y)))
            x, y = np.where(finite, x, 0), np.where(finite, y, 0)
            error, size = np.abs(x - y), np.abs(y)
            changed += _count(error > 0)
            mismatched += _count(error > size * rtol + atol)
            max_abs = float(error.max(initial=max_abs))
            max_rel = float(np.fmax.reduce(error / size, initial=max_rel))
            for running, terms in zip(sums, (x * x, x * y, y * y, error * error), strict=True):
                running.add(terms)
    return Comparison(unlike, changed, mismatched, max_abs, max_rel, *(s.total() for s in sums))


def _count(where: Array) -> int:
    return int(np.count_nonzero(where))
