"""Zip archives, read from the central directory alone.

The standard zipfile rejects the zero CRCs that torch writes, reads under one lock, and does not
tell where a member's data starts.
"""

from __future__ import annotations

import bisect
import struct

from loadstone._errors import CUT_SHORT, GET_AGAIN, DamagedError, FormatError, warn
from loadstone._limits import LimitUsage
from loadstone._storage.base import Extent, Source, Window
from loadstone._storage.checksums import CRC32, Checksum
from loadstone._storage.decoded import Inflated, stored_size
from loadstone._text import quoted

LOCAL, CENTRAL, END = b"PK\3\4", b"PK\1\2", b"PK\5\6"
END64, LOCATOR = b"PK\6\6", b"PK\6\7"
OVERFLOW = 0xFFFFFFFF
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_STORED, _DEFLATED = 0, 8
_ENCRYPTED = 1  # among the flags
_END_SIZE, _END64_SIZE, _LOCATOR_SIZE = 22, 56, 20
_BEST_DEFLATE_RATIO = 1032

# The name as stored, flags, method, CRC, stored size, size, and the offset of the local header.
_Entry = tuple[bytes, int, int, int, int, int, int]


class _Member(Window):
    """A member's stored bytes. Its local header is read when they first are."""

    __slots__ = ("_archive", "_data", "_stored_name")

    def __init__(
        self, archive: _Bounds, name: bytes, header: int, size: int, checksum: Checksum | None
    ) -> None:
        self.parent, self.root, self.start = archive.source, archive.root, header
        self.size, self.checksum = size, checksum
        self._archive, self._stored_name, self._data = archive, name, 0

    def origin(self) -> int:
        if not self._data:
            # The padding that aligns a member shows only in its local header.
            header = self.parent.read(self.start, _LOCAL.size + len(self._stored_name))
            magic, name_size, extra_size = _LOCAL.unpack_from(header)
            data = self.start + len(header) + extra_size
            if (
                magic != LOCAL
                or (name_size, header[_LOCAL.size :]) != (len(self._stored_name), self._stored_name)
                or data + self.size > self._archive.after(self.start)
            ):
                raise DamagedError(
                    self.name, f"{self.describe()} is not where the zip says it is. {GET_AGAIN}"
                )
            self._data = data
        return self._data

    def extent(self, start: int, end: int) -> Extent:
        following = self._archive.after(self.start)
        first = self.start + start  # headers lie somewhere in the slack
        return self.parent.extent(first, max(first, following - (self.size - end)))

    def describe(self) -> str:
        return f"the record {quoted(self._stored_name.decode(errors='replace'))}"


class _Bounds:
    """Where members start, so that none can run into the next."""

    def __init__(self, source: Source, starts: list[int]) -> None:
        self.source, self.root, self._starts = source, source.root, starts

    def after(self, header: int) -> int:
        return self._starts[bisect.bisect_right(self._starts, header)]


class Archive:
    """The members of a zip, by name, in the order of its directory."""

    def __init__(self, source: Source, usage: LimitUsage) -> None:
        self.source, self._usage = source, usage
        self.entries: dict[str, _Entry] = {}
        self._hidden: list[_Entry] = []
        self._members: dict[str, Source] = {}
        self.end = source.size
        """Where the zip stops. Another save may follow it."""
        count, size, offset, shift = self._find_directory()
        source.require(offset, size, "the zip's directory")
        usage.limits._check("header_bytes", size, source.name, "the size of the zip's directory")
        starts = self._parse(source.read(offset, size), offset, shift)
        if len(starts) != count and len(starts) & 0xFFFF != count:
            raise self._damaged(f"lists {len(starts):,} members but counts {count:,}")
        if len(set(starts)) != len(starts):
            raise self._damaged("has members that overlap")
        self._bounds = _Bounds(source, [*sorted(starts), offset])
        self.start = min(starts, default=offset)
        """Where its first member is. Another save may come before it."""
        self.repeats = len(self._hidden)
        """How many members are hidden by a later one of the same name."""
        for name, *_, stored, _, header in self._hidden:  # one flipped bit can make a name repeat
            _Member(self._bounds, name, header, stored, None).origin()
            _Member(self._bounds, name, self.entries[_decode(name)][-1], 0, None).origin()
        if self._hidden:
            warn(f"{source.name}: the zip holds a name twice. The later one is read.")

    def _damaged(self, what: str) -> DamagedError:
        return DamagedError(self.source.name, f"the zip's directory {what}. {GET_AGAIN}")

    def _find_directory(self) -> tuple[int, int, int, int]:
        """Its count, size and offset, and what to add to the offsets that it gives."""
        source = self.source
        for reach in (128, 1 << 17):  # a comment of up to 64 KiB, or padding, may follow
            start = max(0, source.size - reach)
            tail = source.read(start, source.size - start)
            at = tail.rfind(END, 0, len(tail) - _END_SIZE + len(END))
            if at >= 0 and (at >= _LOCATOR_SIZE + _END64_SIZE or not start):
                break
        else:
            raise DamagedError(
                source.name,
                f"the zip archive stops after {source.size:,} bytes, before its directory. "
                + CUT_SHORT,
            )
        count, size, offset, comment = struct.unpack_from("<HIIH", tail, at + 10)
        self.end = min(source.size, start + at + _END_SIZE + comment)
        if tail[max(0, at - _LOCATOR_SIZE) : at].startswith(LOCATOR):
            (where,) = struct.unpack_from("<Q", tail, at - 12)
            at = max(0, at - _LOCATOR_SIZE - _END64_SIZE)
            record = tail[at : at + _END64_SIZE]
            if not record.startswith(END64) or len(record) != _END64_SIZE:  # it has extensions
                record, at = source.read(where, _END64_SIZE, "the zip64 end record"), where - start
            if not record.startswith(END64):
                raise self._damaged("has no zip64 end record")
            count, size, offset = struct.unpack_from("<QQQ", record, 32)
        # The offsets of a zip that was appended to a file may count from its own start.
        found = start + at - size
        if offset != found >= 0 and source.read(found, len(CENTRAL)) == CENTRAL:
            return count, size, found, found - offset
        return count, size, offset, 0

    def _parse(self, data: bytes, limit: int, shift: int) -> list[int]:
        """Fill in the entries, and give the offsets of their local headers."""
        entries, unpack, starts, at = self.entries, _ENTRY.unpack_from, [], 0
        fixed, last, end = _ENTRY.size, limit - _LOCAL.size, len(data)
        try:
            while at < end:
                magic, flags, method, crc, stored, size, length, extra, note, header = unpack(
                    data, at
                )
                at += fixed + length
                name = data[at - length : at]
                if extra or note:
                    if OVERFLOW in (size, stored, header):
                        size, stored, header = _widen(data[at : at + extra], [size, stored, header])
                    at += extra + note
                if shift:
                    header += shift
                if magic != CENTRAL or header < 0 or header + length + stored > last or at > end:
                    raise self._damaged("has an entry that makes no sense")
                text = name.decode() if name.isascii() else _decode(name)
                if text in entries:
                    self._hidden.append(entries[text])
                if size == stored:
                    size = stored  # one object and not two, for each of very many
                entries[text] = (name, flags, method, crc, stored, size, header)
                starts.append(header)
        except struct.error as error:
            raise self._damaged("stops in the middle of an entry") from error
        return starts

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def member(self, name: str, *, zero_is_none: bool = False) -> Source:
        """A member's content, with its checksum. `zero_is_none` takes a CRC of 0 as absent."""
        member = self._members.get(name)
        if member is not None:
            return member
        entry = self.entries.get(name)
        if entry is None:
            raise DamagedError(
                self.source.name, f"the zip has no record {quoted(name)}. {GET_AGAIN}"
            )
        raw_name, flags, method, crc, stored, size, header = entry
        checksum = Checksum(CRC32, crc) if crc or not zero_is_none else None
        if flags & _ENCRYPTED or method not in (_STORED, _DEFLATED):
            how = "encrypted" if flags & _ENCRYPTED else f"compressed with zip method {method}"
            raise FormatError(
                self.source.name,
                f"the record {quoted(name)} is {how}. Unzip the file and zip it again plainly.",
            )
        if method == _DEFLATED and size <= _BEST_DEFLATE_RATIO * stored:
            on_disk = stored_size(self.source, stored)
            if error := self._usage.expand(on_disk, size, self.source.name, quoted(name)):
                raise error
            member = Inflated(_Member(self._bounds, raw_name, header, stored, None), size, checksum)
        elif method == _STORED and size == stored:
            member = _Member(self._bounds, raw_name, header, size, checksum)
        else:
            raise self._damaged(f"gives {quoted(name)} an impossible size")
        self._members[name] = member
        return member

    def several(self, names: list[str]) -> list[Source]:
        """What `member` gives for each with `zero_is_none`, but quicker for stored ones."""
        entries, members, bounds = self.entries, self._members, self._bounds
        found: list[Source] = []
        for name in names:
            if name in entries and name not in members:
                raw_name, flags, method, crc, stored, size, header = entries[name]
                if crc and method == _STORED and size == stored and not flags & _ENCRYPTED:
                    checksum = tuple.__new__(Checksum, (CRC32, crc, 0))
                    member = members[name] = _Member(bounds, raw_name, header, size, checksum)
                    found.append(member)
                    continue
            found.append(self.member(name, zero_is_none=True))
        return found

    def members(self, *, zero_is_none: bool = False) -> list[Source]:
        """Every member. Those with no checksum to read them for get their header checked here."""
        found = [self.member(name, zero_is_none=zero_is_none) for name in self.entries]
        for member in found:
            if not member.checksum or not member.size:
                (member.stored if isinstance(member, Inflated) else member).position(0)
        return found


def _decode(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp437")


def _widen(extra: bytes, values: list[int]) -> list[int]:
    """Replace the fields that overflowed with those of the zip64 extra field."""
    at = 0
    while True:
        kind, size = struct.unpack_from("<HH", extra, at)
        at += 4
        if kind == 1:
            break
        at += size
    for index, value in enumerate(values):
        if value == OVERFLOW:
            (values[index],) = struct.unpack_from("<Q", extra, at)
            at += 8
    return values
