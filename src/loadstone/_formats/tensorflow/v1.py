"""V1 checkpoints: one table whose values are the tensors themselves, as protobuf messages."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field
from math import prod
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._engine.stored import Stored
from loadstone._formats.protobuf import Budget, Message
from loadstone._formats.reading import Input
from loadstone._formats.tensorflow import files, sstable, variables
from loadstone._formats.tensorflow.variables import DTYPES, STRING, Part, about
from loadstone._formats.varints import Varints
from loadstone._storage.base import Source, Window
from loadstone._storage.checksums import CRC32C
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique

# The field of a TensorProto that holds each dtype, and the width of its numbers (0: varints).
_FIELDS: dict[str, tuple[int, int]] = {
    **{"float32": (5, 4), "float64": (6, 8), "complex64": (9, 4), "complex128": (12, 8)},
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), (7, 0)),
    **{"int64": (10, 0), "bool": (11, 0), "uint32": (16, 0), "uint64": (17, 0)},
    **{"float16": (13, 0), "bfloat16": (13, 0)},
}
_STRINGS = 8
# A block ends with the entry that takes it past 256 KiB, so at most its last tensor is large.
_NEIGHBOURS = 1 << 20
_SMALL_BLOCK = 1 << 16  # worth reading whole, so that damage is told by its checksum


@dataclass
class _Variable:
    name: str
    code: int
    shape: Shape
    parts: list[Part] = field(default_factory=list)


class _Values(Window):
    """One tensor's share of a block. Reading all of it checks the block, neighbours included."""

    __slots__ = ("_block",)

    def __init__(self, block: sstable.Block, span: range) -> None:
        super().__init__(block, span.start, len(span), checksum=block.checksum)
        self._block = block

    def compare(self, found: int) -> None:
        block, end = self._block, self.start + self.size
        if not block.sound:
            crc = CRC32C.combine(block.sum(CRC32C, 0, self.start), found, self.size)
            block.compare(CRC32C.combine(crc, block.sum(CRC32C, end, block.size), block.size - end))
            block.sound = True

    def guard(self) -> Source:
        return self._block


def starts(block: sstable.Block, budget: Budget) -> bool:
    """Whether the first entry is a list of tensors, where a bundle has its count of shards."""
    wire = block.wire(budget, whole=block.size <= _SMALL_BLOCK)
    _, span = next(sstable.entries(wire), (b"", range(0)))
    return wire.peek(span[:1]) == b"\n"


def read(file: Input, blocks: list[sstable.Block], budget: Budget) -> Contents:
    found: dict[bytes, _Variable] = {}
    every = []
    shard = files.V1_SHARD.fullmatch(name := posixpath.basename(file.name))
    names = [name]
    if shard and shard[2] < shard[3] != "00001":
        files.require_folder(file, "checkpoint shard")
        names = [f"{shard[1]}-{number:05}-of-{shard[3]}" for number in range(int(shard[3]))]
    for other in names:
        part = file if other == name else file.companion(other)
        own = blocks if part is file else sstable.blocks(part, budget)
        _read_table(part, own, found, budget)
        every += own
    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for _, v in sorted(found.items()):
        value = variables.join(v.name, v.code, v.shape, v.parts, budget)
        tree[unique(v.name, repeats, tree)] = value
    return Contents("tf-v1", tree, records=[every.copy])


def _read_table(
    file: Input, blocks: list[sstable.Block], found: dict[bytes, _Variable], budget: Budget
) -> None:
    wanted: dict[bytes, tuple[_Variable, Shape, Shape]] | None = None
    for block in blocks:
        wire = block.wire(budget, whole=False)
        for key, span in sstable.entries(wire):
            message = Message(wire, span)
            if wanted is None and not key:
                wanted = _slices(file, message.child(1), found)
                continue
            if wanted is None or key not in wanted:
                raise wire.damaged("has an entry that it does not list")
            variable, origin, shape = wanted.pop(key)
            value = _value(file, block, message.child(2).child(3), variable, shape)
            variable.parts.append((origin, shape, value))
    if wanted is None:
        raise file.damaged(f"{sstable.WHAT} is empty")
    for variable, _, _ in wanted.values():
        raise file.damaged(f"the values of {about(variable.name)} are missing")


def _slices(
    file: Input, listing: Message, found: dict[bytes, _Variable]
) -> dict[bytes, tuple[_Variable, Shape, Shape]]:
    """The slices that one file lists, by their keys."""
    wanted = {}
    for tensor in listing.children(1):
        key = listing.wire.keep(tensor.span(1))
        name = listing.wire.budget.name(key)
        code, shape = tensor.integer(3), variables.shape_of(tensor.child(2), name)
        variable = found.setdefault(key, _Variable(name, code, shape))
        if (variable.code, variable.shape) != (code, shape):
            raise file.damaged(f"the shards disagree on the dtype or shape of {about(name)}")
        for extents in map(variables.extents_of, tensor.children(4)):
            listing.wire.budget.hold(len(key))
            place = variables.place(extents, shape)
            if place is None:
                raise file.damaged(f"a slice of {about(name)} does not fit it")
            wanted[variables.slice_key(key, extents)] = (variable, *place)
    return wanted


def _value(
    file: Input, block: sstable.Block, tensor: Message, variable: _Variable, shape: Shape
) -> Any:
    wire, count, dtype = tensor.wire, prod(shape), DTYPES.get(variable.code)
    if variable.code == STRING:
        strings = [wire.keep(span) for span in tensor.spans(_STRINGS)]
        if file.source.root.verify and not block.sound and not block.compressed:
            block.compare(block.sum(CRC32C, 0, block.size))
            block.sound = True
        if len(strings) == count:
            return strings
    elif dtype is None or dtype.name not in _FIELDS:
        return variables.unknown(variable.code, shape, file.label)
    else:
        number, width = _FIELDS[dtype.name]
        source = tensor.packed(number, width)
        if isinstance(source, range):
            alone = not block.compressed and block.size - len(source) <= _NEIGHBOURS
            source = (
                _Values(block, source) if alone else Window(wire.source, source.start, len(source))
            )
        if width and source.size == count * dtype.itemsize:
            return Stored(source, 0, dtype, shape)
        if not width and Varints.could_hold(source.size, count):
            return Stored(Varints(source, count, dtype.itemsize), 0, dtype, shape)
    raise file.damaged(f"the size of {about(variable.name)} does not fit its shape")
