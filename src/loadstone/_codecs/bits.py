"""Codes of 1 to 8 bits, packed into bytes."""

from __future__ import annotations

from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np


def as_byte_rows(packed: Array) -> Array:
    """Words along the last axis as their bytes, lowest first."""
    words = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<"))
    return words.view(np.uint8)


def unpack(
    packed: Array, bits: int, count: int | None = None, *, high_first: bool = False
) -> Array:
    """The codes of each row, one to a uint8.

    Args:
        packed: Bytes or wider words. Each row along the last axis is one little-endian stream of
            bits, so a code may cross a byte or a word.
        bits: The width of a code, from 1 to 8.
        count: The codes in a row, if padding follows them.
        high_first: Each byte gives its highest code first. `bits` must then divide 8.
    """
    rows = as_byte_rows(packed)
    count = check_codes(rows, bits, count, high_first)
    if enabled() and rows.size:
        codes = np.empty((*rows.shape[:-1], count), np.uint8)
        native.unpack(codes, rows, rows.size // rows.shape[-1], bits, high_first)
        return codes
    if 8 % bits == 0:
        shifts = range(0, 8, bits)[:: -1 if high_first else 1]
        codes = np.stack([rows >> shift & (1 << bits) - 1 for shift in shifts], axis=-1)
        codes = codes.reshape(*rows.shape[:-1], rows.shape[-1] * len(shifts))
        return np.ascontiguousarray(codes[..., :count])
    stream = np.unpackbits(rows, axis=-1, count=count * bits, bitorder="little")
    fields = stream.reshape(*rows.shape[:-1], count, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]


def check_codes(rows: Array, bits: int, count: int | None, high_first: bool) -> int:
    """The number of codes to take from each row of bytes."""
    if not 1 <= bits <= 8 or (high_first and 8 % bits):
        raise ValueError(f"codes of {bits} bits cannot be packed in that way")
    room: int = rows.shape[-1] * 8 // bits
    if count is not None and not 0 <= count <= room:
        raise ValueError(f"a row has room for {room} codes, not {count}")
    return room if count is None else count


def pack(codes: Array, bits: int) -> Array:
    """The reverse of `unpack`, for widths that divide 8 and rows that fill their bytes."""
    per_byte = 8 // bits
    packed: Array = codes[..., ::per_byte] & (1 << bits) - 1
    for place in range(1, per_byte):
        packed |= (codes[..., place::per_byte] & (1 << bits) - 1) << place * bits
    return packed


def unpack_planes(packed: Array, bits: int, run: int) -> Array:
    """Flat codes, where each `run` bytes give their lowest `bits` bits, then the next, and so on.

    ggml packs codes in this order, which suits vector instructions. `run` is a power of two.
    """
    words = np.ascontiguousarray(packed).reshape(-1).view(f"u{min(run, 8)}")  # fewer operations
    mask = words.dtype.type(int.from_bytes(bytes([(1 << bits) - 1]) * words.itemsize))
    out = np.empty((words.nbytes // run, 8 // bits), f"V{run}")
    for place in range(8 // bits):
        out[:, place] = (words >> place * bits & mask).view(out.dtype)
    return out.reshape(-1).view(np.uint8)


def pack_planes(codes: Array, bits: int, run: int) -> Array:
    """The reverse of `unpack_planes`, along the last axis."""
    planes = codes.reshape(-1, 8 // bits, run).swapaxes(1, 2)
    return pack(planes, bits).reshape(*codes.shape[:-1], -1)
