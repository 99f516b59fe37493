"""Changing several files of a folder at one instant, for every program that reads it.

The writer's hidden folder holds `new/`, and `old/` with a second name for each file that changes.

1. Each name that changes becomes a symbolic link through `current`, which leads to `old/`.
2. One rename makes `current` lead to `new/`. That is the commit.
3. Each link is replaced by the file behind it, or removed if there is none.

So the folder reads as all old or all new, wherever the writer is killed. Step 3 is also the repair
for that. Without symbolic links the names are absent between steps 1 and 3, and without hard links
during step 1. Loadstone's readers then wait, or make the repair.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from loadstone._storage.durable import sync_folder

NEW, _OLD, _CURRENT, _NEXT, _LINK, _JOURNAL = "new", "old", "current", "next", "link", "names.json"
_GAP = "gap"  # a marker, made before any name can be absent from the folder


def switch(staging: Path, names: Sequence[str]) -> None:
    """Give each name its file in `new/`, or none. Those that readers look for first come last."""
    folder = staging.parent
    has_links = _make_pointers(staging)
    for name in names:
        (staging / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
    _sync_parents(staging / NEW, names)
    _write_journal(staging, names)
    try:
        for name in reversed(names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _keep_old(staging, name, in_place=has_links)
        _sync_parents(staging / _OLD, names)
        for name in names if has_links else ():
            target = os.path.relpath(staging / _CURRENT / name, (folder / name).parent)
            os.symlink(target, staging / _LINK)
            os.replace(staging / _LINK, folder / name)
        _sync_parents(folder, names)
        os.replace(staging / _NEXT, staging / _CURRENT)
        sync_folder(str(staging))
    finally:
        finish(staging)


def is_under_way(staging: Path) -> bool:
    """Whether the folder around this one depends on it."""
    return (staging / _JOURNAL).exists()


def finish(staging: Path) -> None:
    """Put the files of the side that counts in their places. It may be run again."""
    folder = staging.parent
    side = staging / (_OLD if os.path.lexists(staging / _NEXT) else NEW)
    listed = json.loads((staging / _JOURNAL).read_bytes())
    names = [name for name in listed if _is_inside(folder, name) and _is_inside(side, name)]
    for name in names:
        path = folder / name
        is_ours = path.is_symlink() and staging.name in os.readlink(path)
        if os.path.lexists(side / name) and (is_ours or not os.path.lexists(path)):
            os.replace(side / name, path)
        elif is_ours:
            path.unlink()
    _sync_parents(folder, names)
    (staging / _JOURNAL).unlink()
    for name in names if side.name == _OLD else ():
        with contextlib.suppress(OSError):  # a subfolder that was made for nothing
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


def _is_inside(top: Path, name: str) -> bool:
    """A journal may have come with a folder from a stranger."""
    path = top / name
    is_direct = Path(os.path.realpath(path.parent)) == path.parent
    return is_direct and path.is_relative_to(top) and path.name != ".."


def has_gap(staging: Path) -> bool:
    """Whether files are absent from the folder around this one until the switch is finished."""
    return is_under_way(staging) and (staging / _GAP).exists()


def _mark_gap(staging: Path) -> None:
    if not (staging / _GAP).exists():
        (staging / _GAP).touch()
        sync_folder(str(staging))


def _make_pointers(staging: Path) -> bool:
    """False where there are no symbolic links. `next` is then a plain marker."""
    if os.name == "posix":  # Windows cannot rename one link to a folder over another
        with contextlib.suppress(OSError, AttributeError):
            os.symlink(_OLD, staging / _CURRENT)
            os.symlink(NEW, staging / _NEXT)
            return True
    (staging / _NEXT).touch()
    _mark_gap(staging)
    return False


def _write_journal(staging: Path, names: Sequence[str]) -> None:
    draft = staging / f"{_JOURNAL}.draft"
    with open(draft, "w", encoding="ascii") as file:
        json.dump(list(names), file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, staging / _JOURNAL)
    sync_folder(str(staging))
    sync_folder(str(staging.parent))


def _keep_old(staging: Path, name: str, *, in_place: bool) -> None:
    path, kept = staging.parent / name, staging / _OLD / name
    if not os.path.lexists(path):
        return
    if in_place and path.is_symlink():
        os.symlink(os.path.realpath(path), kept)
        return
    if in_place:
        with contextlib.suppress(OSError, AttributeError):  # no hard links, or another user's file
            os.link(path, kept)
            return
    _mark_gap(staging)
    os.replace(path, kept)


def _sync_parents(top: Path, names: Iterable[str]) -> None:
    for parent in {parent for name in names for parent in Path(name).parents}:
        if (top / parent).is_dir():
            sync_folder(str(top / parent))
