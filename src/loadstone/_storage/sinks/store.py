"""A folder in an object store as a sink. Nothing of it touches the local disk."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from types import TracebackType
from typing import Any, Self

from loadstone._errors import SourceError, UsageError
from loadstone._secrets import public
from loadstone._storage.folders import Folder
from loadstone._storage.remote.commits import (
    RECORD,
    Commit,
    is_inside,
    names_in,
    settled_entries,
    uploads_to,
)
from loadstone._storage.remote.drivers import Store
from loadstone._storage.remote.parallel import for_each
from loadstone._storage.remote.retries import giving_up_early
from loadstone._storage.remote.store_files import version_of
from loadstone._storage.remote.stores import StoreFolder
from loadstone._storage.remote.uploads import Ticket, Uploads
from loadstone._storage.sinks import owners
from loadstone._storage.sinks.base import Chunks, Sink, Superseded

_MOST_RIVALS = 100  # the commits of others that may come before this one


class StoreSink(Sink):
    """While it uploads, a hidden note in the folder names its uploads.

    Should the writer die, a later one finds the note and aborts those uploads, and no others.
    """

    def __init__(self, url: str, label: str) -> None:
        if "?" in url or "::" in url:
            raise UsageError(label, "a target's URL can have no query and no chain. Leave it out.")
        self._url, self.label = url, label
        self._store = Store(url, "write")
        self._tickets: dict[str, Ticket] = {}
        """Of the uploads that are still ours to discard."""
        self._note = ""
        self._in_doubt = False
        """Whether a commit failed, and could be neither finished nor taken back."""
        self._connected = contextlib.ExitStack()

    @property
    def _path(self) -> str:
        return self._store.call(self.label, lambda _: self._store.client.path)

    @property
    def _uploads(self) -> Uploads:
        return uploads_to(self._store, self._path, public(self._url))

    def folder(self) -> StoreFolder:
        folder = StoreFolder(self._store, self._path, self._url, "", None)
        folder.names()  # fixes what it shows
        return folder

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._store.held())
            self._remove_leftovers()
            self._connected = stack.pop_all()
        self._note = owners.new_name()
        return self

    def _remove_leftovers(self) -> None:
        uploads = self._uploads
        for name, entry in self.folder().entries.items():
            if name.startswith(owners.PREFIX) and _is_abandoned(name, entry):
                with contextlib.suppress(SourceError):  # another user's
                    if uploads.read(RECORD) is None:  # it may have committed just before it died
                        _discard_noted(uploads, name)

    def put(self, name: str, size: int, chunks: Chunks) -> None:
        uploads = self._uploads
        self._tickets[name] = ticket = uploads.begin(name)
        noted = [{**ticket, "parts": []} for ticket in self._tickets.values()]
        uploads.write(self._note, json.dumps(noted).encode())
        uploads.send(ticket, size, chunks)

    def commit(self, names: Sequence[str], superseded: Callable[[Folder], Superseded]) -> None:
        uploads = self._uploads
        for _ in range(_MOST_RIVALS):
            before = self.folder()
            old = superseded(before)
            if len(names) == 1 and not old.removed and not old.set_aside:
                uploads.publish(self._tickets[names[0]])
                del self._tickets[names[0]]
                return
            if self._try_commit(self._describe(names, before, old), before, old):
                return
        raise SourceError(self.label, "other saves keep changing it. Try again later.")

    def _describe(self, names: Sequence[str], folder: StoreFolder, old: Superseded) -> Commit:
        tickets = [{**self._tickets[name], "replaces": folder.version(name)} for name in names]
        # New names come first, since they can be taken back. The entry stays last.
        tickets[:-1] = sorted(tickets[:-1], key=lambda ticket: bool(ticket["replaces"]))
        doomed = [name for name in (*old.removed, *old.set_aside) if name not in names]
        return Commit(tickets, {name: found for name in doomed if (found := folder.version(name))})

    def _try_commit(self, commit: Commit, before: StoreFolder, old: Superseded) -> bool:
        """False if another writer came between the look at the folder and the record."""
        uploads = self._uploads
        for name, new_name in old.set_aside.items():
            uploads.copy(name, new_name)
        tickets, self._tickets = self._tickets, {}  # from here, the record decides their fate
        try:
            if uploads.create(RECORD, commit.encode()):
                now = self._store.entries(self.label, self._path)
                spares = set(old.set_aside.values())
                unchanged = _versions(now, spares) == _versions(before.entries, spares)
                # The change may be our own, made by a reader who has taken us for dead.
                if unchanged or any(map(uploads.is_published, commit.tickets)):
                    commit.finish(uploads)
                    return True
                commit.end(uploads)
        except BaseException:
            self._in_doubt = True
            with giving_up_early(lambda _: True), contextlib.suppress(SourceError):
                if not commit.take_back(uploads):
                    commit.finish(uploads)
                self._in_doubt = False
            raise
        self._tickets = tickets
        return False

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        owners.give_up(self._note)
        # If the store is down, the note stays for a later writer to act on.
        with self._connected, giving_up_early(lambda _: True), contextlib.suppress(SourceError):
            uploads = self._uploads
            for_each(uploads.discard, self._tickets.values())
            if not self._in_doubt:
                uploads.delete(self._note)

    def remove(self, names: Sequence[str]) -> None:
        with self._store.held():
            uploads = self._uploads
            for name in names:
                if name.endswith("/"):
                    self._remove_folder(uploads, name)
                else:
                    uploads.delete(name)

    def _remove_folder(self, uploads: Uploads, prefix: str) -> None:
        path, label = uploads.path(prefix.rstrip("/")), uploads.describe(prefix)
        inner = uploads_to(self._store, path, label)
        names = list(settled_entries(self._store, label, path))
        for name in names:
            if name.endswith("/"):
                self._remove_folder(inner, name)
            elif name.startswith(owners.PREFIX):
                _discard_noted(inner, name)
        for_each(inner.delete, (name for name in names if not name.endswith("/")))


def _versions(entries: dict[str, dict[str, Any]], ignored: set[str]) -> dict[str, str | None]:
    return {
        name: version_of(entry)
        for name, entry in entries.items()
        if not name.startswith(".loadstone-") and not name.endswith("/") and name not in ignored
    }


def _is_abandoned(name: str, entry: dict[str, Any]) -> bool:
    if (died := owners.has_died(name)) is not None:
        return died
    written = entry.get("LastModified") or entry.get("mtime")
    seconds = written.timestamp() if isinstance(written, datetime) else written
    return isinstance(seconds, float) and time.time() - seconds > owners.IDLE_SECONDS


def _discard_noted(uploads: Uploads, note: str) -> None:
    """Abort the uploads that a dead writer's note names."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        tickets = json.loads(uploads.read(note) or b"[]")
        for ticket in tickets if all(map(is_inside, names_in(tickets))) else ():
            if not uploads.is_published(ticket):
                uploads.discard(ticket)
    uploads.delete(note)
