"""Folders, through which a format reaches the files that belong with the one it reads."""

from __future__ import annotations

import errno
import os
import re
import stat

from loadstone._errors import FormatError, MissingFileError, SourceError, io_error
from loadstone._storage.base import Root
from loadstone._storage.file import File
from loadstone._text import quoted

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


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

    def version(self, name: str) -> str | None:
        """What changes whenever that file does. None if there is no such file."""
        return None

    def child(self, name: str) -> Folder | None:
        """The folder of that name, if there is one."""
        return None

    def open(self, name: str) -> Root:
        raise MissingFileError(
            self.label, f"it needs the file {name!r} beside it. Open it by its path instead."
        )

    def leads_outside(self, name: str) -> str | None:
        """Where that file really is, if a link puts it outside the folder."""
        return None

    def close(self) -> None:
        """Release what looking into it took. Files that were opened stay usable."""


class LocalFolder(Folder):
    def __init__(self, path: str, parent: LocalFolder | None = None) -> None:
        super().__init__(path or os.curdir)
        self.path = path
        self._start: str = parent._start if parent else "" if os.path.isabs(path) else os.getcwd()
        self._top: str = parent._top if parent else os.path.join(self._start, path)

    def describe(self, name: str) -> str:
        return os.path.join(self.path, name)

    def locate(self, name: str) -> str:
        """That entry's path, which stays right if the working directory changes."""
        return os.path.join(self._start, self.describe(name))

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.locate("")))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise io_error(self.label, "list it", error) from error

    def _mode(self, name: str) -> int:
        """0 if there is no such entry. Not being able to tell is an error."""
        try:
            return os.stat(self.locate(name)).st_mode
        except OSError as error:
            if error.errno in _ABSENT:
                return 0
            raise io_error(self.describe(name), "look at it", error) from error

    def has(self, name: str) -> bool:
        mode = self._mode(name)
        return bool(mode) and not stat.S_ISDIR(mode)

    def version(self, name: str) -> str | None:
        if not self.has(name):
            return None
        try:
            status = os.stat(self.locate(name))
        except OSError as error:
            raise io_error(self.describe(name), "look at it", error) from error
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def child(self, name: str) -> Folder | None:
        return type(self)(self.describe(name), self) if stat.S_ISDIR(self._mode(name)) else None

    def open(self, name: str) -> Root:
        try:
            file = File(self.locate(name))
        except SourceError as error:
            raise type(error)(self.describe(name), error._cause) from error.__cause__
        file.label = self.describe(name)
        return file

    def leads_outside(self, name: str) -> str | None:
        from pathlib import Path

        real, top = Path(os.path.realpath(self.locate(name))), Path(os.path.realpath(self._top))
        # In the Hub's cache, each file of a snapshot is a link into the repository's blobs.
        blobs = [parent.with_name("blobs") for parent in top.parents if parent.name == "snapshots"]
        return None if real.is_relative_to(top) or real.parent in blobs else str(real)


def require_inside(name: str, label: str) -> str:
    """A name that the file `label` gives, with '/' between its parts, if it stays in the folder."""
    parts = re.split(r"[/\\]", name)
    if not parts[0] or ".." in parts or "\0" in name or re.match(r"[A-Za-z]:", name):
        raise FormatError(
            label,
            f"it names the file {quoted(name)}, which is outside its folder. Move that file into "
            "the folder and correct the name.",
        )
    return "/".join(part for part in parts if part not in (".", ""))
