"""Changing several objects as one, in a store that can only replace them one by one.

The writer uploads its files out of sight, then creates a record of them in the folder. Only one
writer can create it. While it is there, readers wait. The writer publishes the files, deletes those
that they supersede, and deletes the record. Each step can be done twice, so if the writer dies,
the next reader or writer finishes the commit from the record.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from loadstone._errors import MissingFileError, SourceError
from loadstone._storage.cancellation import pause
from loadstone._storage.remote.drivers import Store
from loadstone._storage.remote.parallel import for_each
from loadstone._storage.remote.s3_uploads import S3Uploads
from loadstone._storage.remote.uploads import Ticket, Uploads

RECORD = ".loadstone-commit"
PAUSES = (0.05, 0.1, 0.2, 0.4, 0.75, 1.5, 2)
"""How a commit is waited for, before its writer is helped."""
_MOST_COMMITS = 20  # that one reader or writer waits for in a row


def uploads_to(store: Store, path: str, label: str) -> Uploads:
    return (S3Uploads if store.is_s3 else Uploads)(store, path, label)


@dataclass(frozen=True)
class Commit:
    tickets: list[Ticket]
    """In the order of publishing. One that overwrites a file has its version as `replaces`."""
    removed: dict[str, str]
    """The version of each file to delete."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def pivot(self) -> int:
        """The place of the first ticket that cannot be taken back. None after it comes before."""
        overwriting = (place for place, ticket in enumerate(self.tickets) if ticket["replaces"])
        return next(overwriting, len(self.tickets) - 1)

    def pointers(self) -> list[str]:
        """Records for the subfolders with several changes, since one may be opened by itself."""
        names = [ticket["name"] for ticket in self.tickets] + list(self.removed)
        changes = Counter(map(posixpath.dirname, names))
        return [f"{folder}/{RECORD}" for folder, count in changes.items() if folder and count > 1]

    def finish(self, uploads: Uploads) -> None:
        for pointer in self.pointers():
            uploads.write(pointer, json.dumps({"up": pointer.count("/")}).encode())
        pivot, last = self.pivot, len(self.tickets) - 1
        stages = [self.tickets[:pivot], [self.tickets[pivot]], self.tickets[pivot + 1 : last]]
        for stage in [*stages, self.tickets[last:] if last > pivot else []]:
            for_each(uploads.publish, stage)

        def remove(name: str) -> None:
            # If others have finished this commit meanwhile, the name may be a later commit's.
            if uploads.version(name) == self.removed[name] and self._is_recorded(uploads):
                uploads.delete(name)

        for_each(remove, self.removed)
        self.end(uploads)

    def take_back(self, uploads: Uploads) -> bool:
        """Undo the commit, unless it has overwritten something. Then it can only be finished."""
        pivot = self.tickets[self.pivot]
        with contextlib.suppress(SourceError):  # if it is published, it may be past discarding
            if not uploads.is_published(pivot):
                uploads.discard(pivot)
        if uploads.is_published(pivot):
            return False
        uploads.discard(pivot)
        for ticket in self.tickets:
            if not uploads.is_published(ticket):
                uploads.discard(ticket)
            elif not ticket["replaces"]:
                uploads.delete(ticket["name"])
        self.end(uploads)
        return True

    def _is_recorded(self, uploads: Uploads) -> bool:
        return uploads.read(RECORD) == self.encode()

    def end(self, uploads: Uploads) -> None:
        if self._is_recorded(uploads):
            for name in [*self.pointers(), RECORD]:
                uploads.delete(name)


def settled_entries(store: Store, label: str, path: str) -> dict[str, dict[str, Any]]:
    """What is in a folder at a moment when no commit is changing it."""
    for _ in range(_MOST_COMMITS):
        entries = store.entries(label, path)
        if RECORD not in entries or not _await_commit(uploads_to(store, path, label), path):
            return entries
    raise SourceError(label, "one save after another is changing it. Try again later.")


def _await_commit(uploads: Uploads, path: str) -> bool:
    """See the folder's commit to its end. False if its record only points to one that has ended."""
    data = uploads.read(RECORD)
    record = _parse(data, uploads)
    if isinstance(record, int):
        above = path.rstrip("/").rsplit("/", record)[0]
        uploads = uploads_to(uploads.store, above, uploads.label.rstrip("/").rsplit("/", record)[0])
        pointer, data = data, uploads.read(RECORD)
        record = _parse(data, uploads)
        if not isinstance(record, Commit):
            return uploads_to(uploads.store, path, uploads.label).read(RECORD) != pointer
    if record is None:
        return True
    for seconds in PAUSES:
        pause(seconds)
        if uploads.read(RECORD) != data:
            return True
    try:
        try:
            record.finish(uploads)
        except MissingFileError:  # an upload is gone: its writer was taking the commit back
            if uploads.read(RECORD) == data and not record.take_back(uploads):
                raise
    except SourceError as error:
        if uploads.read(RECORD) == data:
            raise SourceError(
                uploads.label,
                f"a save to it is under way or was cut off, and cannot be finished from here "
                f"({error}) Open it with leave to write, or delete {RECORD} and save it again.",
            ) from None
    return True


def _parse(data: bytes | None, uploads: Uploads) -> Commit | int | None:
    """A record, or for a pointer how many folders up its record is."""
    if data is None:
        return None
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError, AttributeError):
        fields = json.loads(data)
        if "up" in fields:
            return max(1, int(fields["up"]))
        commit = Commit(**fields)
        if commit.tickets and all(map(is_inside, [*commit.removed, *names_in(commit.tickets)])):
            if all("replaces" in ticket for ticket in commit.tickets):
                return commit
    raise SourceError(
        uploads.describe(RECORD),
        "this record of a save is damaged, or from a newer loadstone. Delete it and save again.",
    )


def names_in(tickets: list[Ticket]) -> list[str]:
    return [ticket[key] for ticket in tickets for key in ("name", "staged") if key in ticket]


def is_inside(name: str) -> bool:
    """A record is anybody's to write, so it must not reach outside its folder."""
    return not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))
