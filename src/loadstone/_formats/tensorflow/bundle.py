"""Tensor bundles: an index, and data shards that hold the values back to back."""

from __future__ import annotations

import itertools
import posixpath
import struct
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._engine.stored import Stored
from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError, FormatError
from loadstone._formats.impostors import refuse_pointer
from loadstone._formats.protobuf import Budget, Message, Wire
from loadstone._formats.reading import Input
from loadstone._formats.tensorflow import files, sstable, variables
from loadstone._formats.tensorflow.variables import (
    DTYPES,
    RESOURCE,
    STRING,
    VARIANT,
    Extents,
    Part,
    about,
)
from loadstone._limits import Limits, LimitUsage
from loadstone._storage.base import Source, Window
from loadstone._storage.checksums import CRC32C, Checksum
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique
from loadstone._trees.opaque import Opaque

_VERSION = 1
_ODD_COST = 10  # in fields, of a variant or another entry that is no plain tensor
_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"


class _Entry(NamedTuple):
    code: int
    shape: Shape
    shard: int
    offset: int
    size: int
    crc: int
    slices: list[Extents]


def read(file: Input, blocks: list[sstable.Block], budget: Budget) -> Contents:
    header, entries = _index(file, blocks, budget)
    if header.child(3).integer(2) > _VERSION:
        raise FormatError(file.label, "it is a newer kind of tensor bundle. Upgrade loadstone.")
    shards = _open_shards(file, header.integer(1), entries)
    byteorder = "big" if header.integer(2) == 1 else "little"
    order = ">" if byteorder == "big" else "<"
    unread: list[tuple[str, int, Shape, Source]] = []

    def value(name: str, entry: _Entry) -> Any:
        what, code = about(name), entry.code
        checksum = Checksum(CRC32C, entry.crc)
        source = Window(shards[entry.shard], entry.offset, entry.size, what, checksum)
        if code in DTYPES:
            if entry.size != prod(entry.shape) * DTYPES[code].itemsize:
                raise file.damaged(f"the size of {what} does not fit its shape")
            return Stored(source, 0, DTYPES[code], entry.shape, byteorder=byteorder)
        if code != STRING or not file.source.root.verify:
            unread.append((name, code, entry.shape, source))
        if code == STRING:
            wire = Wire(source, budget, what)
            return _strings(wire, prod(entry.shape), order, verify=source.root.verify)
        budget.spend(_ODD_COST)
        return variables.unknown(code, entry.shape, file.label)

    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for key, entry in entries.items():
        if key.startswith(b"\0"):  # a slice, reached through its variable
            continue
        name = unique(budget.name(key), repeats, tree)
        parts: list[Part] = []
        taken: set[bytes] = set()
        for extents in entry.slices:
            budget.hold(len(key))
            place = variables.place(extents, entry.shape)
            part = entries.get(part_key := variables.slice_key(key, extents)) if place else None
            if not place or not part or part_key in taken or part[:2] != (entry.code, place[1]):
                raise file.damaged(f"a slice of {about(name)} is missing or does not fit")
            taken.add(part_key)
            parts.append((*place, value(name, part)))
        parts = parts or [((0,) * len(entry.shape), entry.shape, value(name, entry))]
        if entry.code in (RESOURCE, VARIANT):
            tree[name] = Opaque(
                "tensorflow." + ("variant" if entry.code == VARIANT else "resource")
            )
        elif key == _OBJECT_GRAPH and entry.code == STRING and not entry.shape:
            tree[name] = parts[0][2][0]  # bytes, even where they happen to be valid text
        else:
            tree[name] = variables.join(name, entry.code, entry.shape, parts, budget)
    return Contents("tf-bundle", tree, records=[blocks.copy, _Unread(unread, file.limits, order)])


def _index(
    file: Input, blocks: list[sstable.Block], budget: Budget
) -> tuple[Message, dict[bytes, _Entry]]:
    header, entries, shapes, last = None, {}, dict[bytes, Shape](), b""
    for block in blocks:
        wire = block.wire(budget, whole=True)
        budget.hold(wire.source.size)
        for key, span in sstable.entries(wire):
            message = Message(wire, span)
            if header is None and not key:
                header = message
                continue
            if header is None or key <= last:
                raise wire.damaged("is out of order")
            last, encoded = key, wire.peek(message.span(2))
            if encoded not in shapes:
                shapes[encoded] = variables.shape_of(message.child(2), budget.name(key))
            integer = message.integer
            slices = [variables.extents_of(s) for s in message.children(7)] if 7 in message else []
            crc = sstable.unmask(integer(6))
            entries[key] = _Entry(
                integer(1), shapes[encoded], integer(3), integer(4), integer(5), crc, slices
            )
    if header is None:
        raise file.damaged(f"{sstable.WHAT} is empty")
    return header, entries


def _open_shards(file: Input, count: int, entries: dict[bytes, _Entry]) -> dict[int, Source]:
    """The data files that hold something, by number."""
    files.require_folder(file, "index")
    prefix = posixpath.basename(file.name).removesuffix(".index")
    places = sorted((e.shard, e.offset, e.size) for e in entries.values() if not e.slices)
    filled = [place for place in places if place[2]]
    for (shard, offset, size), following in itertools.pairwise(filled):
        if following[0] == shard and following[1] < offset + size:
            raise file.damaged("its tensors overlap")
    shards: dict[int, Source] = {}

    def open_shard(number: int) -> None:
        if not 0 <= number < count:
            raise file.damaged(f"it puts a tensor in data shard {number:,} of {count:,}")
        shard = file.companion(f"{prefix}.data-{number:05}-of-{count:05}")
        shards[number] = refuse_pointer(shard).source

    run_all(open_shard, dict.fromkeys(p[0] for p in places), file.source.root.threads or 1)
    return shards


def _strings(wire: Wire, count: int, order: str, *, verify: bool) -> list[bytes]:
    """The lengths, a checksum of them, and the strings."""
    size, lengths, at = wire.source.size, [], 0
    if count > size:
        raise wire.damaged("has fewer strings than its shape asks for")
    wire.budget.spend(count)
    for _ in range(count):
        length, at = wire.varint(at, size)
        lengths.append(length)
    if at + 4 + sum(lengths) != size:
        raise wire.damaged("has strings that do not fit its size")
    data = wire.keep(range(at, size))
    if verify:  # the checksum takes the lengths as they were in memory, not as they are stored
        fixed = b"".join(struct.pack(order + ("Q" if n >> 32 else "I"), n) for n in lengths)
        _compare(wire, CRC32C.update(data, CRC32C.update(fixed, 0)))
    ends = itertools.accumulate(lengths, initial=4)
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def _check_variants(wire: Wire, count: int, order: str) -> None:
    """Each is a length, a message and a checksum. Here too the length counts at full width."""
    source, at, crc = wire.source, 0, 0
    for _ in range(count):
        wire.budget.spend(_ODD_COST)
        length, at = wire.varint(at, source.size)
        span = wire.within(at, length + 4, source.size)
        crc = CRC32C.update(struct.pack(f"{order}Q", length), crc)
        crc = CRC32C.combine(crc, source.sum(CRC32C, span.start, span.stop), len(span))
        at = span.stop
    _compare(wire, crc)


def _compare(wire: Wire, crc: int) -> None:
    try:
        wire.source.compare(crc)
    except DamagedError as error:
        raise error._about(wire.what) from None


@dataclass(frozen=True)
class _Unread:
    """For `verify`: the entries that no tensor covers, and that opening did not check."""

    entries: list[tuple[str, int, Shape, Source]]
    limits: Limits
    order: str

    def __call__(self) -> list[Source]:
        plain, usage = [], LimitUsage(self.limits)
        for name, code, shape, source in self.entries:
            wire = Wire(source, Budget(usage, source.name), about(name))
            if code == VARIANT:
                _check_variants(wire, prod(shape), self.order)
            elif code == STRING:
                _strings(wire, prod(shape), self.order, verify=True)
            else:
                plain.append(source)
        return plain
