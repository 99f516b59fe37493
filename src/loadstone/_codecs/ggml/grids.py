"""Decoding the IQ types, whose codes pick rows of a fixed grid.

No formula gives the grids, so they come from the gguf package.
"""

from __future__ import annotations

from functools import cache

from loadstone._codecs.bits import unpack, unpack_planes
from loadstone._codecs.ggml.decoders import Decoder, factors, scaled
from loadstone._numpy import Array, np

_IQ1_SHIFT = 0.125


@cache
def _grid(name: str) -> Array:
    from gguf import quants

    kind = getattr(quants, name)
    if name == "IQ4_NL":
        return np.array(kind.kvalues, np.float32)
    kind.init_grid()
    grid: Array = kind.grid.reshape(kind.grid_shape)
    return grid


def _scaled_rows(rows: Array, scales: Array, signs: Array | None = None) -> Array:
    """`signs` has a bit for each value, which negates it if set."""
    if signs is not None:
        flips = unpack(signs.reshape(-1), 1).astype(np.uint32) << 31
        rows = (rows.reshape(-1).view(np.uint32) ^ flips).view(np.float32)
    values: Array = rows.reshape(scales.size, -1) * scales.reshape(-1, 1)
    return values


def _with_parity(signs: Array) -> Array:
    """Seven signs are stored. The eighth makes the count of set bits even."""
    seven = signs.astype(np.uint8)
    eight: Array = seven | np.bitwise_count(seven) << 7
    return eight


def _half_up(blocks: Array, runs: Array, unit: float) -> Array:
    scales: Array = factors(blocks["scale"], runs + np.float32(0.5)) * np.float32(unit)
    return scales


def _four_signs(words: Array) -> Array:
    """Each word has four sets of seven signs, under a 4-bit scale."""
    return _with_parity(unpack(words[..., None], 7, 4))


def _iq2_xxs(blocks: Array) -> Array:
    runs = np.ascontiguousarray(blocks["runs"]).reshape(-1, 8)
    rows, words = runs[:, :4], runs.view("<u4")[:, 1]
    scales = _half_up(blocks, words >> 28, 0.25)
    return _scaled_rows(_grid("IQ2_XXS")[rows], scales, _four_signs(words))


def _iq2_xs(blocks: Array) -> Array:
    rows, signs = blocks["rows"] & 511, _with_parity(blocks["rows"] >> 9)
    scales = _half_up(blocks, unpack(blocks["runs"], 4), 0.25)
    return _scaled_rows(_grid("IQ2_XS")[rows], scales, signs)


def _row_numbers(low: Array, high: Array) -> Array:
    numbers: Array = low | high.reshape(low.shape).astype(np.uint16) << 8
    return numbers


def _iq2_s(blocks: Array) -> Array:
    rows = _row_numbers(blocks["rows"], unpack(blocks["high"], 2))
    scales = _half_up(blocks, unpack(blocks["runs"], 4), 0.25)
    return _scaled_rows(_grid("IQ2_S")[rows], scales, blocks["signs"])


def _iq3_xxs(blocks: Array) -> Array:
    scales = _half_up(blocks, blocks["runs"] >> 28, 0.5)
    return _scaled_rows(_grid("IQ3_XXS")[blocks["rows"]], scales, _four_signs(blocks["runs"]))


def _iq3_s(blocks: Array) -> Array:
    rows = _row_numbers(blocks["rows"], unpack(blocks["high"], 1))
    scales = factors(blocks["scale"], 2 * unpack(blocks["runs"], 4) + 1)
    return _scaled_rows(_grid("IQ3_S")[rows], scales, blocks["signs"])


def _shifted_rows(rows: Array, down: Array) -> Array:
    shifts = np.where(down, np.float32(-_IQ1_SHIFT), np.float32(_IQ1_SHIFT)).reshape(-1, 1)
    shifted: Array = _grid("IQ1_S")[rows].reshape(shifts.size, -1) + shifts
    return shifted


def _iq1_s(blocks: Array) -> Array:
    runs = blocks["runs"]
    rows = _row_numbers(blocks["rows"], unpack(runs[..., None], 3, 4))
    scales = factors(blocks["scale"], 2 * (runs >> 12 & 7) + 1)
    return _scaled_rows(_shifted_rows(rows, runs >> 15), scales)


def _iq1_m(blocks: Array) -> Array:
    runs, nibbles = blocks["runs"], unpack(blocks["high"], 4)
    # The block's float16 scale is the top nibbles of the four words, lowest first.
    parts = runs >> 12 << np.array([0, 4, 8, 12], np.uint16)
    scale = np.bitwise_or.reduce(parts, axis=1).view(np.float16)
    scales = factors(scale, 2 * unpack(runs[..., None], 3, 4) + 1)
    rows = _row_numbers(blocks["rows"], nibbles & 7)
    return _scaled_rows(_shifted_rows(rows, nibbles >> 3), scales)


def _iq4_nl(blocks: Array) -> Array:
    codes = unpack_planes(blocks["low"], 4, 16)
    return scaled(codes, factors(blocks["scale"]), table=_grid("IQ4_NL"))


def _iq4_xs(blocks: Array) -> Array:
    runs = unpack(blocks["runs"], 4) | unpack(blocks["runs_high"][:, None], 2) << 4
    scales = factors(blocks["scale"], runs.view(np.int8) - 32)
    return scaled(unpack_planes(blocks["low"], 4, 16), scales, table=_grid("IQ4_NL"))


DECODERS: dict[str, Decoder] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
