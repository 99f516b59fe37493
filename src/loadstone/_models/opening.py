"""From what the caller named to a Model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

from loadstone._collector import no_collections
from loadstone._engine.stored import Stored
from loadstone._filesets import hub_names
from loadstone._filesets.assembly import assemble, assemble_file
from loadstone._filesets.hub_names import Loader
from loadstone._filesets.listing import Assembled, Listing
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._models import asset_names, components
from loadstone._models.assets import Assets
from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._models.model import Model, Origin
from loadstone._storage.base import Root
from loadstone._storage.decoded import stored_size
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.locate import locate
from loadstone._storage.sinks import owners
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
        if isinstance(folder, LocalFolder) and not folder.has(name):
            _close_gaps(folder)
        with no_collections():
            if root:
                found = assemble_file(listing, listing.adopt(root, name))
            else:
                found = assemble(listing, name)
            for opened in listing.roots:
                opened.end_read_ahead()
            if len(listing.roots) > 1:  # a save beside us may have changed some of them
                for opened in listing.roots:
                    opened.require_current()
            return _model(found, listing, listing.roots)
    except BaseException:
        for opened in listing.roots:
            opened.close()
        folder.close()
        raise


def _close_gaps(folder: LocalFolder) -> None:
    if any(name.startswith(owners.PREFIX) for name in folder.names()):
        from loadstone._storage.sinks.local import close_gaps

        close_gaps(folder.locate(""))


def _model(found: Assembled, listing: Listing, roots: list[Root]) -> Model:
    """`roots` are the files that closing it closes."""
    contents, limits, folder = found.contents, listing.limits, found.model_folder
    loader = hub_names.loader_of_file(found.name)
    files = _entries(folder.folder, listing.roots) if folder else []
    usage = listing.usage
    origin = Origin(
        found.label, limits, roots, tuple(usage.imports), files, usage.devices, usage.gradients
    )
    tensors = name_tensors(contents.tree, limits, found.label)
    if contents.format != "safetensors":  # whose reader allows no overlap
        _check_overlap(tensors, replace(origin, roots=listing.roots))
    model = Model(
        format=contents.format,
        tree=contents.tree,
        tensors=tensors,
        metadata=contents.metadata,
        origin=origin,
        records=contents.records,
        assets=_assets(found, listing, loader),
        config_name=loader.config if loader else hub_names.CONFIG,
        stored_config=contents.config,
        layout=contents.layout,
        part_of=contents.part_of,
        by_rank=contents.by_rank,
        loader=loader,
    )
    if not found.components:
        return model
    parts = {path: _model(part, listing, []) for path, part in found.components.items()}
    if not found.name:
        is_pipeline = model.assets.has(hub_names.PIPELINE_INDEX)
        config_name = hub_names.PIPELINE_INDEX if is_pipeline else hub_names.CONFIG
        model = replace(model, lists_components=True, config_name=config_name)
    records = [record for part in (model, *parts.values()) for record in part.records]
    return replace(components.joined(model, parts), records=records)


def _entries(folder: Folder, roots: list[Root]) -> list[str]:
    start = folder.describe("_").removesuffix("_")
    inside = [root.label[len(start) :] for root in roots if root.label.startswith(start)]
    return list(dict.fromkeys(name.replace(os.sep, "/").partition("/")[0] for name in inside))


def _assets(found: Assembled, listing: Listing, loader: Loader | None) -> Assets:
    folder = found.model_folder
    if folder is None:
        return Assets(limits=listing.limits)
    # transformers applies an adapter that lies beside a model, so that goes along as it is.
    beside = asset_names.ADAPTER_FILES if loader is hub_names.TRANSFORMERS else ()
    entry = [root for root in listing.roots if root.label == found.label] or listing.roots[-1:]
    return Assets(
        folder.folder, listing.limits, weights=entry, read=folder.small_files, also=beside
    )


def _check_overlap(tensors: dict[str, Tensor], origin: Origin) -> None:
    """Refuse so many different views of the same bytes that they expand as a bomb does."""
    limits, stored = origin.limits, sum(map(stored_size, origin.roots))
    most = stored * limits.expansion_ratio + limits.expansion_bytes
    nodes = [node_of(tensor) for tensor in tensors.values()]
    if stored and sum(node.nbytes for node in nodes) > most:
        distinct = {node.identity(): node for node in nodes if isinstance(node, Stored)}.values()
        stored = sum(map(stored_size, {node.source.root for node in distinct}))
        size = sum(node.nbytes for node in distinct)
        if size > stored * limits.expansion_ratio + limits.expansion_bytes:
            what = f"its tensors would expand from {stored:,} to {size:,} bytes"
            raise limits._exceeded("expansion_bytes", origin.label, what)
