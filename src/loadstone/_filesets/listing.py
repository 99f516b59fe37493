"""What a file set is given: a folder that is being opened."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from loadstone._formats.reading import Input
from loadstone._limits import LimitUsage
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder


class Listing:
    """A folder's names, and the way to open its files so that the checkpoint closes them."""

    def __init__(self, folder: Folder, usage: LimitUsage, roots: list[Root], verify: bool) -> None:
        self.folder, self.label = folder, folder.label
        self.usage, self.limits = usage, usage.limits
        self.roots, self.verify = roots, verify

    @cached_property
    def names(self) -> list[str]:
        """The files and folders directly inside, sorted. A plain web server gives none."""
        return self.folder.names()

    def has(self, name: str) -> bool:
        """Whether there is a file of that name. In a remote folder this may be a request."""
        return self.folder.has(name)

    def child(self, name: str) -> Listing | None:
        """The folder of that name, if there is one."""
        folder = self.folder.child(name)
        return self.at(folder) if folder else None

    def at(self, folder: Folder) -> Listing:
        """Another folder that is part of the same checkpoint."""
        return Listing(folder, self.usage, self.roots, self.verify)

    def open(self, name: str, *, own_limits: bool = False) -> Input:
        """With `own_limits`, the file has the whole of each limit, as each of many ranks needs."""
        return self.adopt(self.folder.open(name), name, own_limits=own_limits)

    def adopt(self, root: Root, name: str, *, own_limits: bool = False) -> Input:
        root.verify = self.verify
        self.roots.append(root)
        usage = self.usage.for_part() if own_limits else self.usage
        return Input(root, name, self.folder, usage, self.roots)

    def json(self, name: str) -> Any:
        file = self.open(name)
        return file.json(file.text("it"), "it")
