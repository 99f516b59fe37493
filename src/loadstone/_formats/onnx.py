"""The initializers of an ONNX model, in the file or beside it."""

from __future__ import annotations

import posixpath
import re
from collections import deque
from collections.abc import Hashable, Iterator
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape, transpose
from loadstone._errors import DamagedError, FormatError, warn
from loadstone._formats.impostors import refuse_pointer
from loadstone._formats.protobuf import BYTES, VARINT, Budget, Message, Wire, as_strings
from loadstone._formats.reading import Input
from loadstone._formats.varints import Varints
from loadstone._numpy import Array, np
from loadstone._storage.base import Source, Window
from loadstone._tensors.sparse import Listed
from loadstone._tensors.tensor import Tensor
from loadstone._text import human_bytes, quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique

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

_GRAPH, _PROPERTIES, _TRAINING = 7, 14, 20  # fields of a model
_NODE, _DENSE, _SPARSE = 1, 5, 15  # of a graph
_ATTRIBUTE = 5  # of a node
_CONSTANT, _SUBGRAPH, _SUBGRAPHS = 5, 6, 11  # of an attribute
_DIMS, _CODE, _SEGMENT, _STRINGS, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 6, 8, 9, 13, 14
_BEFORE_GRAPH = {1: VARINT, 5: VARINT, **dict.fromkeys((2, 3, 4, 6, 8, _PROPERTIES), BYTES)}
_LARGE_CONSTANT = 1024  # smaller ones are shapes, axes and the like
_TENSOR_COST = 20  # in fields


def read(file: Input) -> Contents | None:
    if not file.head.startswith(b"\x08") and not file.name.lower().endswith(".onnx"):
        return None
    model = _Model(file)
    if not model.has_graph():
        return None
    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for number, message in model.initializers():
        name, value = model.dense(message) if number == _DENSE else model.sparse(message)
        tree[unique(name, repeats, tree)] = value
    stored = sum(source.size for source in (file.source, *model.files.values()))
    if error := file.usage.expand(stored, model.external_bytes, file.label, "its external data"):
        raise error
    if model.constant_bytes:
        warn(
            f"{file.label}: {human_bytes(model.constant_bytes)} of its values are in Constant "
            "nodes, and only initializers are listed. onnxoptimizer's pass "
            "extract_constant_to_initializer turns the first into the second."
        )
    return Contents("onnx", tree, model.properties)


def data_files(file: Input) -> set[str]:
    """The names of the files that hold a model's external data."""
    tensors = (m if n == _DENSE else m.child(1) for n, m in _Model(file).initializers())
    return {posixpath.normpath(_external(tensor).get("location", "")) for tensor in tensors}


def _external(tensor: Message) -> dict[str, str]:
    return {entry.text(1): entry.text(2) for entry in tensor.children(_EXTERNAL)}


class _Model:
    def __init__(self, file: Input) -> None:
        self.file = file
        self.wire = Wire(file.source, Budget(file.usage, file.label), "the ONNX model", file.head)
        self.properties: dict[str, Any] = {}
        self.files: dict[str, Source] = {}
        self.external_bytes = self.constant_bytes = 0

    def has_graph(self) -> bool:
        """Protobuf has no signature, so the fields before the graph must all be a model's."""
        wire, at, end = self.wire, 0, self.file.source.size
        for _ in range(1000):
            try:
                tag, at = wire.varint(at, end)
                value, at = wire.varint(at, end)
            except DamagedError:
                return False
            number, kind = tag >> 3, tag & 7
            if (number, kind) == (_GRAPH, BYTES):
                return True
            if _BEFORE_GRAPH.get(number) != kind or (number <= 4 and value > 4096):
                return False
            at += value if kind == BYTES else 0
        return False

    def initializers(self) -> Iterator[tuple[int, Message]]:
        """Those of the main graph come first, so that they keep their names."""
        wire = self.wire
        graphs = deque[tuple[range, int]]()
        for number, span in wire.spans(range(wire.source.size), _GRAPH, _PROPERTIES, _TRAINING):
            if number == _GRAPH:
                yield from self._graph(span, 1, graphs)
            elif number == _TRAINING:
                graphs += [(graph, 1) for _, graph in wire.spans(span, 1, 2)]
            else:
                entry = Message(wire, span)
                self.properties[entry.text(1)] = entry.text(2)
        while graphs:
            yield from self._graph(*graphs.popleft(), graphs)

    def _graph(
        self, graph: range, depth: int, graphs: deque[tuple[range, int]]
    ) -> Iterator[tuple[int, Message]]:
        wire = self.wire
        self.file.limits._check("depth", depth, self.file.label, "the nesting of its graphs")
        for number, span in wire.spans(graph, _NODE, _DENSE, _SPARSE):
            if number != _NODE:
                wire.budget.spend(_TENSOR_COST)
                yield number, Message(wire, span)
                continue
            for _, attribute in wire.spans(span, _ATTRIBUTE):
                for kind, value in wire.spans(attribute, _CONSTANT, _SUBGRAPH, _SUBGRAPHS):
                    if kind != _CONSTANT:
                        wire.budget.spend(2)
                        graphs.append((value, depth + 1))
                    elif len(value) >= _LARGE_CONSTANT:
                        self.constant_bytes += len(value)

    def dense(self, tensor: Message) -> tuple[str, Any]:
        name = tensor.text(_NAME)
        what = f"tensor {quoted(name)}"
        if tensor.integer(_CODE) != _STRING:
            return name, Tensor(self._node(tensor, what))
        shape = self.file.usage.shape(tensor.integers(_DIMS), self.file.label, what)
        strings = [self.wire.keep(span) for span in tensor.spans(_STRINGS)]
        if len(strings) != prod(shape):
            raise self._misfit(what)
        return name, as_strings(strings, shape, self.wire.budget)

    def sparse(self, message: Message) -> tuple[str, Tensor]:
        file, first = self.file, message.child(1)
        name = first.text(_NAME)
        what = f"tensor {quoted(name)}"
        shape = file.usage.shape(message.integers(3), file.label, what)
        self.wire.budget.spend(4 * _TENSOR_COST)
        values, indices = self._node(first, what), self._node(message.child(2), what)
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
            node = _Placed(file.label, shape, values, transpose(indices, (1, 0)))
        else:
            flat = _Placed(file.label, (prod(shape),), values, reshape(indices, (1, *values.shape)))
            node = reshape(flat, shape)
        return name, Tensor(node, "sparse-coo")

    def _misfit(self, what: str) -> DamagedError:
        return self.file.damaged(f"the size of {what} does not fit its shape")

    def _node(self, tensor: Message, what: str) -> Node:
        file, code = self.file, tensor.integer(_CODE)
        shape = file.usage.shape(tensor.integers(_DIMS), file.label, what)
        dtype = DTYPES[_NAMES.get(code, "uint8")]
        if code not in _NAMES or _SEGMENT in tensor:
            self.wire.budget.spend(2 * _TENSOR_COST)
            part = "a segment of a tensor" if code in _NAMES else f"ONNX's dtype {code}"
            cause = f"loadstone cannot decode {part}. Leave the tensor out, or upgrade."
            return Unreadable(shape, dtype, FormatError(file.label, cause))
        bits = _PACKED_BITS.get(code, 8 * dtype.itemsize)
        size = (prod(shape) * bits + 7) // 8
        if tensor.integer(_LOCATION) == 1:
            source, span = self._outside(_external(tensor), size, what)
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
        if code not in _PACKED_BITS:
            return Stored(source, span.start, dtype, shape, what=what)
        packed = Stored(source, span.start, UINT8, (size,), what=what)
        return reshape(_Unpacked((prod(shape),), dtype, packed, bits), shape)

    def _typed(self, tensor: Message, code: int, count: int, dtype: DType, what: str) -> Source:
        number, width = _TYPED.get(code, _INT32_DATA)
        source = tensor.packed(number, width)
        if isinstance(source, range):
            source = Window(self.file.source, source.start, len(source))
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
            self.wire.budget.spend(10 * _TENSOR_COST)
            self.files[key] = refuse_pointer(self.file.companion(location)).source
        self.external_bytes += size
        return self.files[key], range(offset, offset + (length or size))


class _Placed(Listed):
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
        step = max(1, (1 << 20) // span.step)  # a strided box may reach far
        for at in range(0, len(span), step):
            part = span[at : at + step]
            first, last = part[0] // count, part[-1] // count + 1
            groups = np.zeros((last - first, size), np.uint8)
            data = packed.take((range(packed.shape[0])[first * size : last * size],), reader)
            groups.reshape(-1)[: len(data)] = data
            values = np.empty((last - first, count), np.uint8)
            for place in range(count):
                byte, shift = divmod(place * bits, 8)
                column = groups[:, byte] >> shift
                if shift + bits > 8:
                    column |= groups[:, byte + 1] << 8 - shift
                values[:, place] = column & (1 << bits) - 1
            out[at : at + step] = values.reshape(-1)[part[0] % count :: span.step][: len(part)]
