"""Where the tensors of one GGUF file lie, and what they hold."""

from __future__ import annotations

from math import prod

from loadstone._codecs.ggml import BLOCK_TYPES, DECODABLE, NEED_TABLES, BlockType
from loadstone._dtypes import DTYPES, FLOAT32, UINT8
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.stored import Stored
from loadstone._errors import FormatError
from loadstone._formats.gguf.blocks import Undecodable, decode_blocks, from_big_endian
from loadstone._formats.gguf.header import Header, Record
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted

ALIGNMENT = "general.alignment"
_USUAL_ALIGNMENT = 32
ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
"""With a tensor's name. ComfyUI-GGUF notes it when it reshapes a tensor to fit blocks."""
_MOST_AXES = 64  # NumPy's limit

_TYPES = {kind.type_id: kind for kind in BLOCK_TYPES.values()}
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
        shape = _true_shape(header, first, record)
        tensors[index] = _tensor(header, record, kind, start + record.offset, shape)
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


def _true_shape(header: Header, first: Header, record: Record) -> Shape:
    key = ORIGINAL_SHAPE + record.name
    shape = header.metadata.get(key, first.metadata.get(key))
    if shape is None:
        return record.shape
    sizes = isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape)
    if not sizes or len(shape) > _MOST_AXES or prod(shape) != prod(record.shape):
        raise header.file.damaged(
            f"its {quoted(key)} is not a shape of the {prod(record.shape):,} values of that tensor"
        )
    return tuple(shape)


def _tensor(
    header: Header, record: Record, kind: BlockType | None, offset: int, shape: Shape
) -> Tensor:
    source, label = header.file.source, header.file.label
    if kind is None:
        encoding = f"ggml-type-{record.type_id}"
        return Tensor(Unreadable(shape, FLOAT32, _cannot_decode(label, encoding)), encoding)
    encoding = kind.name
    if encoding in DTYPES:
        return Tensor(Stored(source, offset, DTYPES[encoding], shape, byteorder=header.byteorder))

    *rows, length = record.shape
    blocks: Node = Stored(source, offset, UINT8, (*rows, length // kind.values, kind.nbytes))
    if header.byteorder == "big":
        if encoding not in DECODABLE or encoding in NEED_TABLES:  # no writer defines their order
            error = _cannot_decode(label, f"big-endian {encoding}")
            return Tensor(Unreadable(shape, FLOAT32, error), encoding)
        blocks = from_big_endian(blocks, encoding)
    if encoding in DECODABLE:
        return Tensor(decode_blocks(blocks, encoding, shape), encoding)
    error = _cannot_decode(label, encoding)
    return Tensor(Undecodable(shape, error, encoding, blocks), encoding)


def _cannot_decode(label: str, encoding: str) -> FormatError:
    return FormatError(
        label,
        f"loadstone cannot dequantize {encoding} blocks. Leave the tensor out, or get the model "
        "in another type, such as Q4_K_M, Q8_0 or F16.",
    )
