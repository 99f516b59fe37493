"""From the files of all ranks to one state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loadstone._dtypes import DTYPES
from loadstone._engine.node import Node
from loadstone._engine.stored import Stored
from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import ONE_SAVE
from loadstone._filesets.sharded.index import Index
from loadstone._filesets.sharded.names import FORMAT, parse_chunk
from loadstone._formats import entry, safetensors
from loadstone._formats.reading import Input
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted
from loadstone._trees.contents import ByRank, Contents
from loadstone._trees.naming import name_tensors

Chunks = dict[str, list[Tile]]


@dataclass
class _Rank:
    file: Input
    metadata: dict[str, Any]
    state: entry.Fields | None
    """Its tree, ties and shapes, unless they are those of rank 0."""
    shared: Chunks
    own: Chunks
    """The tensors that it holds whole, and of which rank 0 has other values or none."""
    variants: Chunks
    """Its own values for shards that a lower rank has written too."""
    differing: list[str]


def join_ranks(listing: Listing, index: Index, place: tuple[int, int] | None) -> Contents:
    """`place` is the reader's rank and the size of its job. Without one, it reads as rank 0."""
    ranks = _read_ranks(listing, index)
    joiner = _Joiner(listing.label, ranks)
    number, size = place or (0, 0)
    own = ranks[number if number < len(ranks) else 0]
    if size == len(ranks):
        joiner.prefer(own.variants)
        tree = joiner.tree_of(own)
    else:
        tree = joiner.with_other_stages(joiner.tree_of(own))
    differing = {name: None for rank in ranks for name in rank.differing}
    private: list[Source] = []
    for rank in ranks:
        for _, node in itertools.chain(*rank.own.values(), *rank.variants.values()):
            private += [leaf.source for leaf in node.leaves() if isinstance(leaf, Stored)]
    return Contents(
        FORMAT,
        tree,
        ranks[0].metadata,
        records=[functools.partial(list, private)],
        by_rank=ByRank(tuple(differing), len(ranks), number, size) if differing else None,
    )


def _read_ranks(listing: Listing, index: Index) -> list[_Rank]:
    names = index.require_files(listing)
    found: dict[int, _Rank] = {}

    def read(number: int) -> None:
        found[number] = _read_rank(listing.open(names[number], own_limits=True), number, index)

    read(0)
    run_all(read, range(1, index.ranks), found[0].file.source.root.threads or 1)
    return [found[number] for number in range(index.ranks)]


def _read_rank(file: Input, number: int, index: Index) -> _Rank:
    if safetensors.header_size(file) is None:
        raise file.damaged("it is not a safetensors file")
    tensors, fields, metadata = safetensors.read_stored(file)
    part = fields.get("part")
    if "seal" not in fields or not isinstance(part, dict):
        raise file.damaged("it does not say which rank's it is")
    if (part.get("save"), part.get("rank")) != (index.save, number):
        raise DamagedError(file.label, f"it is not the file of rank {number}. {ONE_SAVE}")
    state = part.get("state")
    own, variants, differing = (part.get(key, []) for key in ("own", "variants", "differing"))
    is_described = _is_state(state) or (state is None and number)
    if not (is_described and all(map(_is_names, (own, variants, differing)))):
        raise file.damaged(f"its {entry.KEY} metadata makes no sense")
    rank = _Rank(file, metadata, state, {}, {name: [] for name in own}, {}, differing)
    drifted = set(variants)
    for stored, tensor in tensors.items():
        try:
            name, origin = parse_chunk(stored)
        except ValueError:
            raise file.damaged(f"{quoted(stored)} is not the name of a chunk") from None
        chunks = (
            rank.own if name in rank.own else rank.variants if stored in drifted else rank.shared
        )
        chunks.setdefault(name, []).append((origin, node_of(tensor)))
    return rank


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_state(state: Any) -> bool:
    if not isinstance(state, dict) or not isinstance(state.get("tensors"), dict):
        return False
    ties = state.get("ties", {})
    return isinstance(ties, dict) and _is_names(list(ties.values()))


def _starts_in(tile: Tile, others: list[Tile]) -> bool:
    return any(
        all(
            0 <= at - start < size
            for at, start, size in zip(tile[0], origin, node.shape, strict=False)
        )
        for origin, node in others
    )


class _Joiner:
    def __init__(self, label: str, ranks: list[_Rank]) -> None:
        self._label, self._ranks = label, ranks
        self._shared: Chunks = {}
        self._ties: dict[str, str] = {}
        self._joined: dict[str, Node] = {}
        for rank in ranks:
            for name, tiles in rank.shared.items():
                self._shared.setdefault(name, []).extend(tiles)
            # A rank that holds nothing of two tensors cannot tell that they are one.
            for alias, name in (rank.state or {}).get("ties", {}).items():
                if name not in rank.own:
                    self._ties.setdefault(alias, name)

    def prefer(self, variants: Chunks) -> None:
        for name, tiles in variants.items():
            shared = self._shared.get(name, [])
            self._shared[name] = [tile for tile in shared if not _starts_in(tile, tiles)] + tiles

    def _state_of(self, rank: _Rank) -> entry.Fields:
        return rank.state or self._ranks[0].state or {}

    def tree_of(self, rank: _Rank) -> Any:
        state = self._state_of(rank)
        tensors = {name: self._tensor(rank, name) for name in state["tensors"]}
        return entry.tree_of(state, tensors, rank.file)

    def with_other_stages(self, tree: Any) -> Any:
        """With the tensors that only other ranks have, as the stages of a pipeline do."""
        tensors = name_tensors(tree, self._ranks[0].file.limits, self._label)
        others = dict(self._absent_from(set(tensors)))
        return {**(tree if isinstance(tree, dict) else tensors), **others} if others else tree

    def _absent_from(self, known: set[str]) -> Iterator[tuple[str, Tensor]]:
        for rank in self._ranks:
            state = rank.state or {"tensors": {}}
            stored = {name: name for name in state["tensors"]} | state.get("ties", {})
            for name in [name for name in stored if name not in known]:
                known.add(name)
                yield name, self._tensor(rank, stored[name])

    def _tensor(self, rank: _Rank, name: str) -> Tensor:
        match self._state_of(rank)["tensors"].get(name):
            case [str(dtype), sizes] if dtype in DTYPES:
                shape = rank.file.usage.shape(sizes, rank.file.label, f"tensor {quoted(name)}")
            case _:
                raise rank.file.damaged(f"it gives {quoted(name)} no dtype and shape")
        if name in rank.own:
            return Tensor(self._whole(name, shape, dtype, rank.own[name]))
        if name not in self._shared:
            name = self._ties.get(name, name)
        if name not in self._joined:
            self._joined[name] = self._whole(name, shape, dtype, self._shared.get(name, []))
        return Tensor(self._joined[name])

    def _whole(self, name: str, shape: tuple[int, ...], dtype: str, tiles: list[Tile]) -> Node:
        whole = Tiled(shape, DTYPES[dtype], tiles, self._label, f"tensor {quoted(name)}")
        return whole.operands[0] if len(whole.operands) == 1 else whole
