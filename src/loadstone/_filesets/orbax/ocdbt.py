"""TensorStore's OCDBT: a B+ tree of keys, whose values lie in its leaves or in data files.

The format is specified in tensorstore/kvstore/ocdbt/index.rst. Nodes are laid out by column.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from loadstone._errors import GET_AGAIN, DamagedError, FormatError, MissingPartError
from loadstone._filesets.orbax import MANIFEST
from loadstone._filesets.orbax.stores import Files
from loadstone._limits import LimitUsage
from loadstone._storage import zstd
from loadstone._storage.base import Source, Window
from loadstone._storage.checksums import CRC32C
from loadstone._storage.memory import Memory
from loadstone._text import some

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_ZSTD = 1
_NO_ROOT = (1 << 64) - 1  # the offset of the root of an empty database
_BYTES_PER_OPCODE = 64  # of decoded nodes and of keys, which take memory but little time


class _DataFile(NamedTuple):
    base: bytes
    """The start of the path, which the files that a node in this one names also start with."""
    path: str


class _Place(NamedTuple):
    file: _DataFile
    offset: int
    length: int


class _Child(NamedTuple):
    place: _Place
    height: int
    prefix: bytes
    """What every key under it starts with, and is stored without."""


class Ocdbt:
    def __init__(self, files: Files, values: dict[str, bytes | _Place]) -> None:
        self._files, self._values = files, values

    def get_all(self, keys: Iterable[str]) -> dict[str, Source]:
        values = {key: self._values[key] for key in keys if key in self._values}
        places = {key: value for key, value in values.items() if isinstance(value, _Place)}
        found = dict(zip(places, _windows(self._files, list(places.values())), strict=True))
        label = self._files.listing.label
        inline = {key: Memory(v, label) for key, v in values.items() if isinstance(v, bytes)}
        return {**found, **inline}


def read_ocdbt(files: Files) -> Ocdbt:
    """The latest version of the database. Its top manifest merges those of all the processes."""
    usage = files.listing.usage.for_part()
    manifest = _require(files, [MANIFEST])[MANIFEST]
    level = _roots(_Body(manifest, _MANIFEST_MAGIC, usage))
    values: dict[str, bytes | _Place] = {}
    while level:  # each level is lower than the last, so this ends
        sources = _windows(files, [child.place for child in level])
        below: list[_Child] = []
        for child, source in zip(level, sources, strict=True):
            body = _Body(source, _NODE_MAGIC, usage)
            if body.take(1)[0] != child.height:
                raise body.garbled()
            table = body.file_table(child.place.file.base)
            if child.height:
                below += _children(body, table, child)
            else:
                values |= _entries(body, table, child.prefix)
        level = below
    return Ocdbt(files, values)


def _require(files: Files, paths: list[str]) -> dict[str, Source]:
    sources = files.get_all(paths)
    if missing := [path for path in dict.fromkeys(paths) if path not in sources]:
        raise MissingPartError(
            files.listing.label,
            f"this is an Orbax checkpoint with a part missing: {some(missing, 3)}. Copy the whole "
            "folder, with every process's ocdbt.process_N, or open an earlier step.",
        )
    return sources


def _windows(files: Files, places: list[_Place]) -> list[Source]:
    sources = _require(files, [place.file.path for place in places])
    return [Window(sources[file.path], offset, length) for file, offset, length in places]


def _roots(body: _Body) -> list[_Child]:
    body.take(16)  # the database's UUID
    if body.number():
        raise body.unknown("numbered manifests")
    body.numbers(2)  # the largest inline value and the largest node
    body.take(1)  # the arity of the tree of versions
    if body.number() == _ZSTD:
        body.take(4)  # its level
    table = body.file_table(b"")
    count = body.number()
    body.numbers(count)  # the generations
    heights = body.take(count)
    files, offsets, lengths = body.numbers(count), body.numbers(count), body.numbers(count)
    if not count:
        raise body.garbled()
    if offsets[-1] == _NO_ROOT:
        return []
    return [_Child(body.place(table, files[-1], offsets[-1], lengths[-1]), heights[-1], b"")]


def _children(body: _Body, table: list[_DataFile], parent: _Child) -> list[_Child]:
    count = body.number()
    shared, lengths = body.numbers(max(0, count - 1)), body.numbers(count)
    common = body.numbers(count)
    keys = body.front_coded(shared, lengths, len(parent.prefix))
    places = zip(body.numbers(count), body.numbers(count), body.numbers(count), strict=True)
    return [
        _Child(body.place(table, *place), parent.height - 1, parent.prefix + key[:length])
        for key, length, place in zip(keys, common, places, strict=True)
    ]


def _entries(body: _Body, table: list[_DataFile], prefix: bytes) -> dict[str, bytes | _Place]:
    count = body.number()
    keys = body.front_coded(body.numbers(max(0, count - 1)), body.numbers(count), len(prefix))
    lengths, kinds = body.numbers(count), body.numbers(count)
    if not set(kinds) <= {0, 1}:
        raise body.garbled()
    indirect = zip(body.numbers(sum(kinds)), body.numbers(sum(kinds)), strict=True)
    return {
        (prefix + key).decode(errors="replace"): (
            body.place(table, *next(indirect), length) if is_indirect else body.take(length)
        )
        for key, length, is_indirect in zip(keys, lengths, kinds, strict=True)
    }


class _Body:
    """A cursor in a manifest or a node, once its checksum holds and it is decompressed."""

    def __init__(self, source: Source, magic: bytes, usage: LimitUsage) -> None:
        self._label, self._usage = source.name, usage
        limits = usage.limits
        limits._check("header_bytes", source.size, self._label, "the size of an OCDBT node")
        self._charge(64 + source.size // _BYTES_PER_OPCODE)
        data = source.read(0, source.size)
        self._data, self._at = data[:-4], 0
        if self.take(4) != magic or int.from_bytes(self.take(8), "little") != len(data):
            raise self.garbled()
        if source.root.verify and CRC32C.update(self._data, 0).to_bytes(4, "little") != data[-4:]:
            raise DamagedError(self._label, f"an OCDBT node fails its checksum. {GET_AGAIN}")
        version, compression = self.numbers(2)
        if version or compression > _ZSTD:
            raise self.unknown(f"version {version} and compression {compression}")
        if compression == _ZSTD:
            stored = Memory(self._data[self._at :], self._label)
            decoded = zstd.decompress(stored, limits.header_bytes)
            if decoded is None:
                raise limits._exceeded("header_bytes", self._label, "an OCDBT node is too large")
            self._data, self._at = decoded, 0
            self._charge(len(decoded) // _BYTES_PER_OPCODE)

    def _charge(self, opcodes: int) -> None:
        self._usage.charge(opcodes, self._label, "its OCDBT index is too large")

    def garbled(self) -> DamagedError:
        return DamagedError(self._label, f"its OCDBT index is garbled. {GET_AGAIN}")

    def unknown(self, what: str) -> FormatError:
        return FormatError(
            self._label,
            f"this is an OCDBT database with {what}, which loadstone does not read. Restore it "
            "with Orbax, and save it again with the default options.",
        )

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise self.garbled()
        self._at += size
        return self._data[self._at - size : self._at]

    def number(self) -> int:
        return self.numbers(1)[0]

    def numbers(self, count: int) -> list[int]:
        """A column of varints."""
        data, at, found = self._data, self._at, []
        if count > len(data) - at:
            raise self.garbled()
        self._charge(count)
        for _ in range(count):
            value = shift = 0
            while at < len(data) and data[at] & 0x80 and shift < 63:
                value |= (data[at] & 0x7F) << shift
                at, shift = at + 1, shift + 7
            if at == len(data) or data[at] & 0x80:
                raise self.garbled()
            found.append(value | data[at] << shift)
            at += 1
        self._at = at
        return found

    def front_coded(self, shared: list[int], lengths: list[int], inherited: int) -> list[bytes]:
        """Strings that each begin with some of the one before. `inherited` bytes will be added."""
        total = sum(shared) + sum(lengths) + inherited * len(lengths)
        self._charge(total // _BYTES_PER_OPCODE)
        strings, last = [], b""
        for common, length in zip([0, *shared], lengths, strict=False):
            if common > len(last):
                raise self.garbled()
            last = last[:common] + self.take(length)
            strings.append(last)
        return strings

    def file_table(self, inherited: bytes) -> list[_DataFile]:
        count = self.number()
        shared, lengths = self.numbers(max(0, count - 1)), self.numbers(count)
        bases = self.numbers(count)
        paths = self.front_coded(shared, lengths, len(inherited))
        return [
            _DataFile(inherited + path[:base], (inherited + path).decode(errors="replace"))
            for path, base in zip(paths, bases, strict=True)
        ]

    def place(self, table: list[_DataFile], file: int, offset: int, length: int) -> _Place:
        if file >= len(table):
            raise self.garbled()
        return _Place(table[file], offset, length)
