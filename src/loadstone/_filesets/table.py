"""Reading a file, which may stand for a whole set."""

from __future__ import annotations

from loadstone._filesets import hub_index
from loadstone._filesets.dcp import ranks
from loadstone._formats import table
from loadstone._formats.reading import Input
from loadstone._trees.checkpoint import Contents


def read(file: Input) -> Contents:
    contents = ranks.read(file) or hub_index.read(file) or table.read(file)
    if contents.format == "pickle":
        from loadstone._filesets.dcp.metadata import from_metadata

        return from_metadata(file, contents.tree) or contents
    return contents
