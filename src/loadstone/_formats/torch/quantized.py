"""Quantized tensors, which read as the float32 values that torch's `dequantize` gives."""

from __future__ import annotations

from math import prod
from typing import Any

from loadstone._codecs.bits import unpack
from loadstone._dtypes import DTYPES, FLOAT32, UINT8
from loadstone._engine.boxes import Shape, c_strides
from loadstone._engine.computed import Blockwise, Elementwise
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader
from loadstone._engine.views import reshape, transpose, view
from loadstone._errors import FormatError
from loadstone._formats.torch.tensors import dtype_name, listed, malformed, operand, strided
from loadstone._numpy import Array, np
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._tensors.casts import cast
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._text import quoted

_PER_BYTE = {"qint8": 1, "quint8": 1, "qint32": 1, "quint4x2": 2, "quint2x4": 4}
_CHANNEL_SCHEMES = ("per_channel_affine", "per_channel_affine_float_qparams")


class _Unpacked(Blockwise):
    """The fields of each byte, lowest first, along a last axis that grows from 1."""

    __slots__ = ()

    def decode(self, *rows: Array) -> Array:
        return unpack(rows[0].reshape(-1), 8 // self.shape[-1]).reshape(len(rows[0]), -1)


class PerTensor(Elementwise):
    __slots__ = ("_scale", "_zero")

    def __init__(self, codes: Node, scale: float, zero: int) -> None:
        super().__init__(codes.shape, FLOAT32, codes)
        self._scale, self._zero = scale, zero

    def parameters(self) -> tuple[str, int]:
        return self._scale.hex(), self._zero

    def weight(self) -> int:
        return super().weight() + 4

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        with np.errstate(all="ignore"):  # torch subtracts in int32, and lets it wrap
            out[...] = np.subtract(values[0], self._zero, dtype=np.int32)
            out *= np.float32(self._scale)


class _PerChannel(Elementwise):
    """Torch subtracts in float32, then multiplies in the precision of the scales."""

    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        codes, scales, zeros = values
        with np.errstate(all="ignore"):
            np.subtract(codes, zeros, out=out, dtype=np.float32, casting="unsafe")
            np.multiply(out, scales, out=out, casting="unsafe")


def _packed(builder: Builder, args: tuple[Any, ...], per_byte: int) -> Node:
    """Sizes and strides count the narrow values, but the offset counts bytes."""
    storage, offset, sizes, steps = args[:4]
    shape = builder.usage.shape(sizes, builder.file)
    if type(steps) not in (tuple, list) or [type(step) for step in steps] != [int] * len(shape):
        raise malformed(builder)
    order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
    laid_out, count = tuple(shape[axis] for axis in order), prod(shape)
    dense = zip(order, c_strides(laid_out, 1), strict=True)
    if count and any(steps[axis] != step and shape[axis] > 1 for axis, step in dense):
        cause = "it is a strided view of packed values, which torch cannot read either."
        return Unreadable(shape, UINT8, FormatError(builder.file, f"{cause} Leave it out."))
    size = -(-count // per_byte)
    data = strided(builder, (storage, offset, (size, 1), (1, 1)))
    flat = reshape(_Unpacked((size, per_byte), UINT8, data), (size * per_byte,))
    values = reshape(view(flat, (range(count),), (0,)), laid_out)
    return transpose(values, [order.index(axis) for axis in range(len(shape))])


def _channels(builder: Builder, values: Any, name: str, shape: Shape) -> Node:
    """Scales or zero points, which torch 1.3 and 1.4 wrote as lists, ready to broadcast."""
    if type(values) is list:
        values = Tensor(listed(builder, values, name))
    node = operand(builder, values)
    if node.shape != (prod(shape),) or not node.dtype.builtin or node.dtype.kind not in "iuf":
        raise malformed(builder)
    return reshape(cast(node, DTYPES[name]), shape)


def _quantized(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    if len(args) < 5 or type(args[0]) is not Tensor:
        raise malformed(builder)
    builder.charge(32 + (len(args[4]) if type(args[4]) is tuple else 0))
    encoding = args[0].encoding
    per_byte = _PER_BYTE.get(encoding or "", 1)
    codes = strided(builder, args) if per_byte == 1 else _packed(builder, args, per_byte)
    if problem := codes.problem():
        return Tensor(Unreadable(codes.shape, FLOAT32, problem), encoding)
    # Torch 1.2 had one scheme, and gave its scale and zero point directly.
    scheme, *params = args[4] if type(args[4]) is tuple and args[4] else (None, *args[4:6])
    name = "per_tensor_affine" if scheme is None else dtype_name(scheme)
    if encoding not in _PER_BYTE:
        raise malformed(builder)
    match name, params:
        case "per_tensor_affine", [float(scale), int(zero)] if -(1 << 31) <= zero < 1 << 31:
            return Tensor(PerTensor(codes, scale, zero), encoding)
        case _, [scales, zeros, int(axis)] if name in _CHANNEL_SCHEMES:
            if not 0 <= axis < len(codes.shape):
                raise malformed(builder)
            shape = tuple(size if at == axis else 1 for at, size in enumerate(codes.shape))
            # The type of the zero points picks the arithmetic, whatever the scheme is called.
            floating = name != "per_channel_affine"
            if type(zeros) is Tensor:
                floating = dtype_of(zeros).kind == "f"
            scales = _channels(builder, scales, "float32" if floating else "float64", shape)
            zeros = _channels(builder, zeros, "float32" if floating else "int64", shape)
            return Tensor(_PerChannel(codes.shape, FLOAT32, codes, scales, zeros), encoding)
        case _ if name in ("?", "per_tensor_affine", *_CHANNEL_SCHEMES):
            raise malformed(builder)
    cause = f"loadstone does not know the quantization scheme {quoted(name)}. Upgrade loadstone."
    return Tensor(Unreadable(codes.shape, FLOAT32, FormatError(builder.file, cause)), encoding)


QUANTIZED = Vocabulary({"torch._utils._rebuild_qtensor": _quantized})
