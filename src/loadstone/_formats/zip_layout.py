"""Laying out a zip of stored members, each aligned so that its values can be mapped."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loadstone._engine.node import Node
from loadstone._errors import MismatchError
from loadstone._formats.writing import Layout, Placement
from loadstone._storage.checksums import CRC32
from loadstone._storage.zip import CENTRAL, END, END64, LOCAL, LOCATOR, OVERFLOW

ALIGNMENT = 64
_WIDE = OVERFLOW  # sizes and offsets from here on go into zip64 fields
_MOST_COUNT = 0xFFFF
_UTF8 = 0x800
_FIRST_DAY = 0x21  # 1 January 1980: equal input gives equal bytes
_UNIX, _MODE = 3 << 8, 0o100644 << 16
# The version needed, flags, method, time, date, CRC, two sizes, and the lengths of name and extra.
_FIELDS = struct.Struct("<5H3I2H")


class Member(NamedTuple):
    """Its content is `lead`, and then the values of the tensor called `name` if it has one."""

    path: str
    lead: bytes = b""
    name: str = ""
    node: Node | None = None


class _Entry(NamedTuple):
    path: bytes
    offset: int
    size: int

    def _common(self, crc: int, extra: bytes) -> bytes:
        version = 45 if max(self.size, self.offset) >= _WIDE else 20
        size = _narrow(self.size)
        lengths = len(self.path), len(extra)
        return _FIELDS.pack(version, _UTF8, 0, 0, _FIRST_DAY, crc, size, size, *lengths)

    def local(self, crc: int) -> bytes:
        extra = _wide(self.size, self.size)
        padding = -(self.offset + 34 + len(self.path) + len(extra)) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding  # as torch pads
        return LOCAL + self._common(crc, extra) + self.path + extra

    def central(self, crc: int) -> bytes:
        extra = _wide(self.size, self.size, self.offset)
        start = struct.pack("<4sH", CENTRAL, _UNIX | 45)
        rest = struct.pack("<6xII", _MODE, _narrow(self.offset))
        return start + self._common(crc, extra) + rest + self.path + extra


def _narrow(value: int) -> int:
    return value if value < _WIDE else OVERFLOW


def _wide(*values: int) -> bytes:
    """The zip64 extra field for those of the values that need it."""
    large = [value for value in values if value >= _WIDE]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""


def _end(count: int, size: int, offset: int) -> bytes:
    counts = [min(count, _MOST_COUNT)] * 2
    end = struct.pack("<4s4xHHII2x", END, *counts, _narrow(size), _narrow(offset))
    if count < _MOST_COUNT and offset + size < _WIDE:
        return end
    record = struct.pack("<4sQHH8x4Q", END64, 44, _UNIX | 45, 45, count, count, size, offset)
    return record + struct.pack("<4s4xQI", LOCATOR, offset + size, 1) + end


def _encoded(path: str) -> bytes:
    data = path.encode(errors="ignore")
    if "\0" in path or len(data) > 0xFFFF or data.decode() != path:
        raise MismatchError(
            f"{path[:100]!r} cannot be a name in a zip, which takes up to 65,535 bytes of valid "
            "Unicode and no NUL. Rename that tensor."
        )
    return data


def lay_out(members: Sequence[Member]) -> Layout:
    entries, placements, at = [], [], 0
    for path, lead, name, node in members:
        entry = _Entry(_encoded(path), at, len(lead) + (node.nbytes if node else 0))
        entries.append(entry)
        at += len(entry.local(0))
        if node:
            placements.append(Placement(at + len(lead), name, node))
        at += entry.size
    size = sum(len(entry.central(0)) for entry in entries)
    end = _end(len(entries), size, at)

    def frame(crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        directory, sums = bytearray(), iter(crcs)
        for (_, lead, _, node), entry in zip(members, entries, strict=True):
            crc = CRC32.update(lead, 0)
            if node:
                crc = CRC32.combine(crc, next(sums), node.nbytes)
            directory += entry.central(crc)
            yield entry.offset, entry.local(crc) + lead
        yield at, bytes(directory) + end

    return Layout(at + size + len(end), placements, frame, CRC32)
