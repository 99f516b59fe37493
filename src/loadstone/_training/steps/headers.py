"""What can be told of a step without reading its tensors."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from loadstone._errors import FormatError, LoadstoneError
from loadstone._filesets.listing import Listing
from loadstone._filesets.sharded import claim
from loadstone._filesets.sharded.index import read_index
from loadstone._filesets.sharded.names import INDEX, UNFINISHED
from loadstone._formats import entry, safetensors
from loadstone._formats.reading import Input


class Kind(enum.Enum):
    SEALED = enum.auto()
    """A Checkpointer wrote it, and its header is whole. Only such a step is ever removed."""
    DAMAGED = enum.auto()
    FOREIGN = enum.auto()
    """A whole file, with the name of a step, that no Checkpointer wrote."""
    UNREADABLE = enum.auto()
    """From a newer version, past a limit or out of reach. It may be the best step there is."""


@dataclass(frozen=True)
class Header:
    kind: Kind
    metric: float | None = None
    error: LoadstoneError | None = None
    """Why it is not SEALED."""
    removable: bool = False
    is_folder: bool = False
    """Whether the ranks of a job saved it together."""


def file_header(file: Input) -> Header:
    """Raises what opening the file would."""
    size = safetensors.header_size(file)
    if size is None:
        raise file.damaged("it is not a safetensors file")
    items = safetensors.parse_header(file, size)
    metadata = items.pop(safetensors.METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise file.damaged("its metadata is not a table of names and values")
    fields = entry.parse(metadata[entry.KEY], file) if entry.KEY in metadata else {}
    items = {name: safetensors.parse_item(file, name, item) for name, item in items.items()}
    safetensors.checksums_of(file, fields, items)
    file.source.require(8 + size, max((item.end for item in items.values()), default=0), "its data")
    if "seal" in fields:
        return Header(Kind.SEALED, entry.metric_of(fields))
    # If the name of the entry is hit, the file opens as bare tensors with foreign metadata.
    if any('"seal":' in str(value) for value in metadata.values()):
        raise file.damaged("its checksums are gone")
    error = FormatError(
        file.label,
        "it is named as a step, but no Checkpointer wrote it. Rename it, or read it with "
        "loadstone.restore.",
    )
    return Header(Kind.FOREIGN, error=error)


def is_unfinished(listing: Listing) -> bool:
    # A commit that was cut off can leave the index as a link to nothing, which is still listed.
    return UNFINISHED in listing.names and not listing.has(INDEX)


def folder_header(listing: Listing) -> Header | None:
    """None if the folder is no step, or not one yet."""
    if not claim(listing) or is_unfinished(listing):
        return None
    index = read_index(listing)
    index.require_files(listing)
    return Header(Kind.SEALED, index.metric)
