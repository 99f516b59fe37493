"""A remote folder whose files are downloaded as they are opened."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from loadstone._errors import SourceError
from loadstone._storage.base import Root
from loadstone._storage.durable import link_or_copy, sync_folder
from loadstone._storage.file import File
from loadstone._storage.folders import Folder
from loadstone._storage.remote.base import RemoteFile, RemoteFolder
from loadstone._storage.remote.cache import CacheEntry
from loadstone._storage.remote.cache_paths import digest, safe_path, writing_to
from loadstone._storage.remote.parallel import for_each


class Copy(NamedTuple):
    entry: CacheEntry
    version: str
    original: Root


class Mirror(Folder):
    """Reading a checkpoint's index through it fetches just the files of that checkpoint."""

    def __init__(self, remote: RemoteFolder, *, refresh: bool, progress: bool) -> None:
        super().__init__(remote.label)
        self._remote, self._refresh, self._progress = remote, refresh, progress
        self._prefix = ""
        self.copies: dict[str, Copy] = {}
        """By their names in the outermost mirror, which shares this with those inside it."""

    def describe(self, name: str) -> str:
        return self._remote.describe(name)

    def names(self) -> list[str]:
        return self._remote.names()

    def has(self, name: str) -> bool:
        return self._prefix + name in self.copies or self._remote.has(name)

    def child(self, name: str) -> Mirror | None:
        remote = self._remote.child(name)
        if remote is None:
            return None
        inner = Mirror(remote, refresh=self._refresh, progress=self._progress)
        inner._prefix, inner.copies = f"{self._prefix}{name}/", self.copies
        return inner

    def open(self, name: str) -> File:
        return self.download(name).entry.open(self.describe(name))

    def download(self, name: str, sha256: str | None = None) -> Copy:
        if self._prefix + name not in self.copies:
            entry = CacheEntry.of(self._remote.identity, name)
            with contextlib.closing(self._remote.stream(name)) as file:
                version = entry.update(
                    file,
                    sha256=sha256,
                    refresh=self._refresh,
                    progress=self._progress,
                    content_id=self._remote.content_id(name),
                )
            self.copies[self._prefix + name] = Copy(entry, version, file)
        return self.copies[self._prefix + name]

    def gather(self, root: Path, given: str) -> Path:
        """A folder in the cache with just the files that were opened. It never changes."""
        # Downloads take long enough for an upload to come between two of them.
        originals = [copy.original for copy in self.copies.values()]
        for_each(RemoteFile.require_unchanged, (f for f in originals if isinstance(f, RemoteFile)))
        versions = repr(sorted((name, copy.version) for name, copy in self.copies.items()))
        checkpoint = digest(f"{self._remote.identity} {given}")[:16]
        folder = root / "sets" / f"{checkpoint}-{digest(versions)[:16]}"
        with writing_to(root):
            if not folder.exists():
                self._create(folder)
            for name, copy in self.copies.items():  # mend what was deleted, edited or refreshed
                path = folder / safe_path(name)
                if self._refresh or not _is_same(path, copy.entry.path):
                    _link(copy, path)
        return folder

    def _create(self, folder: Path) -> None:
        draft = folder.with_name(f".{os.urandom(8).hex()}")
        try:
            for name, copy in self.copies.items():
                _link(copy, draft / safe_path(name))
            sync_folder(str(draft))
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # if it does, another process has made the same
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_same(path: Path, original: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        ours, theirs = path.stat(), original.stat()
        return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)
    return False


def _link(copy: Copy, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        link_or_copy(str(copy.entry.path), str(draft))
        if not copy.entry.holds(copy.version):
            raise SourceError(copy.original.label, "it changed during the download. Try again.")
        if not draft.samefile(copy.entry.path):
            shutil.copystat(copy.entry.path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
