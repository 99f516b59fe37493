"""The metadata and the tensor records at the front of a GGUF file."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._errors import FormatError
from loadstone._formats.reading import Input, decode_name
from loadstone._text import quoted

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}  # as struct spells them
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
        self.metadata: dict[str, Any] = {}
        for _ in range(pairs):
            key = self._name("a metadata key")
            if key in self.metadata:
                raise file.damaged(f"it has the metadata key {quoted(key)} twice")
            try:
                (self.metadata[key],) = self._items(self._numbers("I")[0], 1, 0)
            except RecursionError as error:
                raise file.damaged(f"the metadata {quoted(key)} nests without end") from error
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

    def _items(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _NUMBERS:
            return list(self._numbers(f"{count}{_NUMBERS[kind]}"))
        if kind == _STRING:
            if depth:
                return self._strings(count)
            data = self._bytes("a string in its metadata")
            return [decode_name(data, self.file.usage, self.file.label)]
        if kind != _ARRAY:
            raise self.file.damaged(f"its metadata has a value of the unknown type {kind}")
        self.file.limits._check("depth", depth + 1, self.file.label, "the nesting of its arrays")
        arrays = []
        for _ in range(count):
            inner, length = self._numbers("IQ")
            least = {_STRING: 8, _ARRAY: _LEAST_ARRAY}.get(inner, 1)
            self._expect(length, least, "an array in its metadata", _VALUE_COST * (inner == _ARRAY))
            arrays.append(self._items(inner, length, depth + 1))
        return arrays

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
