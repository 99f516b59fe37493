"""FSDP: each rank's own torch.save of a state dict of ShardedTensors or DTensors."""

from __future__ import annotations

import itertools
import re
from typing import Any

from loadstone._filesets.listing import Listing
from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

RANK_FILE = re.compile(r"(.*rank[-_]?)([0-9]{1,9})((?:\D.*)?\.(?:pt|pth|bin|ckpt))")
WORLD_SIZE = re.compile(r"world_size_([0-9]{1,9})_rank_")
_TRAINERS = re.compile(r"model_world_size_\d+_rank_|pytorch_model_fsdp_rank")  # verl, accelerate
_NOT_MODEL = re.compile(r"optim|extra|rng|sched|scaler|data")
_SHARDED = re.compile(r"torch\.distributed\..*\.(ShardedTensor|DTensor)")
_MOST_SEARCHED = 200  # values at the top of a file, among which a rank's file has a shard


def claim(listing: Listing) -> list[str] | None:
    found = [match for name in listing.names if (match := RANK_FILE.fullmatch(name))]
    if named := [match[0] for match in found if _TRAINERS.match(match[0])]:
        return named
    # Other programs choose their own names, so only the content tells.
    found = [match for match in found if not _NOT_MODEL.search(match[0])]
    if len(found) < 2 or len({(match[1], match[3]) for match in found}) > 1:
        return None
    from loadstone._formats import table

    contents = table.try_read(listing.open(found[0][0], own_limits=True))
    return [match[0] for match in found] if contents and _holds_shards(contents.tree) else None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    from loadstone._filesets.fsdp.model import read_model

    return read_model(listing, parts)


def assets_folder(listing: Listing) -> Listing | None:
    """Where verl and SkyRL keep the config and the tokenizer."""
    return listing.child("huggingface")


def whole_of(file: Input, contents: Contents) -> str | None:
    if contents.format.startswith("torch") and _holds_shards(contents.tree):
        return f"the FSDP checkpoint in {file.folder.label}"
    return None


def sharded_kind(value: Any) -> str | None:
    """'ShardedTensor', 'DTensor' or None."""
    match = _SHARDED.fullmatch(value._type_name) if type(value) is Opaque else None
    return match[1] if match and value._called else None


def is_flat_parameter(key: Any) -> bool:
    return type(key) is str and key.endswith(("_flat_param", ".flat_param"))


def _holds_shards(tree: Any, depth: int = 1) -> bool:
    if not isinstance(tree, dict):
        return False
    return any(
        sharded_kind(value) or is_flat_parameter(key) or (depth and _holds_shards(value, 0))
        for key, value in itertools.islice(tree.items(), _MOST_SEARCHED)
    )
