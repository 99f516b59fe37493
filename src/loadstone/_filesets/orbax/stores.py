"""Where a zarr array's keys are: in files of those names, or in an OCDBT database."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Protocol

from loadstone._engine.threads import run_all
from loadstone._errors import FormatError, MissingFileError
from loadstone._filesets.listing import Listing
from loadstone._storage.base import Source
from loadstone._text import quoted


class Store(Protocol):
    def get_all(self, keys: Iterable[str]) -> dict[str, Source]:
        """The values of those keys that there are."""


class Files:
    """The files under a folder, each opened once, and none outside it."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._opened: dict[str, Source] = {}
        self._threads = max((root.threads for root in listing.roots), default=0) or 1

    def get_all(self, keys: Iterable[str]) -> dict[str, Source]:
        wanted = dict.fromkeys(keys)
        run_all(self._open, (key for key in wanted if key not in self._opened), self._threads)
        return {key: self._opened[key] for key in wanted if key in self._opened}

    def _open(self, path: str) -> None:
        parts = re.split(r"[/\\]", path)
        if not parts[0] or ".." in parts or not path.isprintable() or re.match(r"[A-Za-z]:", path):
            raise FormatError(
                self.listing.label,
                f"it names the file {quoted(path)}, which is outside its folder. Restore it with "
                "Orbax and save it again.",
            )
        try:
            self._opened[path] = self.listing.open(path).source
        except MissingFileError:
            return
