"""Changing a tensor's dtype, with the results that torch gives."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np

_STEP = 1 << 17  # elements: small enough that the several passes stay in the cache

# The magnitude from which a value no longer rounds to the largest finite one.
_OVERFLOWS_AT = {
    "float16": 65520.0,
    "bfloat16": 2.0**128 - 2.0**119,
    "float32": 2.0**128 - 2.0**103,
    "float8_e4m3fn": 464.00002,
}


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype is dtype else _Cast(node.shape, dtype, node)


def is_wide_float(dtype: DType) -> bool:
    """Whether `dtype=` applies: integers and floats that are already quantized keep theirs."""
    return dtype.kind == "f" and dtype.itemsize >= 2


class _Cast(Elementwise):
    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        old, new = self.operands[0].dtype, self.dtype
        source, target = values[0].reshape(-1), out.reshape(-1)
        table = _table(old, new) if len(source) >= _STEP else None
        overflowed = False
        with np.errstate(all="ignore"):
            for start in range(0, len(source), _STEP):
                part, result = source[start : start + _STEP], target[start:][:_STEP]
                if table and (part.view(np.uint16) & 0x7FFF).max() < table.safe:
                    np.take(table.results, part.view(np.uint16), out=result, mode="wrap")
                    continue
                wide = widen(part, old)
                if old.kind == "c" and new.kind not in "cb":
                    wide = wide.real
                _narrow(wide, result, new)
                if new.kind == "f" and new.name != "float64":
                    overflowed = overflowed or _overflowed(wide, result, new)
        if overflowed:
            reader.warn(f"has finite values that overflow {new.name}. Cast it to a wider dtype.")


class _Table(NamedTuple):
    results: Array
    safe: int
    """Values whose bits, without the sign, are less than this are finite and do not overflow."""


@cache
def _table(old: DType, new: DType) -> _Table | None:
    """Every result of a cast from a 16-bit float, where looking up is faster than working out."""
    if old.kind != "f" or old.itemsize != 2 or new.kind != "f":
        return None
    if old.name == "bfloat16" and new.itemsize > 2:  # a shift
        return None
    if new.itemsize < 2 and new.name not in _OVERFLOWS_AT:
        return None
    results = np.empty(1 << 16, new.carrier)
    with np.errstate(all="ignore"):
        values = widen(np.arange(1 << 16, dtype=np.uint16).view(old.carrier), old)
        _narrow(values, results, new)
        fits = values[: 1 << 15].astype(np.float64) < _OVERFLOWS_AT.get(new.name, np.inf)
    return _Table(results, int(fits.argmin()))


def widen(values: Array, dtype: DType) -> Array:
    """The same values in a dtype that NumPy has."""
    if dtype.builtin:
        return values
    if dtype.name == "bfloat16":
        wide: Array = np.left_shift(values, 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype.kind == "c":
        return np.ascontiguousarray(values).view(np.float16).astype(np.float32).view(np.complex64)
    return values.view(dtype.numpy).astype(np.float32 if dtype.kind == "f" else np.int8)


def _narrow(values: Array, out: Array, dtype: DType) -> None:
    if dtype.kind == "f" and dtype.itemsize < 4:
        values = values.astype(np.float32, copy=False)  # torch rounds twice from wider types
    if dtype.builtin:
        np.copyto(out, values, casting="unsafe")
    elif dtype.name == "bfloat16":
        bits = values.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        np.right_shift(rounded, 16, out=out, casting="unsafe")
        if np.isnan(values.max()):  # rounding could carry a NaN over into infinity or zero
            out[np.isnan(values)] = 0x7FC0
    elif dtype.kind == "c":
        out.view(np.float16)[...] = np.ascontiguousarray(values, np.complex64).view(np.float32)
    else:
        if dtype.name == "float8_e4m3fn":  # it has no infinity, and torch saturates
            values = np.clip(values, -448, 448)
        np.copyto(out.view(dtype.numpy), values, casting="unsafe")


def _overflowed(values: Array, result: Array, dtype: DType) -> bool:
    if values.dtype.kind == "b":
        return False
    if values.dtype == np.float16:  # NumPy compares these slowly
        if dtype.itemsize > 1:
            return False
        values = values.astype(np.float32)
    limit = _OVERFLOWS_AT.get(dtype.name)
    if limit is None:
        return bool((np.isfinite(values) & ~np.isfinite(widen(result, dtype))).any())
    if -limit < float(values.min()) and float(values.max()) < limit:
        return False
    return bool((np.isfinite(values) & (np.abs(values.astype(np.float64)) >= limit)).any())
