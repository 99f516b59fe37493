"""Checkpoints inside archives."""

from __future__ import annotations

from loadstone._formats.reading import Input
from loadstone._storage.folders import Folder


def unpack(file: Input) -> Folder | None:
    """The file as a folder, if it is an archive. Asked only when no format takes the file."""
    return None
