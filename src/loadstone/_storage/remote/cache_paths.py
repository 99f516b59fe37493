"""Where things lie in the download cache.

    files/<folder>/<name>   the newest copy of each file
    sets/<set>-<versions>/  links to the files of one version of a checkpoint that has several
    work/<file>/            a file's lock, its partial downloads, and the receipt for its copy
    work/<url>.json         what `fetch` returned for a URL

What stands in <> is a hash, so no password or signature is written to disk. Locks only save
downloads: every change is the rename of something whole, so the cache is right without them.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadstone._errors import LoadstoneError, io_error

_LONGEST_NAME = 240  # most disks take 255 bytes


def cache_root() -> Path:
    import platformdirs

    chosen = os.environ.get("LOADSTONE_CACHE")
    chosen = chosen or platformdirs.user_cache_dir("loadstone", appauthor=False, opinion=False)
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def safe_path(name: str) -> Path:
    """A name from a server, as one that stays in its folder and that every disk can hold."""
    return Path(*map(_safe_part, name.split("/")))


def _safe_part(part: str) -> str:
    safe = re.sub(r'[\\:*?"<>|\0-\x1f\ud800-\udfff]', "_", part)
    if safe == part and part.strip(". ") and len(part.encode()) <= _LONGEST_NAME:
        return part
    return f"{digest(part)}-{safe[-40:]}".rstrip(". ")


def note_path(root: Path, key: str) -> Path:
    return root / "work" / f"{digest(key)}.json"


def read_note(path: Path) -> dict[str, Any]:
    """Empty if it is absent or damaged: all that a note says can be found out again."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(note := json.loads(path.read_bytes()), dict):
            return note
    return {}


def write_note(path: Path, note: dict[str, Any]) -> None:
    if read_note(path) != note:  # so that a cache that is up to date may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
        draft.write_text(json.dumps(note))
        os.replace(draft, path)


@contextlib.contextmanager
def writing_to(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, LoadstoneError):
            raise
        raise io_error(str(root), "write to the cache (LOADSTONE_CACHE)", error) from error
