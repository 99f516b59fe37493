"""Checkpoints of torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadstone._filesets.listing import Listing
    from loadstone._trees.contents import Contents

_METADATA = (".metadata", "__0.metadata")  # the second, from ranks that did not coordinate


def claim(listing: Listing) -> list[str] | None:
    # Asked for by name, since a web server leaves hidden files out of its listing.
    name = next(filter(listing.has, _METADATA), None)
    return [name] if name else None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    from loadstone._filesets.dcp.ranks import read_metadata

    return read_metadata(listing.open(parts[0]))
