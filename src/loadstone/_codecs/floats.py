"""Casts between element types, with the results that torch gives."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from loadstone._dtypes import DTYPES, FLOAT32, DType
from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np

FLOAT16, BFLOAT16 = DTYPES["float16"], DTYPES["bfloat16"]
KERNEL_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 30}
"""The dtypes that the kernels read and write, with their numbers there."""
STEP = 1 << 16
"""Values at a time in the NumPy forms: few enough that their several passes stay in the cache."""

# float8_e4m3fn has no infinity, and torch saturates it. From this magnitude that is an overflow.
_E4M3_LARGEST, _E4M3_OVERFLOWS_AT = 448, 464.00002


class Typed(NamedTuple):
    """An array of a carrier dtype, and the element type that it carries."""

    array: Array
    dtype: DType

    @classmethod
    def empty(cls, shape: int | tuple[int, ...], dtype: DType) -> Typed:
        return cls(np.empty(shape, dtype.carrier), dtype)

    @classmethod
    def of_bytes(cls, data: bytearray, dtype: DType) -> Typed:
        return cls(np.frombuffer(data, dtype.carrier), dtype)

    def flat(self) -> Typed:
        """The values in C order, as one run. It is a view if they are contiguous."""
        if self.array.ndim == 1 and self.array.flags.c_contiguous:
            return self
        return Typed(np.ascontiguousarray(self.array).reshape(-1), self.dtype)

    def part(self, span: slice) -> Typed:
        return Typed(self.array[span], self.dtype)

    def for_kernel(self) -> tuple[Array, int]:
        """As a kernel takes floats. Values of a dtype that it lacks are cast to float32."""
        if self.dtype in KERNEL_TYPES:
            return self.array, KERNEL_TYPES[self.dtype]
        return to_float32(self), KERNEL_TYPES[FLOAT32]


class Losses(NamedTuple):
    """What rounding to a float type did, in counts of values."""

    overflowed: int = 0
    """They were finite, and too large for the type."""
    flushed: int = 0
    """They were not zero, and now are."""
    nonzero: int = 0
    """They were not zero before rounding."""

    def plus(self, other: Losses) -> Losses:
        return Losses(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


def kernel_writes(dtype: DType) -> bool:
    return enabled() and dtype in KERNEL_TYPES


def steps(count: int) -> Iterator[slice]:
    return (slice(start, start + STEP) for start in range(0, count, STEP))


def cast_into(out: Typed, values: Typed) -> Losses:
    """Cast between any two dtypes. `out` is C-contiguous, and has as many elements."""
    out, values = writable(out), values.flat()
    if out.dtype is values.dtype:
        out.array[...] = values.array
        return Losses()
    if kernel_writes(out.dtype) and values.dtype in KERNEL_TYPES:
        return Losses(*native.cast(out.for_kernel(), values.for_kernel()))
    table = _cast_table(values.dtype, out.dtype) if out.array.size >= STEP else None
    losses = Losses()
    with np.errstate(all="ignore"):
        for span in steps(out.array.size):
            if table and (looked_up := table.cast(out.array[span], values.array[span])):
                losses = losses.plus(looked_up)
                continue
            wide = widen(values.array[span], values.dtype)
            if values.dtype.kind == "c" and out.dtype.kind not in "cb":
                wide = wide.real
            losses = losses.plus(narrow(out.part(span), wide))
    return losses


class _CastTable(NamedTuple):
    """Every result of a cast from a narrow float. The bounds are bit patterns without a sign."""

    results: Array
    least_kept: int
    least_overflowing: int

    def cast(self, out: Array, values: Array) -> Losses | None:
        """None, and nothing done, if a value is too large or not finite."""
        patterns = values.view(f"u{values.itemsize}")
        sizes = patterns & len(self.results) // 2 - 1
        if sizes.max() >= self.least_overflowing:
            return None
        np.take(self.results, patterns, out=out, mode="wrap")
        nonzero = int(np.count_nonzero(sizes))
        return Losses(0, nonzero - int(np.count_nonzero(sizes >= self.least_kept)), nonzero)


@cache
def _cast_table(old: DType, new: DType) -> _CastTable | None:
    """Only for the casts where NumPy looks results up faster than it works them out."""
    if old.name not in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2") or new.kind != "f":
        return None
    if old is BFLOAT16 and new.itemsize > 2:  # a shift
        return None
    patterns = np.arange(256**old.itemsize, dtype=f"u{old.itemsize}")
    results = Typed.empty(patterns.size, new)
    with np.errstate(all="ignore"):
        values = widen(patterns.view(old.carrier), old)
        narrow(results, values)
        rounded = widen(*results)
        unfit = _too_large(values, rounded, new) | ~np.isfinite(values)
        return _CastTable(results.array, int((rounded[1:] != 0).argmax()) + 1, int(unfit.argmax()))


def to_float32(values: Typed) -> Array:
    """The values as float32, in the same shape. It is the same array if they already are."""
    if values.dtype is FLOAT32:
        return values.array
    out = Typed.empty(values.array.shape, FLOAT32)
    cast_into(out, values)
    return out.array


def writable(out: Typed) -> Typed:
    """A flat view of an output."""
    if not out.array.flags.c_contiguous:
        raise ValueError("an output must be C-contiguous")
    return Typed(out.array.reshape(-1), out.dtype)


def widen(values: Array, dtype: DType) -> Array:
    """The same values in a dtype that NumPy has."""
    if dtype.builtin:
        return values
    if dtype is BFLOAT16:
        wide: Array = np.left_shift(values, 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype.kind == "c":
        return np.ascontiguousarray(values).view(np.float16).astype(np.float32).view(np.complex64)
    return values.view(dtype.numpy).astype(np.float32 if dtype.kind == "f" else np.int8)


def narrow(out: Typed, values: Array) -> Losses:
    """The NumPy form of rounding: from a flat array of any dtype that NumPy has."""
    result, dtype = out
    given = values
    if dtype.kind == "f" and dtype.itemsize < 4:
        values = values.astype(np.float32, copy=False)  # torch rounds twice from wider types
    if dtype.builtin:
        np.copyto(result, values, casting="unsafe")
        if dtype is FLOAT16 or (dtype is FLOAT32 and values.dtype == np.float16):
            _quieten(result, values)
    elif dtype.name == "float8_e8m0fnu":
        _round_to_exponent(result, values)
    elif dtype is BFLOAT16:
        _round_to_bfloat16(result, values)
    elif dtype.kind == "c":
        result.view(np.float16)[...] = np.ascontiguousarray(values, np.complex64).view(np.float32)
    else:
        if dtype.name == "float8_e4m3fn":
            values = np.clip(values, -_E4M3_LARGEST, _E4M3_LARGEST)
        np.copyto(result.view(dtype.numpy), values, casting="unsafe")
    return _losses(given, out) if dtype.kind == "f" else Losses()


def store(out: Typed, values: Array) -> Losses:
    """Round the float32 result of arithmetic, which this may change.

    Which NaN an operation gives depends on the processor, so every NaN becomes the same one.
    """
    values[np.isnan(values)] = np.nan
    return narrow(out, values)


def _quieten(out: Array, values: Array) -> None:
    """Make each NaN quiet and keep its payload, as processors do and NumPy does only on some."""
    nan = np.isnan(values)
    if not nan.any():
        return
    bits: Array = values[nan].view(f"u{values.itemsize}").astype(np.uint32)
    if values.dtype == np.float16:
        bits = (bits & 0x8000) << 16 | 0x7FC00000 | (bits & 0x3FF) << 13
    if out.dtype == np.float16:
        bits = bits >> 16 & 0x8000 | 0x7E00 | bits >> 13 & 0x3FF
    out.view(f"u{out.itemsize}")[nan] = bits


def _round_to_exponent(out: Array, values: Array) -> None:
    """torch drops the sign, and gives the least power for zero, where ml_dtypes gives NaN."""
    sizes = values.view(np.uint32) & 0x7FFFFFFF
    subnormal = sizes < 1 << 23  # only among these does a tie round down
    out[...] = np.minimum((sizes + (1 << 22) - subnormal) >> 23, 0xFF)


def _round_to_bfloat16(out: Array, values: Array) -> None:
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=out, casting="unsafe")
    out[np.isnan(values)] = 0x7FC0  # rounding could carry a NaN over into infinity or zero


def _too_large(before: Array, after: Array, dtype: DType) -> Array:
    if dtype.name == "float8_e4m3fn":
        return np.abs(before.astype(np.float64)) >= _E4M3_OVERFLOWS_AT
    return ~np.isfinite(after)


def _losses(before: Array, result: Typed) -> Losses:
    if result.dtype.itemsize >= max(before.itemsize, 4):  # the range does not shrink
        return Losses(nonzero=int(np.count_nonzero(before != 0)))
    after = widen(*result)
    too_large = _too_large(before, after, result.dtype)
    nonzero = before != 0
    return Losses(
        overflowed=int(np.count_nonzero(too_large & np.isfinite(before))),
        flushed=int(np.count_nonzero(nonzero & (after == 0))),
        nonzero=int(np.count_nonzero(nonzero)),
    )
