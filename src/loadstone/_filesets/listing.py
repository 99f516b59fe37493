"""What a file set is given: a folder that is being opened."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from loadstone._formats.reading import Input
from loadstone._lazy import cached_property
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory
from loadstone._trees.contents import Contents


class Listing:
    """A folder's names, and the way to open its files so that the checkpoint closes them."""

    def __init__(self, folder: Folder, usage: LimitUsage, roots: list[Root], verify: bool) -> None:
        self.folder, self.label = folder, folder.label
        self.usage, self.limits = usage, usage.limits
        self.roots, self.verify = roots, verify
        self.small_files: dict[str, bytes] = {}
        """Those that have been read whole."""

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
        if name not in self.small_files:
            file = self.open(name)
            with contextlib.closing(file.source.root):
                self.small_files[name] = file.header(0, file.source.size, "it")
        return parse_json(self.small_files[name], self.folder.describe(name), self.limits)


class Assembled(NamedTuple):
    contents: Contents
    label: str
    """The file or folder that was read, as messages call it."""
    model_folder: Listing | None = None
    """Where the config and tokenizer are, unless a lone file was named."""
    name: str = ""
    """The file that was read, or that led to the others."""
    components: Mapping[str, Assembled] = MappingProxyType({})
    """The subfolders that are part of the model, by their paths."""


def parse_json(data: bytes, label: str, limits: Limits) -> Any:
    """A file that a person may have edited, held to the limits."""
    root = Memory(data)
    root.label = label
    file = Input(root, label, Folder(label), LimitUsage(limits), [])
    return file.json(file.text("it"), "it")


@contextlib.contextmanager
def looking_into(folder: Folder) -> Iterator[Listing]:
    """A listing that no checkpoint owns: what it opens is closed with the block."""
    listing = Listing(folder, LimitUsage(DEFAULT_LIMITS), [], True)
    try:
        yield listing
    finally:
        for root in listing.roots:
            root.close()
