"""What a target path means, and replacing what is there without ever leaving a mix."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loadstone._errors import FormatError, LoadstoneError, UsageError
from loadstone._filesets import hub_index
from loadstone._filesets.search import INDEX
from loadstone._formats import table
from loadstone._formats.reading import Input
from loadstone._formats.writing import Writer
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._storage.folders import LocalFolder
from loadstone._storage.staging import Staging, link_or_copy

PathLike = str | os.PathLike[str]


class UnknownTargetError(FormatError, ValueError):
    """The target's name does not say what to write."""


@dataclass(frozen=True)
class Target:
    label: str
    folder: str
    name: str
    """Of the single file. Shards and their index are named after it."""
    writer: Writer
    is_folder: bool

    @property
    def index(self) -> str:
        return self.name + INDEX

    def shard(self, number: int, count: int) -> str:
        stem, suffix = os.path.splitext(self.name)
        return f"{stem}-{number:05}-of-{count:05}{suffix}"

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def parse_target(target: PathLike) -> Target:
    if not isinstance(target, str | os.PathLike):
        raise TypeError(f"a target is a path, not {type(target).__name__}")
    path = os.path.expanduser(os.fsdecode(target))
    if not path or "\0" in path or re.match(r"[A-Za-z][\w+.-]+://", path):
        raise UsageError("the target must be a local path. Write it there, and upload it after.")
    folder, name = os.path.split(path)
    if os.path.isdir(path) or "." not in name:
        if os.path.lexists(path) and not os.path.isdir(path):
            raise UnknownTargetError(
                path, "a name with no suffix means a folder, but this is a file. Choose another."
            )
        return Target(path, path, "model.safetensors", table.writer_for(".safetensors"), True)
    suffix = os.path.splitext(name)[1].lower()
    if suffix not in table.WRITERS:
        raise UnknownTargetError(
            path,
            f"the suffix {suffix or name!r} names no format that loadstone writes. End the name "
            f"with one of {', '.join(table.WRITERS)}, or with / for a folder.",
        )
    return Target(path, folder, name, table.writer_for(suffix), False)


def commit(
    target: Target,
    staging: Staging,
    files: Sequence[str],
    index: Callable[[Sequence[str]], bytes] | None,
) -> None:
    """Publish the staged files. `index` renders the index for shards of the given names.

    Readers look at the index first, so writing or removing it is what switches between sets.
    """
    old = _listed(target)
    if index is None:
        staging.publish(target.name)
        obsolete = old
    else:
        if not set(old).isdisjoint(files):
            _bridge(target, staging, files, index)
        _switch(target, staging, files, files, index)
        obsolete = [target.name, *old[1:]]
    staging.sync()
    obsolete += [name for name in os.listdir(staging.folder) if _is_bridge(target, name)]
    for name in obsolete:
        if name not in files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target.path(name))
            if name == target.index:
                staging.sync()


def _switch(
    target: Target,
    staging: Staging,
    staged: Sequence[str],
    names: Sequence[str],
    index: Callable[[Sequence[str]], bytes],
) -> None:
    staging.write(target.index, index(names))
    for file, name in zip(staged, names, strict=True):
        staging.publish(file, name)
    staging.sync()
    staging.publish(target.index)
    staging.sync()


def _bridge(
    target: Target, staging: Staging, files: Sequence[str], index: Callable[[Sequence[str]], bytes]
) -> None:
    """Switch to the new set under passing names, which frees the names that both sets use."""
    token = os.urandom(4).hex()
    names = [f".{name}.{token}.new" for name in files]
    for file, name in zip(files, names, strict=True):
        link_or_copy(staging.path(file), staging.path(name))
    _switch(target, staging, names, names, index)


def _shard_pattern(target: Target) -> str:
    stem, suffix = map(re.escape, os.path.splitext(target.name))
    return rf"{stem}-\d+-of-\d+{suffix}"


def _is_bridge(target: Target, name: str) -> bool:
    return re.fullmatch(rf"\.{_shard_pattern(target)}\.[0-9a-f]{{8}}\.new", name) is not None


def _listed(target: Target) -> list[str]:
    """The index being replaced, and those of its shards that are named after the target."""
    folder = LocalFolder(target.folder)
    if not folder.has(target.index):
        return []
    names: set[str] = set()
    with contextlib.suppress(LoadstoneError), contextlib.closing(folder.open(target.index)) as root:
        index = hub_index.parse_index(
            Input(root, target.index, folder, LimitUsage(DEFAULT_LIMITS), [])
        )
        names.update(index["weight_map"].values() if index else ())
    return [target.index, *sorted(n for n in names if re.fullmatch(_shard_pattern(target), n))]
