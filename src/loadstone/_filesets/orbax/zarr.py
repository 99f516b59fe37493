"""Zarr arrays as tensors: a grid of chunks, each decoded when it is read."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from math import prod

from loadstone._engine.boxes import Shape, c_strides, whole
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import view
from loadstone._errors import GET_AGAIN, DamagedError, FormatError, MissingPartError
from loadstone._filesets.listing import Listing
from loadstone._filesets.orbax.stores import Store
from loadstone._filesets.orbax.zarr_metadata import Parser, ZarrArray
from loadstone._formats.reading import Input
from loadstone._storage.base import Extent, Source, Window
from loadstone._storage.checksums import CRC32C
from loadstone._storage.memory import Memory
from loadstone._storage.zstd import Zstandard
from loadstone._tensors.tensor import Tensor
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted

_INDEX_ENTRY = struct.Struct("<QQ")  # an inner chunk's offset and length
_ABSENT = ((1 << 64) - 1,) * 2
_ZEROS = (None, 0, [0, 0])  # False and 0.0 equal 0
_ABSENT_CHUNK_COST = 64  # opcodes: such a chunk takes time here, and no bytes in the file


class Arrays:
    def __init__(
        self, listing: Listing, store: Store, *, version: int, stores_every_chunk: bool
    ) -> None:
        """Unless `stores_every_chunk`, a chunk that is absent stands for the fill value."""
        self._listing, self._store, self._label = listing, store, listing.label
        self._version, self._stores_every_chunk = version, stores_every_chunk

    def read_all(self, names: list[str]) -> dict[str, Tensor]:
        file_name = "zarr.json" if self._version == 3 else ".zarray"
        sources = self._store.get_all(f"{name}/{file_name}" for name in names)
        arrays = []
        for name in names:
            if f"{name}/{file_name}" not in sources:
                raise self._missing(f"{name}/{file_name}")
            arrays.append(self._parse(name, sources[f"{name}/{file_name}"]))
        keys = (array.key(cell) for array in arrays for cell in _cells(array.shape, array.chunk))
        chunks = self._store.get_all(keys)
        return {array.name: Tensor(self._node(array, chunks)) for array in arrays}

    def _parse(self, name: str, source: Source) -> ZarrArray:
        usage, what = self._listing.usage, f"the zarr metadata of {quoted(name)}"
        file = Input(source, name, self._listing.folder, usage, [])
        usage.charge(64 + source.size // 8, self._label, "it has too many arrays")
        values = file.json(file.text(what), what)
        parser = Parser(name, self._label, usage)
        array = parser.version_3(values) if self._version == 3 else parser.version_2(values)
        # Tiling takes two to the power of the axes that are cut, for each chunk.
        counts = _counts(array.shape, array.inner_chunk or array.chunk)
        cut_axes = sum(count > 1 for count in counts)
        usage.charge(prod(counts) << max(2, cut_axes), self._label, "it has too many chunks")
        return array

    def _missing(self, key: str) -> MissingPartError:
        return MissingPartError(
            self._label,
            f"this is an Orbax checkpoint with a part missing: {quoted(key)}. Copy the whole "
            "folder, hidden files included, or open an earlier step.",
        )

    def _node(self, array: ZarrArray, chunks: dict[str, Source]) -> Node:
        usage, tiles, stored = self._listing.usage, list[Tile](), 0
        for cell in _cells(array.shape, array.chunk):
            origin, source = _scaled(cell, array.chunk), chunks.get(array.key(cell))
            if source is None:
                tiles.append((origin, self._absent(array, origin, array.key(cell))))
            else:
                stored += source.size
                tiles += self._tiles(array, origin, source)
        what = f"the array {quoted(array.name)}"
        padded = len(tiles) * prod(array.inner_chunk or array.chunk) * array.dtype.itemsize
        size = max(padded, prod(array.shape) * array.dtype.itemsize)
        if error := usage.expand(stored, size, self._label, what):
            return Unreadable(array.shape, array.dtype, error)
        if len(tiles) == 1:
            return tiles[0][1]
        return Tiled(array.shape, array.dtype, tiles, self._label, what)

    def _absent(self, array: ZarrArray, origin: Shape, key: str) -> Node:
        if self._stores_every_chunk:
            raise self._missing(key)
        self._listing.usage.charge(_ABSENT_CHUNK_COST, self._label, "it has too many chunks")
        if array.fill_value not in _ZEROS:
            raise FormatError(
                self._label,
                f"the zarr array {quoted(array.name)} is filled with a value other than zero, "
                "which loadstone does not read. Restore it with Orbax, and save it again.",
            )
        zero = Memory(bytes(array.dtype.itemsize), self._label)
        shape = _cropped(array.shape, origin, array.chunk)
        return Stored(zero, 0, array.dtype, shape, (0,) * len(shape))

    def _tiles(self, array: ZarrArray, origin: Shape, source: Source) -> Iterator[Tile]:
        inner = array.inner_chunk
        if inner is None:
            size = prod(array.chunk) * array.dtype.itemsize
            yield origin, _chunk(array, origin, array.chunk, _decoded(array, source, size))
            return
        may_be_absent = not self._stores_every_chunk and array.fill_value in _ZEROS
        shard = _Shard(array, source, may_be_absent=may_be_absent)
        strides = c_strides(_counts(array.chunk, inner), 1)
        for cell in _cells(_cropped(array.shape, origin, array.chunk), inner):
            start = tuple(a + b for a, b in zip(origin, _scaled(cell, inner), strict=True))
            yield (
                start,
                _chunk(array, start, inner, _InnerChunk(shard, sum(_scaled(cell, strides)))),
            )


def _counts(shape: Shape, chunk: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def _cells(shape: Shape, chunk: Shape) -> Iterator[Shape]:
    if 0 in shape:  # product() would first list the other axes, however long
        return iter(())
    return itertools.product(*map(range, _counts(shape, chunk)))


def _scaled(cell: Shape, steps: Shape) -> Shape:
    return tuple(index * step for index, step in zip(cell, steps, strict=True))


def _cropped(shape: Shape, origin: Shape, chunk: Shape) -> Shape:
    return tuple(min(n, size - at) for n, size, at in zip(chunk, shape, origin, strict=True))


def _chunk(array: ZarrArray, origin: Shape, shape: Shape, source: Source) -> Node:
    """The part of a chunk that lies inside the array."""
    strides = c_strides(shape[::-1], array.dtype.itemsize)[::-1] if array.is_fortran else None
    node = Stored(source, 0, array.dtype, shape, strides, byteorder=array.byteorder)
    return view(node, whole(_cropped(array.shape, origin, shape)), tuple(range(len(shape))))


def _decoded(array: ZarrArray, stored: Source, size: int) -> Source:
    if array.is_compressed:
        return Zstandard(stored, size)
    if stored.size != size:
        raise _damaged(array, stored, f"has {stored.size:,} bytes in place of {size:,}")
    return stored


def _damaged(array: ZarrArray, source: Source, what: str) -> DamagedError:
    return DamagedError(source.name, f"a chunk of {quoted(array.name)} {what}. {GET_AGAIN}")


class _Shard:
    """Inner chunks and their index, which is read when the first of them is."""

    def __init__(self, array: ZarrArray, source: Source, *, may_be_absent: bool) -> None:
        assert array.inner_chunk is not None
        self._array, self.source, self._may_be_absent = array, source, may_be_absent
        self.chunk_bytes = prod(array.inner_chunk) * array.dtype.itemsize
        size = _INDEX_ENTRY.size * prod(_counts(array.chunk, array.inner_chunk))
        size += 4 * array.index_has_checksum
        if size > source.size:
            raise _damaged(array, source, "is too short to hold its index")
        self._stored_index = Window(source, 0 if array.index_is_first else source.size - size, size)
        self._index: bytes | None = None
        self._chunks: dict[int, Source | None] = {}

    def chunk(self, number: int) -> Source | None:
        """None for one that is all zeros. Threads get the same source, and so share a decoder."""
        if number not in self._chunks:
            self._chunks.setdefault(number, self._open(number))
        return self._chunks[number]

    def _open(self, number: int) -> Source | None:
        if self._index is None:
            self._index = self._read_index()
        offset, length = place = _INDEX_ENTRY.unpack_from(self._index, number * _INDEX_ENTRY.size)
        if place != _ABSENT:
            return _decoded(self._array, Window(self.source, offset, length), self.chunk_bytes)
        if not self._may_be_absent:
            raise _damaged(self._array, self.source, "lacks one of its inner chunks")
        return None

    def _read_index(self) -> bytes:
        index = self._stored_index.read_all()
        if self._array.index_has_checksum and self.source.root.verify:
            if CRC32C.update(index[:-4], 0).to_bytes(4, "little") != index[-4:]:
                raise _damaged(self._array, self.source, "fails the checksum of its index")
        return index


class _InnerChunk(Source):
    __slots__ = ("_number", "_shard")

    def __init__(self, shard: _Shard, number: int) -> None:
        self._shard, self._number = shard, number
        self.root, self.size, self.checksum = shard.source.root, shard.chunk_bytes, None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if source := self._shard.chunk(self._number):
            source.read_into(offset, buffer)
        else:
            buffer[:] = bytes(len(buffer))

    def extent(self, start: int, end: int) -> Extent:
        return self._shard.source.extent(0, self._shard.source.size)
