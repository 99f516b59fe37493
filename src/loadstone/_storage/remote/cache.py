"""The download cache.

    files/<folder>/<name>   whole files, side by side as on the server
    work/<file>.part        a download under way or broken off
    work/<file>.json        the versions of those two
    work/<file>.lock        held by the process that downloads

<folder> and <file> are hashes, so no password or signature is written to disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadstone._errors import DamagedError, LoadstoneError, io_error
from loadstone._progress import progress_bar
from loadstone._storage.base import Root
from loadstone._storage.descriptors import Descriptor
from loadstone._storage.file import File
from loadstone._storage.remote.base import RemoteFile, RemoteFolder
from loadstone._storage.staging import link_or_copy, sync_folder, try_lock


def cache_folder() -> Path:
    if chosen := os.environ.get("LOADSTONE_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(base)), "loadstone")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _safe(part: str) -> str:
    """A name from a server, as one that stays in its folder and that every disk can hold."""
    safe = re.sub(r'[\\:*?"<>|\0-\x1f\ud800-\udfff]', "_", part)
    if safe == part and part.strip(". ") and len(part.encode()) <= 240:
        return part
    return f"{_hash(part)}-{safe[-40:]}".rstrip(". ")


def sha256_of(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_sha256(label: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise DamagedError(
            label, f"its SHA-256 is {found}, but should be {wanted}. Check the source and the sum."
        )


class Slot:
    """The working files of one download, and a note that is replaced atomically."""

    def __init__(self, key: str) -> None:
        self.root = cache_folder()
        self._stem = self.root / "work" / _hash(key)
        self.part = self._stem.with_suffix(".part")

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(note := json.loads(self._stem.with_suffix(".json").read_bytes()), dict):
                return note
        return {}

    def write(self, **note: Any) -> None:
        draft = self._stem.with_suffix(".draft")
        draft.write_text(json.dumps(note))
        os.replace(draft, self._stem.with_suffix(".json"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other holder. The system frees the lock of a process that is killed."""
        try:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(Descriptor(f"{self._stem}.lock", "a")) as lock:
                while (held := try_lock(lock)) is False:
                    time.sleep(0.05)
                if held is None:  # no locks on this disk, so share no partial file
                    self.part = self._stem.with_suffix(f".{os.urandom(8).hex()}.part")
                yield
        except OSError as error:
            if isinstance(error, LoadstoneError):
                raise
            raise io_error(str(self.root), "write to the cache (LOADSTONE_CACHE)", error) from error


class Cache:
    """The local copy of one remote folder."""

    def __init__(self, folder: RemoteFolder, *, progress: bool) -> None:
        self.folder = cache_folder() / "files" / _hash(folder.identity)
        self._progress = progress

    def path(self, name: str) -> Path:
        return self.folder.joinpath(*map(_safe, name.split("/")))

    def keep(
        self, name: str, file: Root, *, sha256: str | None = None, refresh: bool = False
    ) -> File:
        """The copy of a file, downloaded unless it is known to be of this version."""
        path = self.path(name)
        slot = Slot(str(path.relative_to(self.folder.parent)))
        version = file.version if isinstance(file, RemoteFile) else "pinned"
        version = version and _hash(version)
        with slot.locked():
            note = slot.read()
            whole = path.is_file() and note.get("whole") == [version, path.stat().st_size]
            if refresh or not (whole and version) or (sha256 and sha256_of(path) != sha256):
                if note.get("part") != version or not (version or sha256):
                    slot.part.unlink(missing_ok=True)
                slot.write(whole=note.get("whole"), part=version)
                self._fill(slot.part, file, sha256)
                slot.write()
                path.parent.mkdir(parents=True, exist_ok=True)
                os.replace(slot.part, path)
                sync_folder(str(path.parent))
                slot.write(whole=[version, path.stat().st_size])
            copy = File(str(path))
        copy.label = file.label
        return copy

    def _fill(self, part: Path, file: Root, sha256: str | None) -> None:
        if isinstance(file, File):  # in the Hub's cache already
            part.unlink(missing_ok=True)
            link_or_copy(file.path, str(part))
            found = sha256_of(part) if sha256 else ""
        else:
            assert isinstance(file, RemoteFile)
            resumed = part.exists()
            found = self._download(part, file, summed=bool(sha256))
            if resumed and sha256 and found != sha256:  # the fault may lie in the earlier part
                part.unlink()
                found = self._download(part, file, summed=True)
        if sha256 and found != sha256:
            part.unlink()
            require_sha256(file.label, found, sha256)

    def _download(self, part: Path, file: RemoteFile, *, summed: bool) -> str:
        """Append what is missing, and return the SHA-256 of the whole if it is wanted."""
        size = file.size if file.sized else None
        # Shards open on several threads, whose bars would overwrite one another.
        shown = self._progress and threading.current_thread() is threading.main_thread()
        with (
            open(part, "a+b") as out,
            progress_bar(shown, file.label.rpartition("/")[2], size) as advance,
        ):
            if size is None or out.seek(0, os.SEEK_END) > size:
                out.truncate(0)
            out.seek(0)
            digest = hashlib.file_digest(out, "sha256") if summed else hashlib.sha256()
            have = out.seek(0, os.SEEK_END)
            if advance:
                advance(have)
            with contextlib.closing(file.stream(have, size)) as chunks:
                for chunk in chunks:
                    out.write(chunk)
                    out.flush()
                    if summed:
                        digest.update(chunk)
                    if advance:
                        advance(len(chunk))
            file.confirm()
            os.fsync(out.fileno())
        return digest.hexdigest()
