"""Arithmetic for `diff` and `stats` that loses no digit of an integer and cannot overflow.

Sums are kept as fractions. Adding those is exact, so the order of the pieces cannot show.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from fractions import Fraction

from loadstone._codecs.floats import widen
from loadstone._dtypes import DType
from loadstone._numpy import Array, np

STEP = 1 << 16  # values: as float64, the several passes over them stay in the cache
_SAFE_EXPONENT = 200  # within this, the squares of a step's values add up in a float64


def fits_float32(dtype: DType) -> bool:
    """Whether the kernels, which take values as float32, get them exactly."""
    return dtype.kind == "f" and dtype.itemsize <= 4


def native(values: Array, dtype: DType) -> Array:
    """Values of the carrier dtype, in a dtype with which NumPy can reckon."""
    return widen(values.reshape(-1), dtype).reshape(values.shape)


def steps(values: Array, dtype: DType) -> Iterator[Array]:
    """The native values in C order, a few at a time."""
    flat = values.reshape(-1)
    return (native(flat[at : at + STEP], dtype) for at in range(0, flat.size, STEP))


def doubles(values: Array) -> tuple[Array, Array | None]:
    """The nearest float64 or complex128 values, and what integers lose by that, if anything."""
    near = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)
    if values.dtype.kind not in "iu" or values.itemsize < 8 or np.abs(near).max() < 2.0**53:
        return near, None
    low = values & 2047  # the 53 bits above these fit a float64
    return near, (values - low).astype(np.float64) - near + low


def exponent(peak: float) -> int:
    """The power of two to divide by, so that values up to `peak` can be squared and summed."""
    power = math.frexp(peak)[1]
    return power if abs(power) > _SAFE_EXPONENT else 0


def scaled(values: Array, power: int) -> Array:
    return np.ldexp(values, -power) if power else values


def exact(value: float, power: int = 0) -> Fraction:
    """The value times two to that power."""
    return Fraction(value) * Fraction(2) ** power if power else Fraction(value)


def dot(first: Array, second: Array) -> float:
    """Not np.dot: BLAS starts threads of its own, and its sum depends on how many."""
    return float(np.einsum("i,i", first, second))


def square_root(value: Fraction) -> float:
    """Of a value that may itself lie outside the range of a float."""
    half = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
    if abs(half) < _SAFE_EXPONENT:
        return math.sqrt(value)
    root = exact(math.sqrt(value / Fraction(4) ** half), half)
    return float(min(root, Fraction(sys.float_info.max)))
