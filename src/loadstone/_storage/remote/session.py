"""The connections that the files of one checkpoint share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Session(Generic[T]):
    """Connects on first use in each process, and hangs up when its last file closes."""

    def __init__(self) -> None:
        self.users: set[bytes] = set()
        self.warned = False
        """Whether the caller has been told that the server has no byte ranges."""
        # By process, and with no lock, so that a forked child never touches its parent's.
        self._clients: dict[int, T] = {}

    def connect(self) -> T:
        raise NotImplementedError

    def disconnect(self, client: T) -> None:
        raise NotImplementedError

    @property
    def client(self) -> T:
        client = self._clients.get(os.getpid())
        if client is None:
            client = self._clients.setdefault(os.getpid(), self.connect())
        return client

    def release(self) -> None:
        """Hang up, unless a file is still open."""
        if not self.users and (client := self._clients.pop(os.getpid(), None)) is not None:
            self.disconnect(client)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Stay connected between one file and the next."""
        self.users.add(user := os.urandom(8))
        try:
            yield
        finally:
            self.users.discard(user)
            self.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}
