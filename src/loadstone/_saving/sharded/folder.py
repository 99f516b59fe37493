"""The leader's work on a folder that ranks save to: opening it, committing it and removing it."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator

from loadstone._errors import (
    DamagedError,
    LoadstoneError,
    MismatchError,
    MissingPartError,
    SourceError,
)
from loadstone._filesets.hub_names import LOADERS
from loadstone._filesets.listing import Listing, looking_into
from loadstone._filesets.sharded.index import Index
from loadstone._filesets.sharded.joining import join_ranks
from loadstone._filesets.sharded.names import INDEX, RANK_FILE, UNFINISHED
from loadstone._saving.superseded import spare_names
from loadstone._saving.targets import Target
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.sinks import owners
from loadstone._storage.sinks.base import Superseded


@contextlib.contextmanager
def unfinished(target: Target) -> Iterator[None]:
    """Mark the folder while the block changes it. The mark stays if that fails."""
    owner = owners.new_name()
    mark = json.dumps({"owner": owner, "time": time.time()}).encode()
    try:
        with target.sink() as sink:
            sink.put(UNFINISHED, len(mark), [mark])
            sink.commit([UNFINISHED], lambda folder: Superseded())
        yield
        target.sink().remove([UNFINISHED])
    finally:
        owners.give_up(owner)


def is_ours(listing: Listing) -> bool:
    """Whether the folder is empty, or holds what ranks have saved."""
    names = [name for name in listing.names if not name.startswith(".")]
    return not names or INDEX in names or any(map(RANK_FILE.fullmatch, names))


def is_abandoned(listing: Listing) -> bool:
    """Whether the process that marked the folder as unfinished has stopped working on it."""
    names, folder = listing.names, listing.folder
    if UNFINISHED not in names:  # it may have died as it wrote the mark
        is_bare = bool(names) and all(name.startswith(owners.PREFIX) for name in names)
        if is_bare and isinstance(folder, LocalFolder):
            return all(owners.is_abandoned(folder.locate(name)) for name in names)
        return False
    try:
        mark = listing.json(UNFINISHED)
        has_died = owners.has_died(mark["owner"])
        return time.time() - mark["time"] > owners.IDLE_SECONDS if has_died is None else has_died
    except (LoadstoneError, LookupError, TypeError):
        return False


def require_whole(target: Target, index: Index) -> None:
    """Open the ranks' files as a reader will."""
    with contextlib.closing(target.sink().folder()) as folder, looking_into(folder) as listing:
        try:
            join_ranks(listing, index, None)
        except MissingPartError as error:
            raise SourceError(
                target.label,
                "rank 0 does not see the files that the other ranks wrote, so nothing was saved. "
                "Name a folder that all of them share, or an object store.",
            ) from error
        except DamagedError as error:
            raise MismatchError(
                target.label,
                "the ranks' shards do not make one state, so nothing was saved. Give a tensor the "
                f"same name on every rank, and different tensors different names. ({error})",
            ) from error


def commit(target: Target, index: Index) -> None:
    def superseded(folder: Folder) -> Superseded:
        with looking_into(folder) as listing:
            ours = set(index.require_files(listing))  # another job may have committed just now
        older = [name for name in listing.names if RANK_FILE.fullmatch(name) and name not in ours]
        preferred = {name for loader in LOADERS for name in loader.order}
        return Superseded(older, spare_names(folder, filter(preferred.__contains__, listing.names)))

    data = index.render()
    with target.sink() as sink:
        sink.put(INDEX, len(data), [data])
        sink.commit([INDEX], superseded)


def discard(target: Target, save: str) -> None:
    """Free the space of a save that will not be committed."""
    with contextlib.suppress(LoadstoneError):
        found = map(RANK_FILE.fullmatch, _names(target))
        target.sink().remove([match[0] for match in found if match and match["save"] == save])


def remove(target: Target) -> bool:
    """Remove what ranks saved to a folder. Returns whether nobody else's file is in it."""
    with unfinished(target):
        target.sink().remove([INDEX, *filter(RANK_FILE.fullmatch, _names(target))])
    return all(name.startswith(owners.PREFIX) for name in _names(target))


def _names(target: Target) -> list[str]:
    with contextlib.closing(target.sink().folder()) as folder:
        return folder.names()
