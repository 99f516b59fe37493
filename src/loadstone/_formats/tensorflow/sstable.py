"""Sorted tables of keys and values, in the layout that TensorFlow took from LevelDB."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, missing_extra
from loadstone._formats.impostors import refuse_pointer
from loadstone._formats.protobuf import Budget, Wire
from loadstone._formats.reading import Input
from loadstone._formats.tensorflow import files
from loadstone._storage.base import Extent, Source, Window
from loadstone._storage.checksums import CRC32C, Checksum

WHAT = "its table of tensors"
_TRAILER = struct.Struct("<BI")
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_RATIO = 22  # at best, three bytes stand for 64
_BLOCK_COST = 40  # in fields


def unmask(masked: int) -> int:
    """TensorFlow rotates and offsets the CRCs that it stores."""
    rotated = (masked - 0xA282EAD8) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


class Block(Window):
    """A block as stored, with the byte after it that says whether it is compressed."""

    __slots__ = ("compressed", "recent", "sound")

    def __init__(self, table: Source, start: int, size: int, recent: _BlockCache) -> None:
        kind, masked = _TRAILER.unpack(table.read(start + size, _TRAILER.size, WHAT))
        super().__init__(table, start, size + 1, WHAT, Checksum(CRC32C, unmask(masked)))
        if kind not in (_PLAIN, _SNAPPY):
            raise DamagedError(table.name, f"{self.describe()} is of no known kind. {GET_AGAIN}")
        self.compressed, self.recent = kind == _SNAPPY, recent
        self.sound = False
        """Its checksum is known to hold."""

    def describe(self) -> str:
        return f"the block at byte {self.start:,}"

    def wire(self, budget: Budget, *, whole: bool) -> Wire:
        """Its content: `whole` and checked, or else read as it is parsed."""
        limits = budget.usage.limits
        if whole or self.compressed:
            limits._check("header_bytes", self.size, self.name, f"the size of {self.describe()}")
        if self.compressed:
            size, _ = Wire(self, budget, WHAT).varint(0, self.size)
            if size > _SNAPPY_RATIO * self.size:
                raise DamagedError(self.name, f"{self.describe()} is garbled. {GET_AGAIN}")
            limits._check("header_bytes", size, self.name, f"the size of {self.describe()}")
            content = _Decompressed(self, size)
            return Wire(content, budget, WHAT, content.data())
        data = self.read_all()[:-1] if whole else b""
        self.sound |= whole and self.root.verify
        return Wire(Window(self, 0, self.size - 1), budget, WHAT, data)


class _BlockCache:
    """The last blocks of a table to be decompressed. Snappy cannot start in the middle of one."""

    def __init__(self) -> None:
        self.blocks: tuple[tuple[int, bytes], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockCache, ()


class _Decompressed(Source):
    __slots__ = ("_block",)

    def __init__(self, block: Block, size: int) -> None:
        self._block, self.root, self.size, self.checksum = block, block.root, size, None

    def data(self) -> bytes:
        block, recent = self._block, self._block.recent
        self.root.require_open()
        for start, data in recent.blocks:
            if start == block.start:
                return data
        try:
            import cramjam
        except ImportError as error:
            raise missing_extra(self.name, "a Snappy-compressed table", "cramjam") from error
        stored = block.read_all()[:-1]
        try:
            data = bytes(cramjam.snappy.decompress_raw(stored))
        except cramjam.DecompressionError as error:
            raise DamagedError(
                self.name, f"{block.describe()} cannot be decompressed. {GET_AGAIN}"
            ) from error
        recent.blocks = (*recent.blocks[-1:], (block.start, data))
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data())[offset : offset + len(buffer)]

    def extent(self, start: int, end: int) -> Extent:
        return self._block.extent(0, self._block.size)

    def guard(self) -> Source:
        return self._block


def blocks(file: Input, budget: Budget) -> list[Block]:
    """The blocks that hold the entries, in order. There is at least one."""
    if not files.is_table(file):
        raise files.unfinished(refuse_pointer(file))
    source, recent = file.source, _BlockCache()
    wire, end = Wire(source, budget, WHAT), source.size - files.FOOTER
    spare_start, spare_size, at = _handle(wire, end, source.size)
    index_start, index_size, _ = _handle(wire, at, source.size)
    Block(source, spare_start, spare_size, recent).wire(budget, whole=True)  # only to check it
    index = Block(source, index_start, index_size, recent).wire(budget, whole=True)
    budget.hold(index.source.size)
    found, reached = [], 0
    for _, value in entries(index):
        start, size, _ = _handle(index, value.start, value.stop)
        if start < reached:
            raise index.damaged("has blocks that overlap")
        budget.spend(_BLOCK_COST)
        found.append(Block(source, start, size, recent))
        reached = start + size + _TRAILER.size
    if not found:
        raise index.damaged("is empty")
    return found


def _handle(wire: Wire, at: int, end: int) -> tuple[int, int, int]:
    start, at = wire.varint(at, end)
    size, at = wire.varint(at, end)
    return start, size, at


def entries(wire: Wire) -> Iterator[tuple[bytes, range]]:
    """The keys of one block, and the places of their values."""
    size = wire.source.size
    restarts = int.from_bytes(wire.peek(range(max(0, size - 4), size)), "little")
    at, end, key = 0, size - 4 - 4 * restarts, b""
    if end < 0:
        raise wire.damaged()
    while at < end:
        wire.budget.spend(3)
        shared, at = wire.varint(at, end)
        own, at = wire.varint(at, end)
        length, at = wire.varint(at, end)
        if shared > len(key) or own + length > end - at:
            raise wire.damaged()
        wire.budget.hold(shared + own)
        key = key[:shared] + wire.peek(range(at, at + own))
        at += own + length
        yield key, range(at - length, at)
