"""GGUF's metadata, with the type of each value, and its encoding."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ALIGNMENT, USUAL_ALIGNMENT = "general.alignment", 32
ARCHITECTURE, FILE_TYPE = "general.architecture", "general.file_type"
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"

UINT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = 2, 4, 5, 6, 7, 8, 9
NUMBER_CODES = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
"""From each type of number to its letter in `struct`."""


class ArrayType(NamedTuple):
    item: int
    nested: tuple[ArrayType, ...] = ()
    """Where the items are arrays, the type of each."""


class Value(NamedTuple):
    type: int | ArrayType
    data: Any
    """Text keeps bytes that are not UTF-8 as `surrogateescape` does."""


class Metadata(dict[str, Any]):
    """Plain values by key, which remembers how a file held them."""

    def __init__(self, stored: Mapping[str, Value] | None = None) -> None:
        self.stored = dict(stored or {})
        super().__init__({key: value.data for key, value in self.stored.items()})


def encode_pairs(values: Mapping[str, Value]) -> bytes:
    """Little-endian, in the order given."""
    parts = []
    for key, (kind, data) in values.items():
        parts.append(encode_strings([key]))
        if isinstance(kind, ArrayType):
            parts += [struct.pack("<I", ARRAY), _encode_array(kind, data)]
        else:
            parts += [struct.pack("<I", kind), _encode_items(kind, [data])]
    return b"".join(parts)


def encode_strings(strings: Sequence[str]) -> bytes:
    """Each after its length. A tokenizer has hundreds of thousands."""
    length = struct.Struct("<Q").pack
    encoded = bytearray()
    for string in strings:
        data = string.encode("utf-8", "surrogateescape")
        encoded += length(len(data))
        encoded += data
    return bytes(encoded)


def _encode_array(kind: ArrayType, items: Sequence[Any]) -> bytes:
    start = struct.pack("<IQ", kind.item, len(items))
    if kind.item == ARRAY:
        return start + b"".join(map(_encode_array, kind.nested, items))
    return start + _encode_items(kind.item, items)


def _encode_items(kind: int, items: Sequence[Any]) -> bytes:
    if kind == STRING:
        return encode_strings(items)
    return struct.pack(f"<{len(items)}{NUMBER_CODES[kind]}", *items)
