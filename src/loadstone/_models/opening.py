"""From what the caller named to a Model."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

from loadstone._engine.stored import Stored
from loadstone._filesets.assembly import Assembled, assemble, assemble_file
from loadstone._filesets.listing import Listing
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._models.assets import Assets
from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._models.model import Model, Origin
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.locate import locate
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.collect import collect
from loadstone._trees.naming import name_tensors

SourceLike = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Mapping[str, Any]


def open_model(source: SourceLike, *, verify: bool = True, limits: Limits | None = None) -> Model:
    """Closing the result leaves a Checkpoint that the caller passed open."""
    limits = limits or DEFAULT_LIMITS
    if isinstance(source, Checkpoint):
        return model_of(source).borrowed()
    if isinstance(source, Mapping):
        return Model.in_memory(collect(source), limits)
    return open_located(*locate(source), verify, limits)


def open_located(
    folder: Folder, name: str, root: Root | None, verify: bool, limits: Limits
) -> Model:
    """The first three arguments are what `locate` returns."""
    listing = Listing(folder, LimitUsage(limits), [], verify)
    try:
        with no_collections():
            if root:
                found = assemble_file(listing, listing.adopt(root, name))
            else:
                found = assemble(listing, name)
            for opened in listing.roots:
                opened.end_read_ahead()
            return _model(found, listing)
    except BaseException:
        for opened in listing.roots:
            opened.close()
        folder.close()
        raise


def _model(found: Assembled, listing: Listing) -> Model:
    contents, limits = found.contents, listing.limits
    origin = Origin(found.label, limits, listing.roots, tuple(listing.usage.imports))
    tensors = name_tensors(contents.tree, limits, found.label)
    _check_overlap(tensors, origin)
    return Model(
        format=contents.format,
        tree=contents.tree,
        tensors=tensors,
        metadata=contents.metadata,
        origin=origin,
        records=contents.records,
        assets=Assets(found.model_folder.folder if found.model_folder else None, limits),
        stored_config=contents.config,
        layout=contents.layout,
        part_of=contents.part_of,
    )


def _check_overlap(tensors: dict[str, Tensor], origin: Origin) -> None:
    """Refuse so many different views of the same bytes that they expand as a bomb does."""
    limits, stored = origin.limits, sum(root.size for root in origin.roots)
    most = stored * limits.expansion_ratio + limits.expansion_bytes
    nodes = [node_of(tensor) for tensor in tensors.values()]
    if stored and sum(node.nbytes for node in nodes) > most:
        distinct = {node.identity(): node for node in nodes if isinstance(node, Stored)}.values()
        stored = sum(root.size for root in {node.source.root for node in distinct})
        size = sum(node.nbytes for node in distinct)
        if size > stored * limits.expansion_ratio + limits.expansion_bytes:
            what = f"its tensors would expand from {stored:,} to {size:,} bytes"
            raise limits._exceeded("expansion_bytes", origin.label, what)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """An index is many small objects and no garbage; searching them takes a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
