"""What the ranks of a job save together: a safetensors file each, and an index that commits them.

docs/stored-format.md describes the files.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from loadstone._filesets.sharded.names import INDEX, KIND, RANK_FILE, UNFINISHED

if TYPE_CHECKING:
    from loadstone._filesets.listing import Listing
    from loadstone._formats.reading import Input
    from loadstone._trees.contents import Contents


def claim(listing: Listing) -> list[str] | None:
    names = listing.names
    if INDEX in names or UNFINISHED in names or any(map(RANK_FILE.fullmatch, names)):
        return [INDEX]
    return [INDEX] if not names and listing.has(INDEX) else None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    from loadstone._filesets.sharded.index import read_index
    from loadstone._filesets.sharded.joining import join_ranks
    from loadstone._frameworks.jobs import current_job

    job = current_job()
    return join_ranks(listing, read_index(listing), (job.rank, job.size) if job else None)


def whole_of(file: Input, contents: Contents) -> str | None:
    return KIND if RANK_FILE.fullmatch(file.name) else None
