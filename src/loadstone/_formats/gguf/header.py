"""The metadata and the tensor records at the front of a GGUF file."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._errors import FormatError
from loadstone._formats.gguf.metadata import (
    ARRAY,
    NUMBER_CODES,
    STRING,
    ArrayType,
    Metadata,
    Value,
    encode_pairs,
)
from loadstone._formats.reading import Input, decode_name
from loadstone._text import quoted

MAGIC = b"GGUF"
_LEAST_PAIR, _LEAST_RECORD, _LEAST_ARRAY = 13, 24, 12  # bytes
_FIRST_BLOCK = 8192
# In opcodes, by the time that a pair or an array takes, and a tensor.
_VALUE_COST, _RECORD_COST = 24, 72


class Record(NamedTuple):
    name: str
    shape: Shape
    type_id: int
    offset: int
    """From the start of the data."""


class Header:
    """Its length is not stored, so each read at least doubles what has been read of the file."""

    def __init__(self, file: Input) -> None:
        self.file = file
        self._data, self._base, self._at = file.head, 0, len(MAGIC)
        self._values = 0
        self.byteorder = "big" if file.head[4:6] == b"\0\0" else "little"
        self._mark = ">" if self.byteorder == "big" else "<"
        self._check_version(*self._numbers("I"))
        tensors, pairs = self._numbers("QQ")
        self._expect(pairs, _LEAST_PAIR, "its metadata", _VALUE_COST)
        self.metadata = Metadata()
        for _ in range(pairs):
            self._pair()
        self._expect(tensors, _LEAST_RECORD, "its list of tensors", _RECORD_COST)
        self.records = [self._record() for _ in range(tensors)]
        self.end = self._base + self._at
        self._check_size(self.end)
        self._data = b""

    def _check_version(self, version: int) -> None:
        if version not in (2, 3):
            remedy = "Convert the model again with a current llama.cpp."
            raise FormatError(
                self.file.label,
                f"it has version {version} of GGUF, and loadstone reads 2 and 3. "
                + (remedy if version < 2 else "Upgrade loadstone, or download the file again."),
            )

    def _check_size(self, size: int) -> None:
        self.file.limits._check("header_bytes", size, self.file.label, "the size of its header")

    def _fill(self, size: int, what: str = "its header") -> None:
        """Have `size` bytes ahead."""
        if self._at + size <= len(self._data):
            return
        source, limits = self.file.source, self.file.limits
        start, have = self._base + self._at, self._base + len(self._data)
        source.require(start, size, what)
        self._check_size(start + size)
        wanted = max(start + size, have) * 2 + max(_FIRST_BLOCK, source.root.run)
        more = source.read(have, min(wanted, source.size, limits.header_bytes) - have)
        self._data, self._base, self._at = self._data[self._at :] + more, start, 0

    def _expect(self, count: int, least: int, what: str, cost: int) -> None:
        """Hold a count to the file's size and to the limits before anything is built from it."""
        self.file.source.require(self._base + self._at, count * least, what)
        self._values += count
        self.file.limits._check("names", self._values, self.file.label, "the number of its values")
        self.file.usage.charge(count * cost, self.file.label, f"{what} is too long")
        self._fill(count * least, what)

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        layout = self._mark + codes
        size = struct.calcsize(layout)
        self._fill(size)
        self._at += size
        return struct.unpack_from(layout, self._data, self._at - size)

    def _bytes(self, what: str) -> bytes:
        (size,) = self._numbers("Q")
        self._fill(size, what)
        self._at += size
        return self._data[self._at - size : self._at]

    def _name(self, what: str) -> str:
        data = self._bytes(what)
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise self.file.damaged(f"{what} is not UTF-8") from error

    def _pair(self) -> None:
        file, key = self.file, self._name("a metadata key")
        (kind,) = self._numbers("I")
        if kind == STRING:
            data = self._bytes("a string in its metadata")
            plain = decode_name(data, file.usage, file.label)
            value = Value(kind, data.decode("utf-8", "surrogateescape"))
        else:
            try:
                value = self._array(1) if kind == ARRAY else Value(kind, self._items(kind, 1)[0])
            except RecursionError as error:
                raise file.damaged(f"the metadata {quoted(key)} nests without end") from error
            plain = value.data
        # Some writers repeat a key. Comparing encodings takes a NaN to be equal to itself.
        earlier = self.metadata.stored.setdefault(key, value)
        if earlier is not value and encode_pairs({key: earlier}) != encode_pairs({key: value}):
            raise FormatError(
                file.label,
                f"it has the metadata key {quoted(key)} twice, with different values, so its "
                "meaning is unclear. Write the file again with one of them.",
            )
        self.metadata[key] = plain

    def _array(self, depth: int) -> Value:
        self.file.limits._check("depth", depth, self.file.label, "the nesting of its arrays")
        kind, count = self._numbers("IQ")
        least = {STRING: 8, ARRAY: _LEAST_ARRAY}.get(kind, 1)
        self._expect(count, least, "an array in its metadata", _VALUE_COST * (kind == ARRAY))
        if kind != ARRAY:
            return Value(ArrayType(kind), self._items(kind, count))
        arrays = [self._array(depth + 1) for _ in range(count)]
        nested: Any = tuple(array.type for array in arrays)
        return Value(ArrayType(kind, nested), [array.data for array in arrays])

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind not in NUMBER_CODES:
            raise self.file.damaged(f"its metadata has a value of the unknown type {kind}")
        return list(self._numbers(f"{count}{NUMBER_CODES[kind]}"))

    def _strings(self, count: int) -> list[str]:
        """A tokenizer has hundreds of thousands, so this loop calls none of our own code."""
        length_at = struct.Struct(f"{self._mark}Q").unpack_from
        strings: list[str] = []
        while True:
            data, at, size = self._data, self._at, len(self._data)
            end = at
            for _ in range(count - len(strings)):
                start = at + 8
                end = start + length_at(data, at)[0] if start <= size else start
                if end > size:
                    break
                # A token may be part of a character, and keeps its bytes.
                strings.append(data[start:end].decode("utf-8", "surrogateescape"))
                at = end
            self._at = at
            if len(strings) == count:
                return strings
            self._fill(end - at, "a string in its metadata")

    def _record(self) -> Record:
        file, name = self.file, self._name("a tensor's name")
        (rank,) = self._numbers("I")
        what = f"tensor {quoted(name)}"
        file.source.require(self._base + self._at, 8 * rank, f"the shape of {what}")
        file.limits._check("rank", rank, file.label, f"the rank of {what}")
        *sizes, type_id, offset = self._numbers(f"{rank}QIQ")
        return Record(name, file.usage.shape(sizes[::-1], file.label, what), type_id, offset)
