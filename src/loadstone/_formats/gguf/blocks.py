"""Dequantizing ggml's blocks.

Every type comes down to small integers, and a scale and perhaps an offset for each run of them.
The float32 operations are ggml's own, in its order, so that the results agree to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from loadstone._dtypes import FLOAT32
from loadstone._engine.boxes import Box, whole
from loadstone._engine.computed import Blockwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np

_STEP = 1 << 18  # values: the several passes over them stay in the cache


def _bytes(field: Array) -> Array:
    """A field of every block, end to end. NumPy is far quicker on one run than on short rows."""
    return np.ascontiguousarray(field).view(np.uint8)


def _unpack(packed: Array, bits: int, run: int, shift: int = 0) -> Array:
    """Each `run` bytes give their lowest `bits` bits, then the next lowest, and so on.

    The results are moved left by `shift`.
    """
    words = packed.view(f"u{min(run, 8)}")  # several bytes in each operation
    mask = words.dtype.type(int.from_bytes(bytes([(1 << bits) - 1 << shift]) * words.itemsize))
    out = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for place in range(8 // bits):
        right = place * bits - shift
        plane = words >> right if right >= 0 else words << -right
        plane &= mask
        out[:, place] = plane.view(out.dtype)
    return out.reshape(-1).view(np.uint8)


def _signed(quants: Array, zero: int) -> Array:
    quants -= np.uint8(zero)
    return quants.view(np.int8)


def _factors(common: Array, own: Array | None = None) -> Array:
    """A block's float16 factor, times those of its runs if they have any."""
    wide = common.astype(np.float32)
    if own is None:
        return wide
    return np.repeat(wide, own.size // wide.size) * own.reshape(-1)


def _spread(out: Array, factors: Array) -> Array:
    return np.repeat(factors, out.size // factors.size)


def _scale(out: Array, quants: Array, scales: Array) -> None:
    out[...] = quants
    np.multiply(_spread(out, scales), out, out=out)


def _small_quants(blocks: Array) -> Array:
    quants = _unpack(_bytes(blocks["low"]), 4, 16)
    if "high" in (blocks.dtype.names or ()):
        fifths = np.unpackbits(_bytes(blocks["high"].astype("<u4")), bitorder="little")
        fifths *= np.uint8(16)
        quants |= fifths
    return quants


def _q4_0(blocks: Array, out: Array) -> None:
    _scale(out, _signed(_small_quants(blocks), 8), _factors(blocks["scale"]))


def _q5_0(blocks: Array, out: Array) -> None:
    _scale(out, _signed(_small_quants(blocks), 16), _factors(blocks["scale"]))


def _q4_1_or_q5_1(blocks: Array, out: Array) -> None:
    _scale(out, _small_quants(blocks), _factors(blocks["scale"]))
    out += _spread(out, _factors(blocks["offset"]))


def _q8(blocks: Array, out: Array) -> None:
    _scale(out, _bytes(blocks["low"]).view(np.int8), _factors(blocks["scale"]))


def _q2_k(blocks: Array, out: Array) -> None:
    runs = _bytes(blocks["runs"])
    _scale(out, _unpack(_bytes(blocks["low"]), 2, 32), _factors(blocks["scale"], runs & 15))
    out -= _spread(out, _factors(blocks["offset"], runs >> 4))


def _q3_k(blocks: Array, out: Array) -> None:
    runs = _unpack(_bytes(blocks["runs"]), 4, 8) | _unpack(_bytes(blocks["runs_high"]), 2, 4, 4)
    quants = _unpack(_bytes(blocks["low"]), 2, 32)
    quants |= _unpack(_bytes(blocks["high"]), 1, 32, 2)
    _scale(out, _signed(quants, 4), _factors(blocks["scale"], _signed(runs, 32)))


def _q4_k_or_q5_k(blocks: Array, out: Array) -> None:
    # Eight scales and eight offsets of 6 bits. The first four of each have a byte to themselves,
    # whose spare bits top up the nibbles that hold the last four.
    first, second, nibbles = _bytes(blocks["runs"]).view(np.uint32).reshape(-1, 3).T
    scales, offsets = (
        np.stack([own & 0x3F3F3F3F, rest & 0x0F0F0F0F | own >> 2 & 0x30303030], 1).view(np.uint8)
        for own, rest in ((first, nibbles), (second, nibbles >> 4))
    )
    quants = _unpack(_bytes(blocks["low"]), 4, 32)
    if "high" in (blocks.dtype.names or ()):
        quants |= _unpack(_bytes(blocks["high"]), 1, 32, 4)
    _scale(out, quants, _factors(blocks["scale"], scales))
    out -= _spread(out, _factors(blocks["offset"], offsets))


def _q6_k(blocks: Array, out: Array) -> None:
    quants = _unpack(_bytes(blocks["low"]), 4, 64)
    quants |= _unpack(_bytes(blocks["high"]), 2, 32, 4)
    runs = _bytes(blocks["runs"]).view(np.int8)
    _scale(out, _signed(quants, 32), _factors(blocks["scale"], runs))


# A block's fields, in NumPy's codes, and the function that writes the values of such blocks.
DECODERS: dict[str, tuple[str, Callable[[Array, Array], None]]] = {
    "Q4_0": ("scale:f2 low:V16", _q4_0),
    "Q4_1": ("scale:f2 offset:f2 low:V16", _q4_1_or_q5_1),
    "Q5_0": ("scale:f2 high:u4 low:V16", _q5_0),
    "Q5_1": ("scale:f2 offset:f2 high:u4 low:V16", _q4_1_or_q5_1),
    "Q8_0": ("scale:f2 low:V32", _q8),
    "Q2_K": ("runs:V16 low:V64 scale:f2 offset:f2", _q2_k),
    "Q3_K": ("high:V32 low:V64 runs:V8 runs_high:V4 scale:f2", _q3_k),
    "Q4_K": ("scale:f2 offset:f2 runs:V12 low:V128", _q4_k_or_q5_k),
    "Q5_K": ("scale:f2 offset:f2 runs:V12 high:V32 low:V128", _q4_k_or_q5_k),
    "Q6_K": ("low:V128 high:V64 runs:V16 scale:f2", _q6_k),
    "Q8_K": ("scale:f4 low:V256 sums:V32", _q8),
}


@cache
def _layout(encoding: str, byteorder: str) -> np.dtype[Any]:
    fields = [field.split(":") for field in DECODERS[encoding][0].split()]
    mark = ">" if byteorder == "big" else "<"
    return np.dtype([(name, mark + code) for name, code in fields])


class Dequantized(Blockwise):
    """From the bytes of one block along the last axis to its values."""

    __slots__ = ("_byteorder", "_encoding")

    def __init__(self, blocks: Node, encoding: str, values: int, byteorder: str) -> None:
        super().__init__((*blocks.shape[:-1], values), FLOAT32, blocks)
        self._encoding, self._byteorder = encoding, byteorder

    def parameters(self) -> Hashable:
        return self._encoding, self._byteorder

    def decode(self, *rows: Array) -> Array:
        out = np.empty((len(rows[0]), self.shape[-1]), np.float32)
        self._decode_into(rows[0], out)
        return out

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        if out.shape[-1] < self.shape[-1] or not out.flags.c_contiguous:
            super().fill(box, out, reader)
            return
        (blocks,) = self.operands
        self._decode_into(blocks.take((*box[:-1], *whole(blocks.shape[-1:])), reader), out)

    def _decode_into(self, data: Array, out: Array) -> None:
        blocks = data.reshape(-1).view(_layout(self._encoding, self._byteorder))
        values, flat = self.shape[-1], out.reshape(-1)
        decode, step = DECODERS[self._encoding][1], _STEP // values
        with np.errstate(all="ignore"):  # a scale may be infinite
            for at in range(0, len(blocks), step):
                decode(blocks[at : at + step], flat[at * values : (at + step) * values])
