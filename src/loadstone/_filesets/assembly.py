"""From a name in a folder to one whole checkpoint."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from loadstone._filesets import hub_index, search
from loadstone._filesets.dcp import ranks
from loadstone._filesets.listing import Listing
from loadstone._filesets.table import file_sets
from loadstone._formats import impostors, table
from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents


class Assembled(NamedTuple):
    contents: Contents
    label: str
    """The file or folder that was read, as messages call it."""
    model_folder: Listing | None = None
    """Where the config and tokenizer are, unless a lone file was named."""


def assemble(listing: Listing, name: str) -> Assembled:
    """Read the file of that name, or with '' the folder itself."""
    if not name:
        return _assemble_folder(listing)
    return assemble_file(listing, listing.open(search.find(listing.folder, name)))


def assemble_file(listing: Listing, file: Input) -> Assembled:
    """Read a file, which may stand for a whole set."""
    if contents := hub_index.read(file):
        return Assembled(contents, file.label, listing)
    if contents := ranks.read(file):
        return Assembled(contents, file.label)
    contents = table.try_read(file)
    if contents is None:
        from loadstone._filesets import archives

        if folder := archives.unpack(file):
            return _assemble_folder(listing.at(folder))
        raise impostors.explain(file)
    if contents.format == "pickle":
        from loadstone._filesets.dcp.metadata import from_metadata

        contents = from_metadata(file, contents.tree) or contents
    return Assembled(_marked_if_part(file, contents), file.label)


def _assemble_folder(listing: Listing) -> Assembled:
    name = search.usual_weights(listing.folder)
    if name is None:
        for file_set in file_sets():
            if parts := file_set.claim(listing):
                return Assembled(file_set.assemble(listing, parts), listing.label, listing)
        from loadstone._filesets import runs

        if step := runs.latest_step(listing):
            return _assemble_folder(step)
        name = search.find(listing.folder, "")
    found = assemble_file(listing, listing.open(name))
    return found._replace(model_folder=found.model_folder or listing)


def _marked_if_part(file: Input, contents: Contents) -> Contents:
    # The parts of every set have a number in their name, or in that of their folder.
    if contents.part_of is None and any(map(str.isdigit, file.label)):
        for file_set in file_sets():
            if hasattr(file_set, "whole_of") and (whole := file_set.whole_of(file, contents)):
                return replace(contents, part_of=whole)
    return contents
