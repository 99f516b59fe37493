"""Folders, through which a format reaches the files that belong with the one it reads."""

from __future__ import annotations

import os

from loadstone._errors import MissingFileError, io_error
from loadstone._storage.base import Root
from loadstone._storage.file import File


class Folder:
    """Files by relative name, with '/' between its parts. This one is empty."""

    def __init__(self, label: str) -> None:
        self.label = label

    def describe(self, name: str) -> str:
        """That entry, as messages call it."""
        return name

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted; none where they cannot be listed."""
        return []

    def has(self, name: str) -> bool:
        """Whether there is a file of that name."""
        return False

    def child(self, name: str) -> Folder | None:
        """The folder of that name, if there is one."""
        return None

    def open(self, name: str) -> Root:
        raise MissingFileError(
            self.label, f"it needs the file {name!r} beside it. Open it by its path instead."
        )

    def close(self) -> None:
        """Release what looking into it took. Files that were opened stay usable."""


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        super().__init__(path or os.curdir)
        self.path = path

    def describe(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.label))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise io_error(self.label, "list it", error) from error

    def has(self, name: str) -> bool:
        path = self.describe(name)
        return os.path.exists(path) and not os.path.isdir(path)

    def child(self, name: str) -> Folder | None:
        path = self.describe(name)
        return LocalFolder(path) if os.path.isdir(path) else None

    def open(self, name: str) -> Root:
        return File(self.describe(name))
