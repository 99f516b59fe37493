"""How far the values of two tensors lie apart, added up piece by piece."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from loadstone._codecs.sums import Comparison
from loadstone._inspecting.numbers import dot, doubles, exact, exponent, scaled, square_root
from loadstone._numpy import Array, np

_HUGE = 2.0**1020  # below this, neither a difference nor a complex magnitude overflows


class Figures(NamedTuple):
    """As `TensorDiff` has them."""

    mismatched: int
    max_abs: float
    max_rel: float
    cosine: float | None
    norm_a: float
    norm_b: float
    l2: float


def figures_of(found: Comparison) -> Figures:
    """For a tensor that was compared in one piece."""
    norm_a = math.sqrt(found.aa)
    if not found.changed and not found.unlike:
        return Figures(0, 0.0, 0.0, 1.0, norm_a, norm_a, 0.0)
    norm_b = math.sqrt(found.bb)
    cosine = min(max(found.ab / (norm_a * norm_b), -1.0), 1.0) if norm_a and norm_b else None
    if found.unlike:
        count = found.mismatched + found.unlike
        return Figures(count, math.inf, math.inf, cosine, norm_a, norm_b, math.inf)
    l2 = math.sqrt(found.squared_error)
    return Figures(found.mismatched, found.max_abs, found.max_rel, cosine, norm_a, norm_b, l2)


@dataclass
class Distance:
    """Adding gives the same result in any order."""

    changed: int = 0
    mismatched: int = 0
    """The changed values that lie outside the tolerance."""
    max_abs: float = 0.0
    max_rel: float = 0.0
    ab: Fraction = Fraction()
    aa: Fraction = Fraction()
    bb: Fraction = Fraction()
    squared_error: Fraction = Fraction()

    @classmethod
    def of(cls, found: Comparison) -> Distance:
        peaks = (math.inf, math.inf) if found.unlike else (found.max_abs, found.max_rel)
        sums = map(Fraction, (found.ab, found.aa, found.bb, found.squared_error))
        return cls(found.changed + found.unlike, found.mismatched + found.unlike, *peaks, *sums)

    def figures(self) -> Figures:
        norms = square_root(self.aa), square_root(self.bb)
        l2 = math.inf if self.max_abs == math.inf else square_root(self.squared_error)
        return Figures(self.mismatched, self.max_abs, self.max_rel, self.cosine(), *norms, l2)

    def add(self, other: Distance) -> None:
        self.changed += other.changed
        self.mismatched += other.mismatched
        self.max_abs = max(self.max_abs, other.max_abs)
        self.max_rel = max(self.max_rel, other.max_rel)
        self.ab, self.aa, self.bb = self.ab + other.ab, self.aa + other.aa, self.bb + other.bb
        self.squared_error += other.squared_error

    def cosine(self) -> float | None:
        if not self.changed:
            return 1.0
        if not self.aa or not self.bb:
            return None
        size = min(1.0, square_root(self.ab**2 / (self.aa * self.bb)))
        return -size if self.ab < 0 else size


def measure(first: Array, second: Array, rtol: float, atol: float) -> Distance:
    """Between two flat, non-empty arrays of any dtypes that NumPy has."""
    (a, a_rest), (b, b_rest) = doubles(first), doubles(second)
    a, b = (x.astype(np.result_type(a, b), copy=False) for x in (a, b))
    # What the integers lost on the way to float64, which their difference must get back.
    rest = a_rest if b_rest is None else -b_rest if a_rest is None else a_rest - b_rest
    found = Distance()
    peaks = _peak(a), _peak(b)
    if not all(map(math.isfinite, peaks)):
        finite = np.isfinite(a) & np.isfinite(b)
        if odd := _count_unlike(a[~finite], b[~finite]):
            found = Distance(odd, odd, math.inf, math.inf)
        if not finite.any():
            return found
        a, b, rest = a[finite], b[finite], None if rest is None else rest[finite]
        peaks = _peak(a), _peak(b)
    found.add(_errors(a, b, rest, rtol, atol, huge=max(peaks) > _HUGE))
    p, q = map(exponent, peaks)
    x, y = scaled(_parts(a), p), scaled(_parts(b), q)
    found.ab = exact(dot(x, y), p + q)
    found.aa, found.bb = exact(dot(x, x), 2 * p), exact(dot(y, y), 2 * q)
    if found.changed:
        shift = 2 if max(peaks) > _HUGE else 0
        gap = scaled(_parts(a), shift) - scaled(_parts(b), shift)
        if rest is not None:
            gap[:: len(gap) // len(rest)] += scaled(rest, shift)
        power = exponent(_peak(gap))
        gap = scaled(gap, power)
        found.squared_error = exact(dot(gap, gap), 2 * (power + shift))
    return found


def _parts(values: Array) -> Array:
    """Complex values as their real and imaginary parts in turn."""
    return np.ascontiguousarray(values).view(np.float64)


def _peak(values: Array) -> float:
    """The largest magnitude of a part, or NaN if there is one."""
    parts = _parts(values)
    return max(float(parts.max()), -float(parts.min()))


def _count_unlike(a: Array, b: Array) -> int:
    """An infinity matches only itself, and a NaN any NaN."""
    x, y = _parts(a), _parts(b)
    alike = (x == y) | (np.isnan(x) & np.isnan(y))
    return len(a) - int(np.count_nonzero(alike.reshape(len(a), -1).all(axis=1)))


def _errors(
    a: Array, b: Array, rest: Array | None, rtol: float, atol: float, *, huge: bool
) -> Distance:
    gap = a - b
    if rest is not None:
        gap += rest
    mismatched = changed = int(np.count_nonzero(gap != 0))
    if not changed:
        return Distance()
    error, size = np.abs(gap), np.abs(b)
    max_abs, allowed = float(error.max()), np.full(1, atol)
    if huge:  # an error and a tolerance that both overflowed would compare as equal
        overflowed = np.isinf(error) | np.isinf(size)
        error = np.where(overflowed, np.abs(a / 4 - b / 4), error)
        size = np.where(overflowed, np.abs(b / 4), size)
        allowed = np.where(overflowed, atol / 4, atol)
    if rtol or atol:
        mismatched = int(np.count_nonzero(error > size * rtol + allowed))
    error /= size
    return Distance(changed, mismatched, max_abs, float(np.fmax.reduce(error, initial=0.0)))
