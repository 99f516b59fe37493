"""Which files in a target folder a save makes obsolete."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable

from loadstone._errors import DamagedError, FormatError, LimitError, MissingFileError
from loadstone._filesets import hub_index
from loadstone._filesets.hub_names import INDEX, parse_shard
from loadstone._formats.reading import Input
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._storage.folders import Folder


def rest_of_set(folder: Folder, name: str, ours: Collection[str]) -> list[str]:
    """The files of the checkpoint of that name that `ours` do not replace, the index first.

    A single file and the shards that are named after it count as one checkpoint.
    """
    parent, slash, base = name.rpartition("/")
    inner = folder.child(parent) if parent else folder
    if inner is None:
        return []
    found = [file for file in (base + INDEX, base) if inner.has(file)]
    if base + INDEX in found:
        shards = _listed_shards(inner, base + INDEX)
    else:
        shards = [] if found else inner.names()
    found += [file for file in shards if (shard := parse_shard(file)) and shard.whole == base]
    files = [file for file in found if parent + slash + file not in ours and inner.has(file)]
    return [parent + slash + file for file in files]


def _listed_shards(folder: Folder, name: str) -> list[str]:
    unreadable = DamagedError, FormatError, LimitError, MissingFileError
    with contextlib.suppress(*unreadable), contextlib.closing(folder.open(name)) as root:
        file = Input(root, name, folder, LimitUsage(DEFAULT_LIMITS), [])
        if index := hub_index.parse_index(file):
            return sorted(set(index["weight_map"].values()))
    return []


def spare_names(folder: Folder, names: Iterable[str]) -> dict[str, str]:
    """For each of the files that is there, a free name that no loader looks for."""
    spare = {}
    for name in filter(folder.has, names):
        numbered = (f"{name}.old{number}" for number in itertools.count(2))
        candidates = itertools.chain([f"{name}.old"], numbered)
        spare[name] = next(itertools.filterfalse(folder.has, candidates))
    return spare
