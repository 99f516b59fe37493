"""What both formats say of a variable: its dtype, its shape and its slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loadstone._dtypes import DTYPES as _BY_NAME
from loadstone._dtypes import UINT8
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node, Unreadable
from loadstone._errors import FormatError
from loadstone._formats.protobuf import Budget, Message, as_strings
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor
from loadstone._tensors.tiled import Tiled
from loadstone._text import quoted

STRING, RESOURCE, VARIANT = 7, 20, 21
# The quantized types are plain integers: their scales are kept in other variables.
_NAMES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64"},
    **{9: "int64", 10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16"},
    **{16: "uint16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"},
    **{24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz"},
    **{28: "float8_e5m2fnuz", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2"},
    **{33: "float4_e2m1fn"},
}
DTYPES = {code: _BY_NAME[name] for code, name in _NAMES.items()}

Extents = list[tuple[int, int]]
"""The start and length of a slice on each axis. A length of -1 is the whole axis."""
Part = tuple[Shape, Shape, Any]
"""The origin and shape of a slice, and its node or its strings."""


def about(name: str) -> str:
    return f"tensor {quoted(name)}"


def shape_of(message: Message, name: str) -> Shape:
    sizes = [dim.integer(1) for dim in message.children(2)]
    return message.wire.budget.usage.shape(sizes, message.wire.source.name, about(name))


def extents_of(message: Message) -> Extents:
    return [(e.integer(1), e.integer(2) if 2 in e else -1) for e in message.children(1)]


def place(extents: Extents, shape: Shape) -> tuple[Shape, Shape] | None:
    """The origin and shape of a slice, or None if it does not lie inside."""
    if len(extents) != len(shape):
        return None
    origin, sizes = [], []
    for (start, length), size in zip(extents, shape, strict=True):
        length = size if length == -1 else length
        if not 0 <= start <= start + length <= size:
            return None
        origin.append(start)
        sizes.append(length)
    return tuple(origin), tuple(sizes)


def slice_key(name: bytes, extents: Extents) -> bytes:
    """The key under which a slice is kept, in an encoding that sorts as its parts do."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + rank + numbers


def _ordered(number: int) -> bytes:
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def unknown(code: int, shape: Shape, file: str) -> Node:
    cause = f"loadstone cannot decode TensorFlow's dtype {code}. Leave the tensor out, or upgrade."
    return Unreadable(shape, UINT8, FormatError(file, cause))


def join(name: str, code: int, shape: Shape, parts: Sequence[Part], budget: Budget) -> Any:
    """The Tensor, or the strings, that the slices make. They must cover the shape exactly once."""
    if len(parts) == 1 and parts[0][1] == shape:
        value = parts[0][2]
    else:
        cuts = sum(any(part[1][axis] != n for part in parts) for axis, n in enumerate(shape))
        budget.spend(len(parts) * ((2 << min(cuts, 8)) + len(shape)))
        tiles = [
            (origin, unknown(code, sizes, budget.file) if code == STRING else value)
            for origin, sizes, value in parts
        ]
        value = Tiled(shape, DTYPES.get(code, UINT8), tiles, budget.file, about(name))
        if code == STRING:
            value = _join_strings(shape, parts)
    return as_strings(value, shape, budget) if code == STRING else Tensor(value)


def _join_strings(shape: Shape, parts: Sequence[Part]) -> list[bytes]:
    if 0 in shape:
        return []
    whole = np.empty(shape, object)
    for origin, sizes, strings in parts:
        box = tuple(slice(at, at + size) for at, size in zip(origin, sizes, strict=True))
        whole[box] = np.array(strings, object).reshape(sizes)
    return list(whole.flat)
