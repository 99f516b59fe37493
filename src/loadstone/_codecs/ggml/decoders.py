"""Decoding the block types that need no stored table.

Every type comes down to small integers, and a scale and perhaps an offset for each run of them.
The float32 operations are ggml's own, in its order, so that the results agree to the bit.
"""

from __future__ import annotations

from collections.abc import Callable

from loadstone._codecs.bits import unpack, unpack_planes
from loadstone._codecs.floats import Typed
from loadstone._codecs.scaled import dequantize
from loadstone._dtypes import FLOAT32
from loadstone._numpy import Array, np

Decoder = Callable[[Array], Array]
"""From structured blocks to their float32 values, in any shape."""

# ggml doubles the 4-bit floats, to make integers of them, and halves their scales.
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def factors(common: Array, own: Array | None = None) -> Array:
    """A block's factor, times those of its runs if they have any: one row for each block."""
    column: Array = common.astype(np.float32)[:, None]
    return column if own is None else column * own.reshape(len(column), -1).astype(np.float32)


def scaled(codes: Array, scales: Array, zero: int = 0, table: Array | None = None) -> Array:
    """`(table[code] - zero) * scale`, with a row for each scale."""
    runs, scales = codes.reshape(scales.size, -1), scales.reshape(-1, 1)
    if not np.isfinite(scales).all():  # ggml lets a NaN keep its bits, which `dequantize` does not
        numbers = runs if table is None else table[runs]
        values: Array = (numbers.astype(np.float32) - zero) * scales
        return values
    out = Typed.empty(runs.shape, FLOAT32)
    if table is not None:
        table = np.resize(table, 256)  # each code has a byte
    zeros = np.array(zero) if zero else None
    dequantize(out, runs, 8, scales, runs.shape[1], table=table, zeros=zeros)
    return out.array


def _has(blocks: Array, field: str) -> bool:
    return field in (blocks.dtype.names or ())


def _q4_or_q5(blocks: Array) -> Array:
    codes, zero = unpack_planes(blocks["low"], 4, 16), 8
    if _has(blocks, "high"):
        codes |= unpack(blocks["high"], 1) << 4
        zero = 16
    if _has(blocks, "offset"):
        values = scaled(codes, factors(blocks["scale"]))
        # Of two NaNs, which one a sum gives depends on how NumPy was compiled.
        return np.where(np.isnan(values), values, values + factors(blocks["offset"]))
    return scaled(codes, factors(blocks["scale"]), zero)


def _q8(blocks: Array) -> Array:
    values: Array = blocks["low"] * factors(blocks["scale"])
    return values


def _q2_k(blocks: Array) -> Array:
    runs = blocks["runs"]
    values = scaled(unpack_planes(blocks["low"], 2, 32), factors(blocks["scale"], runs & 15))
    values -= factors(blocks["offset"], runs >> 4).reshape(-1, 1)
    return values


def _q3_k(blocks: Array) -> Array:
    runs = unpack_planes(blocks["runs"], 4, 8) | unpack_planes(blocks["runs_high"], 2, 4) << 4
    codes = unpack_planes(blocks["low"], 2, 32) | unpack_planes(blocks["high"], 1, 32) << 2
    return scaled(codes, factors(blocks["scale"], runs.view(np.int8) - 32), zero=4)


def _q4_k_or_q5_k(blocks: Array) -> Array:
    # Eight scales and eight offsets of 6 bits. The first four of each have a byte to themselves,
    # whose spare bits top up the nibbles that hold the last four.
    early_scales, early_offsets, nibbles = np.split(blocks["runs"], 3, axis=1)
    scales = np.hstack([early_scales & 63, nibbles & 15 | early_scales >> 6 << 4])
    offsets = np.hstack([early_offsets & 63, nibbles >> 4 | early_offsets >> 6 << 4])
    codes = unpack_planes(blocks["low"], 4, 32)
    if _has(blocks, "high"):
        codes |= unpack_planes(blocks["high"], 1, 32) << 4
    values = scaled(codes, factors(blocks["scale"], scales))
    values -= factors(blocks["offset"], offsets).reshape(-1, 1)
    return values


def _q6_k(blocks: Array) -> Array:
    codes = unpack_planes(blocks["low"], 4, 64) | unpack_planes(blocks["high"], 2, 32) << 4
    return scaled(codes, factors(blocks["scale"], blocks["runs"]), zero=32)


def _tq1_0(blocks: Array) -> Array:
    # A byte is a fraction in base 3. Each product with 3 pushes its next digit out of the top.
    planes = [
        (blocks[field] * np.uint8(3**place)).astype(np.uint16) * 3 >> 8
        for field, digits in (("first", 5), ("second", 5), ("last", 4))
        for place in range(digits)
    ]
    return scaled(np.hstack(planes).astype(np.uint8), factors(blocks["scale"]), zero=1)


def _tq2_0(blocks: Array) -> Array:
    return scaled(unpack_planes(blocks["low"], 2, 32), factors(blocks["scale"]), zero=1)


def _mxfp4(blocks: Array) -> Array:
    halves = np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - 128)
    return scaled(unpack_planes(blocks["low"], 4, 16), halves, table=np.array(_DOUBLED_E2M1))


def _nvfp4(blocks: Array) -> Array:
    # The scales are float8_e4m3fn without the sign, and 0 in place of NaN.
    runs = blocks["runs"].astype(np.int32)
    exponents, mantissas = runs >> 3 & 15, runs & 7
    significands = np.where(exponents, mantissas + 8, mantissas * 2).astype(np.float32)
    halves = np.where(runs == 0x7F, 0, np.ldexp(significands, exponents - 11))
    return scaled(unpack_planes(blocks["low"], 4, 8), halves, table=np.array(_DOUBLED_E2M1))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1"), _q4_or_q5),
    **dict.fromkeys(("Q8_0", "Q8_K"), _q8),
    **dict.fromkeys(("Q4_K", "Q5_K"), _q4_k_or_q5_k),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q6_K": _q6_k,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
