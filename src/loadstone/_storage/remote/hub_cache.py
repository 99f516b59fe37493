"""What the cache of huggingface_hub knows of a repository."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants


class Snapshot(NamedTuple):
    commit: str
    present: frozenset[str]
    """The files that are in the cache."""
    listed: frozenset[str] | None
    """All the files of the commit, if the cache has a record of them."""


def find_snapshot(kind: str, repo_id: str, revision: str) -> Snapshot | None:
    folder = Path(constants.HF_HUB_CACHE, f"{kind}s--{repo_id.replace('/', '--')}")
    commit = revision
    with contextlib.suppress(OSError, ValueError):
        commit = (folder / "refs" / revision).read_text().strip()
    path = folder / "snapshots" / commit
    present = frozenset(f.relative_to(path).as_posix() for f in path.rglob("*") if f.is_file())
    if not commit or not present:
        return None
    listed = None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        tree = json.loads((folder / "trees" / f"{commit}.json").read_bytes())
        listed = present | frozenset(tree["files"])
    return Snapshot(commit, present, listed)
