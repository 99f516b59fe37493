"""Dequantising: codes are unpacked, looked up and scaled in one pass."""

from __future__ import annotations

from functools import cache

from loadstone._codecs.bits import as_byte_rows, check_codes, unpack
from loadstone._codecs.floats import (
    KERNEL_TYPES,
    Losses,
    Typed,
    kernel_writes,
    narrow,
    store,
    to_float32,
    writable,
)
from loadstone._dtypes import FLOAT32, DType
from loadstone._kernels import native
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
    if not out.array.size:
        return Losses()
    count = -(-columns // groups) if isinstance(groups, int) else int(groups.max()) + 1
    scales = _per_group(scales, rows, count)
    zeros = None if zeros is None else _per_group(zeros, rows, count)
    biases = None if biases is None else _per_group(biases, rows, count)
    table = None if table is None else _c_array(table[: 1 << bits], "float32")
    out = writable(out)

    if kernel_writes(out.dtype) and product_dtype in (None, *KERNEL_TYPES):
        if isinstance(groups, int):
            group_of, size = None, groups
            if columns == count * size and columns * bits == packed.shape[-1] * 8:
                rows = 1  # with no padding the rows are one stream, and short ones cost nothing
        else:
            group_of, size = _c_array(groups, "int32"), 0
        codes = packed, rows, bits, high_first
        scaling = table, zeros, scales, biases, group_of, size, factor
        product_type = KERNEL_TYPES[product_dtype or FLOAT32]
        arguments = out.for_kernel(), *codes, *scaling, product_type
        return Losses(*native.dequantize(*arguments))

    def spread(field: Array) -> Array:
        if isinstance(groups, int):
            return np.repeat(field, min(groups, columns), axis=1)[:, :columns]
        return field[:, groups]

    unpacked = unpack(packed, bits, columns, high_first=high_first)
    with np.errstate(all="ignore"):
        values = unpacked.astype(np.float32) if table is None else table[unpacked]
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
        return store(out, values.reshape(-1))


def _per_group(field: Array, rows: int, groups: int) -> Array:
    """A float32 for each group of each row. The columns may not reach a field's last groups."""
    field = np.atleast_1d(field)[..., :groups]
    return _c_array(np.broadcast_to(field, (rows, groups)), "float32")


def _c_array(values: Array, dtype: str) -> Array:
    return np.require(values, dtype, ["C_CONTIGUOUS", "ALIGNED"])
