"""Numbered shards that have no index."""

from __future__ import annotations

from typing import Any

from loadstone._errors import DamagedError, FormatError, MissingPartError
from loadstone._filesets import hub_index
from loadstone._filesets.hub_names import missing_shards, parse_shard, plain_name, shard_name
from loadstone._filesets.listing import Listing
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents
from loadstone._trees.naming import name_tensors


def is_shard(name: str) -> bool:
    """Other formats' shards find their fellows themselves, and so do those of torch's ranks."""
    shard = parse_shard(name)
    if shard is None or plain_name(name) is None or name.startswith("shard-"):
        return False
    return shard.total > 1 or shard.number == 0


def whole_of(name: str) -> str | None:
    shard = parse_shard(name)
    if shard is None or not is_shard(name):
        return None
    return f"the {shard.total} shards of {quoted(shard.whole)}"


def assemble(listing: Listing, member: str) -> Contents:
    """The set that one shard belongs to."""
    names = _fellows(listing, member)
    shards = hub_index.read_shards(names, lambda name: listing.open(name, own_limits=True))
    tensors: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    metadata: dict[str, Any] = {}
    for shard, contents in shards.items():
        for name, tensor in name_tensors(contents.tree, listing.limits, listing.label).items():
            if places.setdefault(name, shard) != shard:
                raise DamagedError(
                    listing.label,
                    f"{quoted(places[name])} and {quoted(shard)} both hold {quoted(name)}, and no "
                    "index says which counts. Download the index, or the whole set again.",
                )
            tensors[name] = tensor
        metadata = {**contents.metadata, **metadata}
    records = [record for contents in shards.values() for record in contents.records]
    return Contents(shards[names[0]].format, tensors, metadata, records)


def _fellows(listing: Listing, member: str) -> list[str]:
    first = parse_shard(member)
    assert first
    sets: dict[int, dict[int, str]] = {}
    for name in listing.names:
        shard = parse_shard(name)
        if shard and shard.whole == first.whole and listing.has(name):
            sets.setdefault(shard.total, {})[shard.number] = name
    if len(sets) > 1:
        examples = [next(iter(files.values())) for files in sets.values()]
        raise FormatError(
            listing.label,
            f"the folder holds shards of several saves ({some(examples)}), and no index says which "
            "counts. Move the older ones away.",
        )
    files = sets[first.total]
    if missing := missing_shards(files, first.total):
        names = [shard_name(first.whole, number, first.total) for number in missing]
        raise MissingPartError(
            listing.label,
            f"it holds the shard {quoted(member)}, but other shards are missing: {some(names)}. "
            "Download them, or name one file to open it alone.",
        )
    return [files[number] for number in sorted(files)]
