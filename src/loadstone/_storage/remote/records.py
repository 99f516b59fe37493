"""What `fetch` returned for each URL, so that the URL opens when its server is out of reach."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from loadstone._storage.remote.cache import CacheEntry
from loadstone._storage.remote.cache_paths import (
    cache_root,
    note_path,
    read_note,
    safe_path,
    write_note,
    writing_to,
)
from loadstone._storage.remote.endpoints import endpoint_settings


class FetchRecord:
    def __init__(self, url: str) -> None:
        self.root = cache_root()
        self._url, self._settings = url, endpoint_settings(url)

    def _note(self, url: str) -> Path:
        return note_path(self.root, " ".join(["url", url, *self._settings]))

    def write(self, path: Path, files: Iterable[Path]) -> None:
        """Record the result, and remove the older version of the same set."""
        note = self._note(_plain(self._url))
        before = Path(read_note(note).get("path", "")).parts[:2]
        now = path.relative_to(self.root).parts[:2]
        with writing_to(self.root):
            sizes = {os.path.relpath(file, self.root): file.stat().st_size for file in files}
            write_note(note, {"path": os.path.relpath(path, self.root), "sizes": sizes})
        if before != now and before[:1] == now[:1] == ("sets",) and len(before) == 2:
            if before[1].partition("-")[0] == now[1].partition("-")[0]:
                # Out of sight first, so that no reader finds a part of it.
                doomed = self.root / "sets" / f".{os.urandom(8).hex()}"
                with contextlib.suppress(OSError):
                    self.root.joinpath(*before).rename(doomed)
                shutil.rmtree(doomed, ignore_errors=True)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._note(_plain(self._url)).unlink()

    def find(self) -> Path | None:
        """The copy of what the URL names, whether it was fetched itself or with its folder."""
        if found := self._result(_plain(self._url)) or self._result(self._url):
            return found
        address, mark, query = _plain(self._url).partition("?")
        names: list[str] = []
        while "/" in address.partition("://")[2]:
            address, _, name = address.rpartition("/")
            names.insert(0, unquote(name) if address.startswith("http") else name)
            if folder := self._result(address + mark + query):
                inside = folder / safe_path("/".join(names))
                return inside if folder.is_dir() and inside.exists() else None
        return None

    def _result(self, url: str) -> Path | None:
        """What a fetch of just that URL returned, if it is all still there."""
        note = read_note(self._note(url))
        with contextlib.suppress(OSError, KeyError, TypeError, AttributeError):
            sizes: dict[str, int] = note["sizes"]
            if any((self.root / name).stat().st_size != size for name, size in sizes.items()):
                return None
            # Release 0.1 left a set among the single files, where some may since have been renewed.
            loose = [Path(*Path(name).parts[1:]) for name in sizes if name.startswith("files")]
            if len(loose) > 1 and any(CacheEntry(place).has_receipt() for place in loose):
                return None
            return self.root / str(note["path"])
        return None


def _plain(url: str) -> str:
    """One spelling for the URLs that mean the same."""
    address, mark, query = url.strip().partition("?")
    if address.startswith("hf://"):
        address = re.sub(r"@main(?=/|$)", "", address.replace("hf://models/", "hf://"), count=1)
    return address.rstrip("/") + mark + query
