"""The cached copy of one remote file."""

from __future__ import annotations

import os
from pathlib import Path

from loadstone._errors import warn
from loadstone._lazy import cached_property
from loadstone._storage.base import Root
from loadstone._storage.durable import link_or_copy, sync_folder
from loadstone._storage.file import File
from loadstone._storage.remote.base import PINNED, RemoteFile
from loadstone._storage.remote.cache_paths import (
    cache_root,
    digest,
    note_path,
    read_note,
    safe_path,
    write_note,
    writing_to,
)
from loadstone._storage.remote.downloads import (
    download,
    partial_file,
    require_sha256,
    sha256_of,
    taking_turns,
)


class CacheEntry:
    """A copy's receipt is an empty file, named for the version and for the copy's size and time.

    It is written first and vouches for no other copy, so writers cannot mislabel each other's.
    """

    def __init__(self, place: Path) -> None:
        self.place = place
        """Below the cache's `files`."""

    @classmethod
    def of(cls, folder_identity: str, name: str) -> CacheEntry:
        return cls(digest(folder_identity) / safe_path(name))

    @cached_property
    def root(self) -> Path:
        return cache_root()

    @property
    def path(self) -> Path:
        return self.root / "files" / self.place

    @property
    def _work(self) -> Path:
        return self.root / "work" / digest(str(self.place))

    def _receipt(self, version: str, copy: Path) -> Path:
        status = copy.stat()
        return self._work / f"{version}-{status.st_size}-{status.st_mtime_ns}.receipt"

    def has_receipt(self) -> bool:
        return any(self._work.glob("*.receipt"))

    def holds(self, version: str) -> bool:
        """Whether the copy is whole, and of that version."""
        try:
            if self._receipt(version, self.path).exists():
                return True
            # Release 0.1 kept a note in place of a receipt.
            noted = read_note(note_path(self.root, str(self.place))).get("whole")
            return noted == [version, self.path.stat().st_size] and not self.has_receipt()
        except OSError:
            return False

    def update(
        self,
        file: Root,
        *,
        sha256: str | None = None,
        refresh: bool = False,
        progress: bool = False,
        content_id: str | None = None,
    ) -> str:
        """Download the file unless the copy is known to be the same. Returns the copy's version."""
        stated = file.version if isinstance(file, RemoteFile) else PINNED
        if stated and isinstance(file, RemoteFile) and file.encoded:
            stated += " decoded"
        version = digest(stated) if stated else sha256

        def is_current() -> bool:
            if refresh or not version or not self.holds(version):
                return False
            return not sha256 or sha256_of(self.path) == sha256

        with writing_to(self.root):
            if version and is_current():
                return version
            self._work.mkdir(parents=True, exist_ok=True)
            with taking_turns(self._work):
                if version and is_current():  # another process was first
                    return version
                with partial_file(self._work, version) as part:
                    twin = None if refresh or sha256 else self._twin(content_id)
                    found = _fill(part, twin or file, sha256, summed=not version, progress=progress)
                    # Where the server shows no version, the content stands for one.
                    version = version or found
                    if not is_current():  # or another node was, and readers may have its copy open
                        self._commit(part, version)
            if content_id:
                note = {"place": str(self.place), "version": version}
                write_note(note_path(self.root, f"content {content_id}"), note)
        return version

    def _twin(self, content_id: str | None) -> Path | None:
        """A copy of the same bytes that came from another commit."""
        note = read_note(note_path(self.root, f"content {content_id}")) if content_id else {}
        other = CacheEntry(Path(note.get("place", "")))
        return other.path if note and other.holds(note.get("version", "")) else None

    def _commit(self, part: Path, version: str) -> None:
        receipt = self._receipt(version, part)
        for other in self._work.glob("*.receipt"):
            if not other.name.startswith(version):  # on a coarse clock, it might fit the new copy
                other.unlink(missing_ok=True)
        receipt.touch()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        os.replace(part, self.path)
        sync_folder(str(self.path.parent))

    def open(self, label: str) -> File:
        copy = File(str(self.path))
        copy.label = label
        return copy


def _fill(
    part: Path, source: Root | Path, sha256: str | None, *, summed: bool, progress: bool
) -> str:
    """Make the part whole. Returns its SHA-256 if one is to be checked, or `summed` asks for it."""
    if isinstance(source, RemoteFile):
        resumed = part.exists()
        found = download(part, source, summed=summed or bool(sha256), progress=progress)
        if resumed and sha256 and found != sha256:  # the fault may lie in the earlier part
            part.unlink()
            found = download(part, source, summed=True, progress=progress)
    else:
        part.unlink(missing_ok=True)
        link_or_copy(source.path if isinstance(source, File) else str(source), str(part))
        found = sha256_of(part) if sha256 else ""
    if sha256 and found != sha256:
        part.unlink()
        require_sha256(source.label if isinstance(source, Root) else str(source), found, sha256)
    return found


def copy_for_reading(entry: CacheEntry, file: RemoteFile) -> File:
    """A local stand-in for a file that cannot be read in parts."""
    if not file.encoded and not file.session.warned:
        file.session.warned = True
        warn(
            f"{file.label}: the server does not serve byte ranges, so whole files are fetched "
            "into the cache."
        )
    version = entry.update(file, progress=True)
    copy = entry.open(file.label)
    if not entry.holds(version):  # another process has brought a newer one
        copy.close()
        raise file.changed()
    return copy
