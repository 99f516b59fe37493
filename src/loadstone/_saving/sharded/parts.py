"""What one rank writes: its shards, and whatever else it does not have in common with rank 0."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from math import prod
from typing import Any

from loadstone._engine.boxes import Box, cut
from loadstone._engine.buffers import as_bytes
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import Named, sweep
from loadstone._engine.views import view
from loadstone._filesets.sharded.names import chunk_name
from loadstone._formats import entry, tagged
from loadstone._formats.writing import Document
from loadstone._numpy import np
from loadstone._progress import Advance
from loadstone._saving.sharded.replicas import Verdict
from loadstone._tensors.sharded import Sharded
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile

# A chunk has its own checksum, so its size bounds what a reader takes beyond the part it needs.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 16 << 20
_CHUNKS_WANTED = 128  # for a rank, between those bounds

Tiles = dict[str, list[Tile]]


class RankPart:
    """The state as this rank has it."""

    def __init__(self, document: Document, advance: Advance | None = None) -> None:
        self._document, self._advance = document, advance
        self._nodes = {name: node_of(tensor) for name, tensor in document.stored.items()}
        shapes = {name: [node.dtype.name, list(node.shape)] for name, node in self._nodes.items()}
        self._state = {**entry.describe(document), "tensors": shapes}
        self._state.pop("version", None)
        whole = [(n, node) for n, node in self._nodes.items() if not isinstance(node, Sharded)]
        self._digests = _digests(whole, advance)

    def summary(self) -> dict[str, Any]:
        """What the other ranks compare their state with."""
        ties, digests = self._document.ties.items(), self._digests
        aliases = {alias: digests[name] for alias, name in ties if name in digests}
        return {"state": self._state, "digests": digests | aliases}

    def claim(self) -> dict[str, Any]:
        """What `replicas.judge` needs to know of this rank."""
        shards = [
            (chunk_name(name, origin), tile, f"{node.dtype.name} {node.shape} {tile.shape}")
            for name, node in self._nodes.items()
            if isinstance(node, Sharded) and not node.spans_job
            for origin, tile in node.tiles
        ]
        digests = _digests([(key, tile) for key, tile, _ in shards], self._advance)
        names = hashlib.sha256(json.dumps(sorted(self._document.tensors)).encode()).hexdigest()
        return {"names": names, "shards": {key: [form, digests[key]] for key, _, form in shards}}

    def document(
        self, save: str, rank: int, leader: dict[str, Any] | None, verdicts: dict[str, Verdict]
    ) -> tuple[Document, list[Named]]:
        """Its file, and what is in that under the names of their tensors.

        `leader` is the summary of rank 0, or None on that rank.
        """
        usual: Tiles = {}
        variants: Tiles = {}
        for name, node in self._nodes.items():
            if isinstance(node, Sharded):
                for tile in node.tiles:
                    if (verdict := verdicts.get(chunk_name(name, tile[0]))) != "repeat":
                        (variants if verdict else usual).setdefault(name, []).append(tile)
            elif leader is None or leader["digests"].get(name) != self._digests[name]:
                usual[name] = [((0,) * len(node.shape), node)]
        part: entry.Fields = {"save": save, "rank": rank}
        if leader is None or json.dumps(leader["state"]) != json.dumps(self._state):
            part["state"] = self._state
        total = sum(node.nbytes for _, node in _named(usual) + _named(variants))
        size = min(max(total // _CHUNKS_WANTED, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        drifted = dict(_chunks(variants, size))
        if leader is not None:
            own = [name for name in usual if name in self._digests]
            tensors = [name for name in own if name in leader["digests"]]
            values = tagged.differences(leader["state"].get("tree"), self._state.get("tree"))
            part |= {
                "own": own,
                "variants": [*drifted],
                "differing": [*tensors, *variants, *values],
            }
        chunks = dict(_chunks(usual, size)) | drifted
        metadata = self._document.metadata if leader is None else None
        document = Document(chunks, chunks, metadata=metadata, checksums=True)
        fields = {"version": 2, "part": part}
        return entry.annotated(document, fields), _named(usual) + _named(variants)


def _named(tiles: Tiles) -> list[Named]:
    return [(name, node) for name, parts in tiles.items() for _, node in parts]


def _chunks(tiles: Tiles, size: int) -> Iterator[tuple[str, Tensor]]:
    for name, parts in tiles.items():
        for origin, node in parts:
            if not prod(node.shape):
                continue
            axes, room = tuple(range(len(node.shape))), size // node.dtype.itemsize
            for box in cut(node.shape, room, axes, room):
                start = tuple(at + span.start for at, span in zip(origin, box, strict=True))
                yield chunk_name(name, start), Tensor(view(node, box, axes))


def _digests(tensors: list[tuple[str, Node]], advance: Advance | None) -> dict[str, str]:
    """Equal only for equal tensors. A CRC would one day take two ranks' states for one."""
    pieces: list[list[bytes]] = [[] for _ in tensors]

    def visit(index: int, box: Box, reader: Reader) -> None:
        values = np.ascontiguousarray(tensors[index][1].take(box, reader))
        pieces[index].append(repr(box).encode() + hashlib.sha256(as_bytes(values)).digest())

    sweep(tensors, visit, advance=advance)
    return {
        name: f"{node.dtype.name} {node.shape} {hashlib.sha256(b''.join(sorted(own))).hexdigest()}"
        for (name, node), own in zip(tensors, pieces, strict=True)
    }
