"""Dequantising: codes are unpacked, looked up and scaled in one pass."""

from __future__ import annotations

from functools import cache

from loadstone._codecs.bits import as_byte_rows, check_codes, unpack
from loadstone._codecs.floats import Losses, Typed, narrow, store, to_float32, writable
from loadstone._dtypes import DType
from loadstone._numpy import Array, np


@cache
def table_of(dtype: DType) -> Array:
    """The float32 value of each code of a one-byte dtype, such as int8 or float8_e4m3fn."""
    codes = np.arange(16 if dtype.name == "float4_e2m1fn" else 256, dtype=np.uint8)
    return to_float32(Typed(codes.view(dtype.carrier), dtype))


def dequantize(
    out: Typed,
    packed: Array,
    bits: int,
    scales: Array,
    groups: int | Array,
    *,
    table: Array | None = None,
    zeros: Array | None = None,
    biases: Array | None = None,
    factor: float = 1.0,
    product_dtype: DType | None = None,
    high_first: bool = False,
) -> Losses:
    """Write `(table[code] - zero) * scale * factor + bias`, in float32, rounded once.

    Args:
        out: C-contiguous, of shape (rows, columns). A flat stream is one row.
        packed: Of shape (rows, words), as `unpack` takes it. Rows may end in padding.
        bits: The width of a code, from 1 to 8.
        scales: Float32, broadcast to (rows, groups of a row). So are `zeros` and `biases`.
        groups: The columns in a group, of which the last may be short; or each column's group.
        table: The float32 values of the `2**bits` codes. Without it a code stands for itself.
        zeros: Subtracted before scaling.
        biases: Added after scaling.
        factor: Multiplies every value after its scale has.
        product_dtype: Round to this before the bias is added, as MLX does.
        high_first: As for `unpack`.
    """
    rows, columns = out.array.shape
    packed = as_byte_rows(packed)
    check_codes(packed, bits, columns, high_first)
    group_of = np.arange(columns) // groups if isinstance(groups, int) else groups
    shape = rows, int(group_of.max(initial=-1)) + 1

    def spread(field: Array) -> Array:
        field = np.asarray(field, np.float32)
        wide = field.ndim and field.shape[-1] > shape[1]
        return np.broadcast_to(field[..., : shape[1]] if wide else field, shape)[:, group_of]

    codes = unpack(packed, bits, columns, high_first=high_first)
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32) if table is None else table[codes]
        if zeros is not None:
            values -= spread(zeros)
        values *= spread(scales)
        values *= np.float32(factor)
        if product_dtype:
            product = Typed.empty(values.shape, product_dtype)
            narrow(product.flat(), values.reshape(-1))
            values = to_float32(product)
        if biases is not None:
            values += spread(biases)
        return store(writable(out), values.reshape(-1))
