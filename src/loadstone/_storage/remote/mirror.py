"""A remote folder whose files are downloaded as they are opened."""

from __future__ import annotations

import contextlib
from pathlib import Path

from loadstone._storage.file import File
from loadstone._storage.folders import Folder
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.cache import Cache


class Mirror(Folder):
    """Reading a checkpoint's index through it fetches just the files of that checkpoint."""

    def __init__(self, remote: RemoteFolder, *, refresh: bool, progress: bool) -> None:
        super().__init__(remote.label)
        self._remote, self._refresh = remote, refresh
        self.cache = Cache(remote, progress=progress)
        self.paths: dict[str, Path] = {}

    def describe(self, name: str) -> str:
        return self._remote.describe(name)

    def names(self) -> list[str]:
        return self._remote.names()

    def has(self, name: str) -> bool:
        return name in self.paths or self._remote.has(name)

    def child(self, name: str) -> Folder | None:
        return self._remote.child(name)

    def open(self, name: str, sha256: str | None = None) -> File:
        if name in self.paths:
            copy = File(str(self.paths[name]))
            copy.label = self.describe(name)
            return copy
        with contextlib.closing(self._remote.stream(name)) as file:
            copy = self.cache.keep(name, file, sha256=sha256, refresh=self._refresh)
        self.paths[name] = self.cache.path(name)
        return copy
