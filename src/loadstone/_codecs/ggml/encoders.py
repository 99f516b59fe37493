"""Encoding blocks as llama-quantize does when it has no importance matrix.

The types of 32 values spread their codes evenly over a block's range. The K types try a series of
slightly stretched roundings for each group of values, fit a line to each by weighted least squares,
and keep the best. The groups' factors are then themselves quantised, and the values rounded again.

The weights, the stretches and the order of the float32 operations are facts of ggml's output:
change one, and the blocks are no longer its bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from loadstone._codecs.bits import pack, pack_planes
from loadstone._numpy import Array, np

TOO_LARGE = 2.0**30
"""No type reaches this with a float16 scale. Below it, no sum of a search overflows."""
_NEGLIGIBLE = 1e-15
_MULTIPLES = 63  # the factors of a Q4_K or Q5_K group have 6 bits


def _nearest(values: Array, low: int, high: int) -> Array:
    """The nearest integer within bounds, ties to even. NaN gives `low`."""
    nearest: Array = np.rint(np.minimum(np.fmax(values, low), high))
    return nearest


def _signed_peak(x: Array, axis: int) -> Array:
    """The first value of the greatest magnitude, or 0.0."""
    peak: Array = np.take_along_axis(x, np.abs(x).argmax(axis, keepdims=True), axis) + 0
    return peak


def _q8_0(blocks: Array, x: Array) -> None:
    scale = np.abs(x).max(axis=1, keepdims=True) / 127
    inverse = 1 / scale
    stretched = x * np.where(np.isfinite(inverse), inverse, 0)
    almost_half = np.nextafter(np.float32(0.5), np.float32(0))  # so that halves round outward
    blocks["scale"] = scale[:, 0]
    blocks["low"] = np.trunc(stretched + np.copysign(almost_half, stretched))


def _q4_or_q5(blocks: Array, x: Array, *, bits: int, offset: bool) -> None:
    top, zero = (1 << bits) - 1, 0 if offset else 1 << bits - 1
    if offset:
        origin = x.min(axis=1, keepdims=True) + 0
        scale = (x.max(axis=1, keepdims=True) + 0 - origin) / top
        blocks["offset"], x = origin[:, 0], x - origin
    else:
        scale = _signed_peak(x, axis=1) / -zero
    inverse = np.where(scale == 0, 0, 1 / scale)
    stretched = np.minimum(x * inverse + (zero + 0.5), top)
    codes = np.where(np.isfinite(inverse), stretched, 0).astype(np.uint8)
    blocks["scale"], blocks["low"] = scale[:, 0], pack_planes(codes, 4, 16)
    if bits == 5:
        blocks["high"] = pack(codes >> 4, 1).view("<u4")[:, 0]


def _columns(x: Array, size: int) -> Array:
    """A column for each group. NumPy sums down columns in order, as the kernels do."""
    return np.ascontiguousarray(x.reshape(-1, size).T)


def _fit_lines(x: Array, top: int, stretches: Array) -> tuple[Array, Array, Array]:
    """For each column the scale, the offset (0 or less) and the codes of the best line."""
    offset, high = x.min(axis=0, initial=0), x.max(axis=0)
    varied = high != offset
    weights = np.sqrt((x * x).sum(axis=0) / len(x)) + np.abs(x)
    sum_w, sum_x = weights.sum(axis=0), (weights * x).sum(axis=0)

    def error_of(codes: Array, slope: Array, intercept: Array) -> Array:
        error: Array = (weights * np.square(slope * codes + intercept - x)).sum(axis=0)
        return error

    inverse = np.where(varied, top / (high - offset), 0)
    scale = np.where(varied, 1 / inverse, 0)
    best_codes = _nearest(inverse * (x - offset), 0, top)
    best = error_of(best_codes, scale, offset)
    for stretch in stretches:
        codes = _nearest((stretch + top) / (high - offset) * (x - offset), 0, top)
        weighted = weights * codes
        sum_c, sum_cc = weighted.sum(axis=0), (weighted * codes).sum(axis=0)
        sum_cx = (weighted * x).sum(axis=0)
        determinant = sum_w * sum_cc - sum_c * sum_c
        slope = (sum_w * sum_cx - sum_x * sum_c) / determinant
        intercept = (sum_cc * sum_x - sum_c * sum_cx) / determinant
        slope = np.where(intercept > 0, sum_cx / sum_cc, slope)
        intercept = np.where(intercept > 0, 0, intercept)
        error = error_of(codes, slope, intercept)
        better = varied & (determinant > 0) & (error < best)
        for kept, found in (best, error), (best_codes, codes), (scale, slope), (offset, intercept):
            np.copyto(kept, found, where=better)
    return scale, offset, best_codes


def _share_factor(field: Array, factors: Array) -> tuple[Array, Array]:
    """Store a float16 for each block. Returns the factors as multiples of it, and the products."""
    factors = factors.reshape(len(field), -1)
    peak = np.fmax.reduce(factors, axis=1, initial=0, keepdims=True) + 0
    multiples = _nearest(np.where(peak > 0, _MULTIPLES / peak, 0) * factors, 0, _MULTIPLES)
    field[...] = peak[:, 0] / _MULTIPLES
    return multiples.astype(np.uint8), (field.astype(np.float32)[:, None] * multiples).reshape(-1)


def _q4_k_or_q5_k(blocks: Array, x: Array, *, bits: int, first: float, tries: int) -> None:
    top, x = (1 << bits) - 1, _columns(x, 32)
    stretches = first + 0.1 * np.arange(tries, dtype=np.float32)
    fitted_scales, fitted_offsets, fitted = _fit_lines(x, top, stretches)
    scales, step = _share_factor(blocks["scale"], fitted_scales)
    offsets, shift = _share_factor(blocks["offset"], -fitted_offsets)
    codes = np.where(step != 0, _nearest((x + shift) / step, 0, top), fitted)
    codes = codes.T.astype(np.uint8).reshape(len(blocks), -1)
    early = [own[:, :4] | own[:, 4:] >> 4 << 6 for own in (scales, offsets)]
    blocks["runs"] = np.hstack([*early, scales[:, 4:] & 15 | offsets[:, 4:] << 4])
    blocks["low"] = pack_planes(codes, 4, 32)
    if bits == 5:
        blocks["high"] = pack_planes(codes >> 4, 1, 32)


def _fit_slopes(x: Array) -> tuple[Array, Array]:
    """For each column the scale and the signed codes of the best line through zero."""
    peak, weights = _signed_peak(x, axis=0)[0], x * x
    matters = np.abs(peak) >= _NEGLIGIBLE
    scale, best, best_codes = np.zeros_like(peak), np.zeros_like(peak), np.zeros_like(x)
    for tenths in (0, *range(-9, 0), *range(1, 10)):
        codes = _nearest(-(32 + np.float32(0.1) * tenths) / peak * x, -32, 31)
        sum_cx, sum_cc = (weights * x * codes).sum(axis=0), (weights * codes * codes).sum(axis=0)
        better = matters & (sum_cc > 0)
        if tenths:
            better &= sum_cx * sum_cx > best * sum_cc
        slope = sum_cx / sum_cc
        for kept, found in (scale, slope), (best, slope * sum_cx), (best_codes, codes):
            np.copyto(kept, found, where=better)
    return scale, best_codes


def _q6_k(blocks: Array, x: Array) -> None:
    x = _columns(x, 16)
    scales, fitted = _fit_slopes(x)
    scales = scales.reshape(len(blocks), -1)
    peak = _signed_peak(scales, axis=1)
    inverse = -128 / peak
    multiples = _nearest(inverse * scales, -128, 127)
    blocks["scale"], blocks["runs"] = 1 / inverse[:, 0], multiples
    step = (blocks["scale"].astype(np.float32)[:, None] * multiples).reshape(-1)
    codes = np.where(step != 0, _nearest(x / step, -32, 31), fitted) + 32
    codes[:, np.abs(x).max(axis=0) < _NEGLIGIBLE] = 0
    codes = codes.T.astype(np.uint8).reshape(len(blocks), -1)
    blocks["low"], blocks["high"] = pack_planes(codes, 4, 64), pack_planes(codes >> 4, 2, 32)
    blocks[np.abs(peak[:, 0]) < _NEGLIGIBLE] = 0


ENCODERS: dict[str, Callable[[Array, Array], None]] = {
    "Q4_0": partial(_q4_or_q5, bits=4, offset=False),
    "Q4_1": partial(_q4_or_q5, bits=4, offset=True),
    "Q5_0": partial(_q4_or_q5, bits=5, offset=False),
    "Q5_1": partial(_q4_or_q5, bits=5, offset=True),
    "Q8_0": _q8_0,
    "Q4_K": partial(_q4_k_or_q5_k, bits=4, first=-1.0, tries=21),
    "Q5_K": partial(_q4_k_or_q5_k, bits=5, first=-0.5, tries=16),
    "Q6_K": _q6_k,
}
"""Each fills structured blocks from float32 values, which have a row for each block."""
