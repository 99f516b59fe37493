"""An Orbax checkpoint's folder: one tree, or the items of a step."""

from __future__ import annotations

import re
from typing import Any

from loadstone._errors import DamagedError, FormatError
from loadstone._filesets.listing import Listing
from loadstone._filesets.orbax import MANIFEST, STEP_FILE, TREE_FILE, is_tree
from loadstone._filesets.orbax.tree import read_tree
from loadstone._filesets.rank_files import RankReader, holds
from loadstone._filesets.runs import is_uncommitted
from loadstone._text import quoted
from loadstone._trees.contents import Contents

_KIND = "an Orbax checkpoint"
_TREE_MARKS = {TREE_FILE, MANIFEST, "_sharding", "ocdbt.process_0"}
_TREE_HANDLER = re.compile(r"PyTree|Standard", re.IGNORECASE)
_JSON_FILE, _ARRAY_FILE = "metadata", "checkpoint"
_RANDOM_KEY = "jax_random_key"  # the tree inside the item of a JAX key


def read_checkpoint(listing: Listing) -> Contents:
    """A lone tree has its own names. Several go under the names of their items."""
    if ".orbax-checkpoint-tmp" in listing.label or is_uncommitted(listing):
        raise DamagedError(
            listing.label, "Orbax did not finish saving this checkpoint. Open an earlier step."
        )
    if holds(listing, TREE_FILE) or _TREE_MARKS.intersection(listing.names):
        return Contents("orbax", read_tree(listing))
    reader = RankReader(listing, _KIND)
    trees, metadata = {}, {}
    for name, handler in _items(listing).items():
        folder = listing.child(name) if is_tree(listing, name) else None
        if folder:
            trees[name] = read_tree(folder)
        elif listing.has(f"{name}/{_RANDOM_KEY}/{TREE_FILE}"):
            key = listing.child(f"{name}/{_RANDOM_KEY}")
            trees[name] = key and read_tree(key)
        elif _TREE_HANDLER.search(handler):
            raise reader.missing(f"the item {quoted(name)}")
        elif listing.has(f"{name}/{_ARRAY_FILE}"):
            trees[name] = reader.read(f"{name}/{_ARRAY_FILE}").contents.tree
        elif "json" in handler.lower() and listing.has(f"{name}/{_JSON_FILE}"):
            metadata[name] = listing.json(f"{name}/{_JSON_FILE}")
        elif _may_hold_arrays(listing, name):
            raise reader.unknown(
                f"the item {quoted(name)} of a handler of its own",
                "Name the folder of one item to open that alone.",
            )
    if not trees:
        raise FormatError(
            listing.label, f"this is {_KIND} with no tree of arrays. Name the folder of one."
        )
    tree = next(iter(trees.values())) if len(trees) == 1 else trees
    return Contents("orbax", tree, metadata, reader.records)


def _items(listing: Listing) -> dict[str, str]:
    """Each item's name, and that of its handler where the step records it."""
    about: Any = listing.json(STEP_FILE) if holds(listing, STEP_FILE) else None
    handlers = about.get("item_handlers") if isinstance(about, dict) else None
    items = {name: "" for name in listing.names if not listing.has(name)}
    if isinstance(handlers, dict):
        for name, handler in handlers.items():
            if re.fullmatch(r"[^./\\:\0][^/\\\0]*", name):
                items[name] = str(handler).rpartition(".")[2]
    return items


def _may_hold_arrays(listing: Listing, item: str) -> bool:
    """Whether an item has trees inside it. Data iterators and metrics have only JSON."""
    folder = listing.child(item)
    return folder is not None and any(is_tree(folder, name) for name in folder.names)
