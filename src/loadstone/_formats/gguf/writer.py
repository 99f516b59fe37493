"""Writing GGUF version 3, as one file or split over several."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._errors import UsageError
from loadstone._formats.gguf.header import MAGIC
from loadstone._formats.gguf.metadata import (
    ALIGNMENT,
    INT32,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    UINT16,
    USUAL_ALIGNMENT,
    Value,
    encode_pairs,
    encode_strings,
)
from loadstone._formats.writing import Layout, Placement

_VERSION = 3
_START = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and pairs
_MOST_PARTS = (1 << 16) - 1
_SPLIT_KEYS = SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS


class Entry(NamedTuple):
    """One tensor as the file holds it."""

    name: str
    shape: Shape
    type_id: int
    node: Node
    """Its values, or the bytes of its blocks."""


class GgufFile(NamedTuple):
    entries: Sequence[Entry]
    pairs: bytes
    """The metadata, encoded."""
    pair_count: int
    alignment: int


class GgufWriter:
    format = "gguf"

    def plan(self, file: GgufFile) -> Layout:
        offsets, end = [], 0
        for entry in file.entries:
            offsets.append(end)
            end += _padded(entry.node.nbytes, file.alignment)
        start = _START.pack(MAGIC, _VERSION, len(file.entries), file.pair_count)
        header = b"".join([start, file.pairs, *map(_record, file.entries, offsets)])
        data = _padded(len(header), file.alignment)
        placements = [
            Placement(data + offset, entry.name, entry.node)
            for entry, offset in zip(file.entries, offsets, strict=True)
        ]
        return Layout(data + end, placements, lambda _: [(0, header)])


def plan_files(
    metadata: Mapping[str, Value], entries: Sequence[Entry], most_bytes: int | None
) -> list[GgufFile]:
    """The model's files in order. Only a file that holds one larger thing exceeds `most_bytes`."""
    own = {key: value for key, value in metadata.items() if key not in _SPLIT_KEYS}
    alignment = own[ALIGNMENT].data if ALIGNMENT in own else USUAL_ALIGNMENT
    # llama.cpp reads each part by itself, so each has to state an unusual alignment.
    repeated = {ALIGNMENT: own[ALIGNMENT]} if ALIGNMENT in own else {}
    first, later = encode_pairs(own), encode_pairs(repeated)
    groups = [list(entries)]
    if most_bytes is not None:
        groups = _fill_parts(entries, len(first), len(later), alignment, most_bytes)
    if len(groups) == 1:
        return [GgufFile(entries, first, len(own), alignment)]
    if len(groups) > _MOST_PARTS:
        raise UsageError(f"GGUF allows {_MOST_PARTS:,} parts. Give a larger max_shard_size.")
    files = []
    for number, group in enumerate(groups):
        place = _split_pairs(number, len(groups), len(entries))
        pairs, count = (later, len(repeated)) if number else (first, len(own))
        files.append(GgufFile(group, pairs + encode_pairs(place), count + len(place), alignment))
    return files


def _fill_parts(
    entries: Sequence[Entry], first_pairs: int, later_pairs: int, alignment: int, most_bytes: int
) -> list[list[Entry]]:
    """In order. The first part holds no tensor if the tokenizer leaves no room for one."""
    overhead = _START.size + len(encode_pairs(_split_pairs(0, 0, 0))) + alignment
    groups: list[list[Entry]] = [[]]
    size = overhead + first_pairs
    for entry in entries:
        needed = len(_record(entry, 0)) + _padded(entry.node.nbytes, alignment)
        fits_alone = overhead + later_pairs + needed <= most_bytes
        if size + needed > most_bytes and (groups[-1] or fits_alone):
            groups.append([])
            size = overhead + later_pairs
        groups[-1].append(entry)
        size += needed
    return groups


def _split_pairs(number: int, count: int, tensors: int) -> dict[str, Value]:
    return {
        SPLIT_NUMBER: Value(UINT16, number),
        SPLIT_COUNT: Value(UINT16, count),
        SPLIT_TENSORS: Value(INT32, tensors),
    }


def _record(entry: Entry, offset: int) -> bytes:
    rank = len(entry.shape)
    fields = struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], entry.type_id, offset)
    return encode_strings([entry.name]) + fields


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment
