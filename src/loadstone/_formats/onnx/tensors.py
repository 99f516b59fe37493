"""ONNX's tensors: raw, typed, sparse, or in an external file."""

from __future__ import annotations

import posixpath
import re
import struct
from collections.abc import Hashable
from math import prod
from typing import Any

from loadstone._codecs.bits import unpack
from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape, transpose
from loadstone._errors import DamagedError, FormatError
from loadstone._formats.impostors import refuse_pointer
from loadstone._formats.onnx.graphs import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    KEY,
    SPARSE_DIMS,
    SPARSE_INDICES,
    SPARSE_VALUES,
    TENSOR_COST,
    VALUE,
)
from loadstone._formats.protobuf import Message, Wire, as_strings
from loadstone._formats.reading import Input
from loadstone._formats.varints import Varints
from loadstone._numpy import Array
from loadstone._storage.base import Source, Window
from loadstone._storage.memory import Memory
from loadstone._tensors.sparse import CooSparse
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted

_NAMES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
    **{9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64"},
    **{15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz"},
    **{19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn"},
    **{24: "float8_e8m0fnu", 25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn"},
}
_STRING = 8
_PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
# The typed field of a dtype, and the width of its numbers (0: varints).
_TYPED = {1: (4, 4), 14: (4, 4), 11: (10, 8), 15: (10, 8), 7: (7, 0), 12: (11, 0), 13: (11, 0)}
_INT32_DATA = 5, 0

_DIMS, _CODE, _SEGMENT, _STRINGS, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 6, 9, 13, 14  # of a tensor
_ELSEWHERE = 1  # a location
_UNPACKED_AT_ONCE = 1 << 20


def external_place(tensor: Message) -> dict[str, str]:
    return {entry.text(KEY): entry.text(VALUE) for entry in tensor.children(_EXTERNAL)}


class Tensors:
    """Makes the tensors of one model from their messages."""

    def __init__(self, file: Input, wire: Wire) -> None:
        self.file, self.wire = file, wire
        self.files: dict[str, Source] = {}
        self.external_bytes = 0

    def attribute(self, message: Message) -> Tensor:
        """An attribute that is a number, or a list of them."""
        field = next(field for field in (FLOATS, INTS, FLOAT, INT) if field in message)
        if field in (FLOAT, FLOATS):
            source, dtype = self._packed(message, field, 4), DTYPES["float32"]
        else:
            values, dtype = message.integers(field), DTYPES["int64"]
            source = Memory(struct.pack(f"<{len(values)}q", *values), self.file.label)
        shape = (source.size // dtype.itemsize,) if field in (FLOATS, INTS) else ()
        return Tensor(Stored(source, 0, dtype, shape))

    def _packed(self, message: Message, field: int, width: int) -> Source:
        place = message.packed(field, width)
        return (
            Window(self.file.source, place.start, len(place)) if isinstance(place, range) else place
        )

    def dense(self, tensor: Message, name: str) -> Any:
        what = f"tensor {quoted(name)}"
        if tensor.integer(_CODE) != _STRING:
            return Tensor(self._node(tensor, what))
        shape = self.file.usage.shape(tensor.integers(_DIMS), self.file.label, what)
        strings = [self.wire.keep(span) for span in tensor.spans(_STRINGS)]
        if len(strings) != prod(shape):
            raise self._misfit(what)
        return as_strings(strings, shape, self.wire.budget)

    def sparse(self, message: Message, name: str) -> Tensor:
        file = self.file
        what = f"tensor {quoted(name)}"
        shape = file.usage.shape(message.integers(SPARSE_DIMS), file.label, what)
        self.wire.budget.spend(4 * TENSOR_COST)
        values = self._node(message.child(SPARSE_VALUES), what)
        indices = self._node(message.child(SPARSE_INDICES), what)
        node: Node
        if error := values.problem() or indices.problem():
            node = Unreadable(shape, values.dtype, error)
        elif (
            len(values.shape) != 1
            or indices.dtype is not DTYPES["int64"]
            or indices.shape not in (values.shape, (*values.shape, len(shape)))
        ):
            raise file.damaged(f"the indices of the sparse {what} do not fit its values")
        elif error := file.usage.expand(
            values.nbytes + indices.nbytes, prod(shape) * values.dtype.itemsize, file.label, what
        ):
            node = Unreadable(shape, values.dtype, error)
        elif len(indices.shape) == 2:
            node = _UniqueCoo(file.label, shape, values, transpose(indices, (1, 0)))
        else:
            flat = _UniqueCoo(
                file.label, (prod(shape),), values, reshape(indices, (1, *values.shape))
            )
            node = reshape(flat, shape)
        return Tensor(node, "sparse-coo")

    def _misfit(self, what: str) -> DamagedError:
        return self.file.damaged(f"the size of {what} does not fit its shape")

    def _node(self, tensor: Message, what: str) -> Node:
        file, code = self.file, tensor.integer(_CODE)
        shape = file.usage.shape(tensor.integers(_DIMS), file.label, what)
        dtype = DTYPES[_NAMES.get(code, "uint8")]
        if code not in _NAMES or _SEGMENT in tensor:
            self.wire.budget.spend(2 * TENSOR_COST)
            part = "a segment of a tensor" if code in _NAMES else f"ONNX's dtype {code}"
            cause = f"loadstone cannot decode {part}. Leave the tensor out, or upgrade."
            return Unreadable(shape, dtype, FormatError(file.label, cause))
        bits = _PACKED_BITS.get(code, 8 * dtype.itemsize)
        size = (prod(shape) * bits + 7) // 8
        if tensor.integer(_LOCATION) == _ELSEWHERE:
            source, span = self._outside(external_place(tensor), size, what)
        elif _RAW in tensor:
            source, span = file.source, tensor.span(_RAW)
        else:
            size = prod(shape) if bits == 6 else size  # one value to a number
            source = self._typed(tensor, code, size // dtype.itemsize, dtype, what)
            span = range(source.size)
            if bits == 6 and source.size == size:
                return Stored(source, 0, dtype, shape)
        if len(span) != size:
            raise self._misfit(what)
        file.usage.earn(size)
        if code not in _PACKED_BITS:
            return Stored(source, span.start, dtype, shape, what=what)
        packed = Stored(source, span.start, UINT8, (size,), what=what)
        return reshape(_Unpacked((prod(shape),), dtype, packed, bits), shape)

    def _typed(self, tensor: Message, code: int, count: int, dtype: DType, what: str) -> Source:
        number, width = _TYPED.get(code, _INT32_DATA)
        source = self._packed(tensor, number, width)
        if not width and not Varints.could_hold(source.size, count):
            raise self._misfit(what)
        return source if width else Varints(source, count, dtype.itemsize)

    def _outside(self, place: dict[str, str], size: int, what: str) -> tuple[Source, range]:
        numbers = place.get("offset") or "0", place.get("length") or str(size)
        if not place.get("location") or not all(re.fullmatch("[0-9]{1,18}", n) for n in numbers):
            raise self.file.damaged(f"the place of {what} in its external file makes no sense")
        location, (offset, length) = place["location"], map(int, numbers)
        key = posixpath.normpath(location) if ".." not in location else location
        if key not in self.files:
            self.wire.budget.spend(10 * TENSOR_COST)
            self.files[key] = refuse_pointer(self.file.companion(location)).source
        self.external_bytes += size
        return self.files[key], range(offset, offset + (length or size))


class _UniqueCoo(CooSparse):
    """ONNX allows no index twice, so values are set and not added, which keeps -0.0."""

    __slots__ = ()

    def _add(self, rows: Array, places: Array, values: Array) -> None:
        rows[places] = values


class _Unpacked(Computed):
    """A flat run of values of a few bits each, from the low end of each byte, as one to a byte."""

    __slots__ = ("_bits",)

    def __init__(self, shape: Shape, dtype: DType, packed: Node, bits: int) -> None:
        super().__init__(shape, dtype, packed)
        self._bits = bits

    def parameters(self) -> Hashable:
        return self._bits

    def weight(self) -> int:
        return 4

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        (span,), bits, (packed,) = box, self._bits, self.operands
        size, count = (3, 4) if bits == 6 else (1, 8 // bits)  # the bytes and values in a group
        step = max(1, _UNPACKED_AT_ONCE // span.step)  # a strided box may reach far
        for at in range(0, len(span), step):
            part = span[at : at + step]
            first, last = part[0] // count, part[-1] // count + 1
            data = packed.take((range(packed.shape[0])[first * size : last * size],), reader)
            values = unpack(data, bits)
            out[at : at + step] = values[part[0] % count :: span.step][: len(part)]
