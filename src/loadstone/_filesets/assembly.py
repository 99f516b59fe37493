"""From a name in a folder to one whole checkpoint."""

from __future__ import annotations

from dataclasses import replace

from loadstone._filesets import components, hub_folder, hub_index, hub_names, hub_shards, search
from loadstone._filesets.dcp import ranks
from loadstone._filesets.listing import Assembled, Listing
from loadstone._filesets.table import file_sets
from loadstone._formats import table
from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents


def assemble(listing: Listing, name: str) -> Assembled:
    """Read the file of that name, or with '' the folder itself."""
    if not name:
        return _assemble_folder(listing)
    name = search.find(listing.folder, name)
    found = assemble_file(listing, listing.open(name))
    if found.model_folder or hub_names.loader_of_file(name) is None:
        return found._replace(name=found.name or name)
    return found._replace(model_folder=listing, name=name)


def assemble_file(listing: Listing, file: Input) -> Assembled:
    """Read a file, which may stand for a whole set."""
    if contents := hub_index.read(file):
        return Assembled(contents, file.label, listing)
    if contents := ranks.read(file):
        return Assembled(contents, file.label)
    contents = table.try_read(file)
    if contents is None:
        from loadstone._filesets import archives

        return archives.assemble(listing, file, _assemble_folder)
    if contents.format == "pickle":
        from loadstone._filesets.dcp.metadata import from_metadata

        contents = from_metadata(file, contents.tree) or contents
    return Assembled(_marked_if_part(file, contents), file.label)


def _assemble_folder(listing: Listing) -> Assembled:
    parts = {path: _component(child) for path, child in components.components(listing).items()}
    name = None if components.is_pipeline(listing) else hub_folder.usual_weights(listing)
    if name is None and any(part.name for part in parts.values()):
        formats = (part.contents.format for part in parts.values() if part.name)
        return Assembled(Contents(next(formats), {}), listing.label, listing, "", parts)
    if name is None:
        for file_set in file_sets():
            if claimed := file_set.claim(listing):
                contents = file_set.assemble(listing, claimed)
                own = hasattr(file_set, "assets_folder") and file_set.assets_folder(listing)
                return Assembled(contents, listing.label, own or listing)
        name = hub_folder.other_weights(listing)
    if name is None:
        from loadstone._filesets import runs

        if step := runs.latest_step(listing):
            found = _assemble_folder(step)
            has_own = found.model_folder and found.model_folder.has(hub_names.CONFIG)
            if not has_own and listing.has(hub_names.CONFIG):
                return found._replace(model_folder=listing)
            return found
        name = runs.latest_file(listing) or search.find(listing.folder, "")
    found = _weights(listing, name)
    return found._replace(components=parts) if parts else found


def _weights(listing: Listing, name: str) -> Assembled:
    """The checkpoint that a folder stands for, given one of its files."""
    if hub_shards.is_shard(name):
        return Assembled(hub_shards.assemble(listing, name), listing.label, listing, name)
    found = assemble_file(listing, listing.open(name))
    return found._replace(model_folder=found.model_folder or listing, name=found.name or name)


def _component(listing: Listing) -> Assembled:
    if name := hub_folder.usual_weights(listing) or hub_folder.other_weights(listing):
        return _weights(listing, name)
    components.require_weightless(listing)
    return Assembled(Contents("safetensors", {}), listing.label, listing)


def _marked_if_part(file: Input, contents: Contents) -> Contents:
    # The parts of every set have a number in their name, or in that of their folder.
    if contents.part_of is None and any(map(str.isdigit, file.label)):
        if whole := hub_shards.whole_of(file.name):
            return replace(contents, part_of=whole)
        for file_set in file_sets():
            if hasattr(file_set, "whole_of") and (whole := file_set.whole_of(file, contents)):
                return replace(contents, part_of=whole)
    return contents
