"""Live arrays of which this process holds only a part."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Hashable, Iterable

from loadstone._engine.node import Node
from loadstone._frameworks import Framework, LocalShards
from loadstone._tensors.resident import Resident
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile


class Sharded(Node):
    """It has the shape of the whole, and cannot be read. `tiles` are what this rank is to write."""

    __slots__ = ("_identity", "spans_job", "tiles")

    def __init__(self, local: LocalShards, framework: Framework, name: str) -> None:
        self.shape, self.dtype, self.spans_job = local.shape, local.dtype, local.spans_job
        self._identity = "sharded", local.shape, local.identity
        # Every holder of a replica picks the same writer, and the names spread the work.
        turn = zlib.crc32(name.encode(errors="replace"))
        self.tiles: list[Tile] = [
            (shard.origin, Resident(shard.array, framework))
            for shard in local.shards
            if shard.replica == turn % local.replicas
        ]

    def with_tiles(self, tiles: list[Tile]) -> Sharded:
        other = copy.copy(self)
        other.tiles = tiles
        return other

    def identity(self) -> Hashable:
        return self._identity

    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for _, node in self.tiles)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(isinstance(node_of(tensor), Sharded) for tensor in tensors)
