"""Files that are uploaded out of sight, and made visible later by whoever holds their ticket."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from loadstone._errors import MissingFileError, SourceError
from loadstone._storage.remote.drivers import Store
from loadstone._storage.remote.retries import RetryPolicy, TransientError
from loadstone._storage.remote.store_files import version_of

Ticket = dict[str, Any]
"""What it takes to publish or discard one upload, as JSON."""
STAGED = ".loadstone-staged-"


class Uploads:
    """Those to one folder of any fsspec driver: each goes to a hidden name, and is moved later."""

    def __init__(self, store: Store, path: str, label: str) -> None:
        self.store, self.label, self._path = store, label, path

    def path(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}" if self._path else name

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def call(self, name: str, action: Callable[[Any], Any]) -> Any:
        return self.store.call(self.describe(name), action)

    def version(self, name: str) -> str | None:
        """That of the file which has the name now, or None if there is none."""
        label = self.describe(name)
        info = RetryPolicy(label).run(lambda: self.store.info(label, self.path(name)))
        if not info or info["type"] == "directory":
            return None
        return version_of(info) or str(info["size"])

    def read(self, name: str) -> bytes | None:
        def read_now(system: Any) -> bytes:
            system.invalidate_cache()
            return bytes(system.cat_file(self.path(name)))

        with contextlib.suppress(MissingFileError):
            return self.store.call(self.describe(name), read_now)
        return None

    def write(self, name: str, data: bytes) -> None:
        self._make_folder(name)
        self.call(name, lambda system: system.pipe_file(self.path(name), data))

    def create(self, name: str, data: bytes) -> bool:
        """Write a small file unless there is one of that name. True if it now holds the data."""

        def write_new(system: Any) -> None:
            with contextlib.suppress(FileExistsError):
                system.pipe_file(self.path(name), data, mode="create")

        self._make_folder(name)
        self.call(name, write_new)
        return self.read(name) == data

    def delete(self, name: str) -> None:
        with contextlib.suppress(MissingFileError):
            self.call(name, lambda system: system.rm_file(self.path(name)))

    def copy(self, name: str, new_name: str) -> None:
        self.call(name, lambda system: system.cp_file(self.path(name), self.path(new_name)))

    def _make_folder(self, name: str) -> None:
        """Only a driver that writes to a real disk has folders to make."""
        if not self.store.client.system.async_impl:
            parent = self.path(name).rpartition("/")[0]
            self.call(name, lambda system: system.makedirs(parent, exist_ok=True))

    def begin(self, name: str) -> Ticket:
        return {"name": name, "staged": STAGED + os.urandom(8).hex()}

    def send(self, ticket: Ticket, size: int, chunks: Iterable[bytes | memoryview]) -> None:
        label, path = self.describe(ticket["name"]), self.path(ticket["staged"])
        file = self.call(ticket["name"], lambda system: system.open(path, "wb"))
        try:  # a stream cannot be tried again in its middle
            for chunk in chunks:
                self.store.attempt(label, lambda _, chunk=chunk: file.write(chunk))  # type: ignore[misc]
            self.store.attempt(label, lambda _: file.close())
        except BaseException as error:
            with contextlib.suppress(SourceError, TransientError):
                self.store.attempt(label, lambda _: file.close())
            if isinstance(error, TransientError):
                raise SourceError(label, f"{error}. Save it again.") from None
            raise

    def publish(self, ticket: Ticket) -> None:
        """It does no harm to do this twice, or from two processes."""
        name = ticket["name"]
        self._make_folder(name)
        try:
            self.call(name, lambda system: system.mv(self.path(ticket["staged"]), self.path(name)))
        except SourceError:
            if not self.is_published(ticket):
                raise

    def is_published(self, ticket: Ticket) -> bool:
        moved = self.version(ticket["staged"]) is None
        return moved and self.version(ticket["name"]) not in (None, ticket.get("replaces"))

    def discard(self, ticket: Ticket) -> None:
        """Has no effect on one that is published."""
        self.delete(ticket["staged"])
