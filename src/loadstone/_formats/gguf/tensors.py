"""ggml's types, and where the tensors of one GGUF file lie."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from loadstone._dtypes import DTYPES, FLOAT32, UINT8
from loadstone._engine.node import Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape
from loadstone._errors import FormatError
from loadstone._formats.gguf.blocks import DECODERS, Dequantized
from loadstone._formats.gguf.header import Header, Record
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted

ALIGNMENT = "general.alignment"
_USUAL_ALIGNMENT = 32


class _Type(NamedTuple):
    name: str
    values: int
    nbytes: int
    """Of one block."""


_TYPES = {
    number: _Type(*fields)
    for number, fields in {
        **{0: ("float32", 1, 4), 1: ("float16", 1, 2), 28: ("float64", 1, 8)},
        **{30: ("bfloat16", 1, 2), 24: ("int8", 1, 1), 25: ("int16", 1, 2)},
        **{26: ("int32", 1, 4), 27: ("int64", 1, 8)},
        **{2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24)},
        **{8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36)},
        **{10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144)},
        **{13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292)},
        **{16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98)},
        **{19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110)},
        **{22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56)},
        **{34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17)},
        **{40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18)},
    }.items()
}
_DISPUTED = 41  # revisions of ggml give this number to different types


def tensors_of(header: Header, first: Header) -> list[tuple[str, Tensor]]:
    """`first` is the first part of a split model, or else the same header."""
    file, alignment = header.file, _alignment(header, first)
    start = _padded(header.end, alignment)
    tensors: dict[int, Tensor] = {}
    following: Record | None = None
    for index, record in sorted(enumerate(header.records), key=lambda pair: -pair[1].offset):
        what, kind = f"tensor {quoted(record.name)}", _TYPES.get(record.type_id)
        size = _size(record)
        if record.type_id == _DISPUTED:
            room = (following.offset if following else file.source.size - start) - record.offset
            if size is None or not size <= room <= _padded(size, alignment):
                kind = size = None
        if kind and size is None:
            raise file.damaged(f"the rows of {what} are not made of whole {kind.name} blocks")
        if record.offset % alignment:
            raise file.damaged(f"{what} is not aligned to {alignment:,} bytes")
        if 0 not in record.shape:
            file.source.require(start + record.offset, size or 1, what)
            if following and record.offset + (size or 1) > following.offset:
                raise file.damaged(f"{what} overlaps tensor {quoted(following.name)}")
            following = record
        tensors[index] = _tensor(header, record, kind, start + record.offset)
    return [(record.name, tensors[index]) for index, record in enumerate(header.records)]


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _size(record: Record) -> int | None:
    kind = _TYPES.get(record.type_id)
    if kind is None or (record.shape or (1,))[-1] % kind.values:
        return None
    return prod(record.shape) // kind.values * kind.nbytes


def _alignment(header: Header, first: Header) -> int:
    if ALIGNMENT not in header.metadata and header.records:
        # In a split model only the first part declares one. The Python writer keeps to it in the
        # other parts and llama.cpp's does not, which shows in their sizes.
        last = max(header.records, key=lambda record: record.offset)
        sizes = header.end, last.offset + (_size(last) or 0)
        if sum(_padded(size, _USUAL_ALIGNMENT) for size in sizes) != header.file.source.size:
            header = first
    alignment = header.metadata.get(ALIGNMENT, _USUAL_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise header.file.damaged(f"its {ALIGNMENT} is not a power of two")
    return alignment


def _tensor(header: Header, record: Record, kind: _Type | None, offset: int) -> Tensor:
    source, shape = header.file.source, record.shape
    if kind and kind.name in DTYPES:
        return Tensor(Stored(source, offset, DTYPES[kind.name], shape, byteorder=header.byteorder))
    if kind and kind.name in DECODERS:
        blocks = Stored(source, offset, UINT8, (*shape[:-1], shape[-1] // kind.values, kind.nbytes))
        values = Dequantized(blocks, kind.name, kind.values, header.byteorder)
        return Tensor(reshape(values, shape), kind.name)
    encoding = kind.name if kind else f"ggml-type-{record.type_id}"
    error = FormatError(
        header.file.label,
        f"loadstone cannot dequantize {encoding} blocks. Leave the tensor out, or get the model "
        "in Q4_0 to Q8_0, a K-quant or F16.",
    )
    return Tensor(Unreadable(shape, FLOAT32, error), encoding)
