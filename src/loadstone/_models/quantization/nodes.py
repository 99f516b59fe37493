"""The lazy tensors that every scheme is built from."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from math import gcd, lcm, prod
from typing import Any, NamedTuple

from loadstone._codecs.floats import Typed, to_float32
from loadstone._codecs.scaled import dequantize, table_of
from loadstone._dtypes import DTYPES, FLOAT32, UINT8, DType
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed, Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._numpy import Array, np

E2M1, E8M0 = DTYPES["float4_e2m1fn"], DTYPES["float8_e8m0fnu"]

_SURPLUS = 1 << 20
"""The values that a thin or strided slice may decode at a time and then throw away."""


class Coding(NamedTuple):
    """How codes are packed, and what each stands for before it is scaled."""

    bits: int
    dtype: DType | None = None
    """A code is the bit pattern of a value of this type. Without it, a code is an integer."""
    offset: int = 0
    """Added to an integer code."""
    wraps: bool = False
    """That sum keeps only its low `bits`."""
    high_first: bool = False
    factor: float = 1.0
    """Multiplies each value after its scale has."""
    shift: float | None = None
    """Added to each value last."""


class Dequantized(Computed):
    """`(code - zero) * scale + bias`, where each row of `codes` is one stream of bits.

    Scales, zeros and biases have one value for each `block`, of which the last along an axis may
    be short. `group_index` gives each column's block instead, and `table` each code's value.
    The caller has checked the shapes.
    """

    __slots__ = ("_block", "_coding", "_roles")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        codes: Node,
        coding: Coding,
        block: Shape | None = None,
        *,
        scales: Node | None = None,
        zeros: Node | None = None,
        biases: Node | None = None,
        group_index: Node | None = None,
        table: Node | None = None,
    ) -> None:
        given = {"scales": scales, "zeros": zeros, "biases": biases}
        given |= {"group_index": group_index, "table": table}
        fields = {role: node for role, node in given.items() if node is not None}
        super().__init__(shape, dtype, codes, *fields.values())
        self._coding, self._roles = coding, tuple(fields)
        self._block = tuple(max(1, min(pair)) for pair in zip(block or shape, shape, strict=True))

    def parameters(self) -> Hashable:
        return self._coding, self._block, self._roles

    def weight(self) -> int:
        float32_fields = 2 * FLOAT32.itemsize * len(self._roles) // self._block[-1]
        return self.dtype.itemsize + 1 + float32_fields

    def order(self) -> Shape:
        return self.operands[0].order()

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        wanted = box[-1]
        columns = range(wanted.start - wanted.start % self._alignment(), wanted[-1] + 1)
        shape = (*out.shape[:-1], len(columns))
        if shape == out.shape and out.flags.c_contiguous:
            self._decode(box[:-1], columns, out, reader)
        elif prod(shape) - out.size > max(_SURPLUS, out.size) and out.size > 1:
            axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
            middle = out.shape[axis] // 2
            for half in slice(middle), slice(middle, None):
                part = (*box[:axis], box[axis][half], *box[axis + 1 :])
                self.fill(part, out[(*[slice(None)] * axis, half)], reader)
        else:
            values = np.empty(shape, out.dtype)
            self._decode(box[:-1], columns, values, reader)
            copy(out, values[..., wanted.start - columns.start :: wanted.step])

    def _alignment(self) -> int:
        """Decoding starts at a multiple of this column, where a word and a block both start."""
        word = 8 * self.operands[0].dtype.itemsize
        whole_words = word // gcd(word, self._coding.bits)
        one_block = self._block[-1] >= self.shape[-1]
        return whole_words if one_block else lcm(whole_words, self._block[-1])

    def _decode(self, rows: Box, columns: range, out: Array, reader: Reader) -> None:
        codes, coding = self.operands[0], self._coding
        fields = dict(zip(self._roles, self.operands[1:], strict=True))
        word = 8 * codes.dtype.itemsize
        words = range(columns.start * coding.bits // word, -(-columns.stop * coding.bits // word))
        groups, blocks = self._groups(fields, columns, reader)
        options: dict[str, Any] = {"scales": np.ones((1, 1), np.float32)}
        for role in fields.keys() & {"scales", "zeros", "biases"}:
            options[role] = self._by_row(fields[role], rows, blocks, reader)
        if coding.shift is not None:
            options["biases"] = np.full((1, 1), coding.shift, np.float32)
        if table := fields.get("table"):
            options["table"] = _floats(table, (range(table.shape[0]),), reader)
        else:
            options["table"] = _table(coding.bits, coding.dtype, coding.offset, coding.wraps)
        losses = dequantize(
            Typed(out.reshape(-1, len(columns)), self.dtype),
            codes.take((*rows, words), reader).reshape(-1, len(words)),
            coding.bits,
            groups=groups,
            factor=coding.factor,
            product_dtype=self.dtype if "biases" in fields else None,
            high_first=coding.high_first,
            **options,
        )
        if losses.overflowed:  # a value that rounds to zero is what the writer's library gives too
            reader.warn(f"has values that overflow {self.dtype.name} once they are dequantised.")

    def _groups(
        self, fields: dict[str, Node], columns: range, reader: Reader
    ) -> tuple[int | Array, range]:
        """The blocks that the columns lie in, after their width or the block of each column."""
        width = self._block[-1]
        blocks = range(columns.start // width, columns[-1] // width + 1)
        if "group_index" not in fields:
            return width, blocks
        index = fields["group_index"].take((columns,), reader)
        in_order = np.array_equal(index, np.arange(columns.start, columns.stop) // width)
        if in_order or (index == -1).all():  # compressed-tensors leaves an unused index at -1
            return width, blocks
        count = fields["scales"].shape[-1]
        if not 0 <= index.min() <= index.max() < count:
            raise DamagedError(f"its g_idx names a group outside the {count} it has. {GET_AGAIN}")
        return index, range(count)

    def _by_row(self, field: Node, rows: Box, blocks: range, reader: Reader) -> Array:
        """A field as float32 of shape (rows, blocks)."""
        sizes = list(zip(rows, self._block, strict=False))
        box = [
            span if size == 1 else range(span[0] // size, span[-1] // size + 1)
            for span, size in sizes
        ]
        values = _floats(field, (*box, blocks), reader)
        for axis, (span, size) in enumerate(sizes):
            if size > 1:
                places = np.arange(span.start, span.stop, span.step) // size - box[axis].start
                values = values.take(places, axis)
        return values.reshape(-1, len(blocks))


def _floats(node: Node, box: Box, reader: Reader) -> Array:
    return to_float32(Typed(node.take(box, reader), node.dtype))


@cache
def _table(bits: int, dtype: DType | None, offset: int, wraps: bool) -> Array:
    if dtype:
        return table_of(dtype)
    values = np.arange(1 << bits) + offset
    return (values % (1 << bits) if wraps else values).astype(np.float32)


def exponents(scales: Node) -> Node:
    """Scales as they are, unless they are bytes: each of those means 2 ** (byte - 127)."""
    if scales.dtype is not UINT8:
        return scales
    return Dequantized(scales.shape, FLOAT32, scales, Coding(8, E8M0))


class Rescaled(Elementwise):
    """NVFP4's scales in float32, divided or multiplied by the scale of the whole tensor."""

    __slots__ = ("_divides",)

    def __init__(self, scales: Node, overall: Node, *, divides: bool) -> None:
        super().__init__(scales.shape, FLOAT32, scales, overall)
        self._divides = divides

    def parameters(self) -> Hashable:
        return self._divides

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        scales, overall = (
            to_float32(Typed(array, node.dtype))
            for array, node in zip(values, self.operands, strict=True)
        )
        with np.errstate(all="ignore"):
            (np.divide if self._divides else np.multiply)(scales, overall, out=out)
