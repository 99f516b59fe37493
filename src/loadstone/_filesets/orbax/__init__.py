"""Orbax: a tree of zarr arrays, or a step's folder that holds such trees as items."""

from __future__ import annotations

from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import holds
from loadstone._trees.contents import Contents

TREE_FILE = "_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"
MANIFEST = "manifest.ocdbt"
_USUAL_ITEMS = ("default", "state", "params", "items", "pytree")


def claim(listing: Listing) -> list[str] | None:
    if marks := [name for name in (TREE_FILE, STEP_FILE) if holds(listing, name)]:
        return marks
    names = listing.names
    if marks := [name for name in (MANIFEST, "_sharding", "ocdbt.process_0") if name in names]:
        return marks
    # A step from before there was a _CHECKPOINT_METADATA.
    return [name for name in _USUAL_ITEMS if name in names and is_tree(listing, name)] or None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    from loadstone._filesets.orbax.items import read_checkpoint

    return read_checkpoint(listing)


def is_tree(step: Listing, item: str) -> bool:
    return any(step.has(f"{item}/{name}") for name in (TREE_FILE, MANIFEST, "_sharding"))
