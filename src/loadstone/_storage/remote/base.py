"""What all remote files and folders do alike, whatever carries their bytes."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any

from loadstone._errors import SourceError
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.remote.bodies import Receive
from loadstone._storage.remote.parallel import for_each
from loadstone._storage.remote.read_ahead import ReadAhead
from loadstone._storage.remote.retries import RetryPolicy, TransientError
from loadstone._storage.remote.session import Session

PINNED = "pinned"
"""The version of a file whose URL can never come to mean other bytes."""

_STEP = 1 << 20  # what is lost of a reply that breaks off
_HEADWAY = 256 << 10  # a reply that brought this much before it broke earns a new set of tries
# For the rows of one slice. `Root.gap` stays small: it also joins neighbouring tensors, and a
# worker that wants half of each would read the other halves.
_ROW_GAP, _ROW_SPAN, _ROW_THREADS = 128 << 10, 2 << 20, 4


class RemoteFile(Root):
    """Reads give the bytes that the file had when it was opened, or an error."""

    run = 1 << 20
    threads = 16
    sized = True
    """Whether `size` is known. If not, the file can only be streamed to its end."""
    ranged = True
    """Whether a part can be had without all that comes before it."""
    encoded = False
    """Whether it is sent compressed."""

    def __init__(self, label: str, size: int, session: Session[Any], version: str | None) -> None:
        super().__init__(label, size)
        self.version = version
        """Changes when the content does. None if the server gives nothing that would."""
        self.session, self._user = session, os.urandom(8)
        self._read_ahead: ReadAhead | None = ReadAhead(size)
        self._unconfirmed = False
        self._was_read = False

    def request(self, start: int, end: int | None) -> contextlib.AbstractContextManager[Receive]:
        """One try at a range; its body may stop early.

        Sets `_unconfirmed` unless the reply itself shows that the file is unchanged.
        """
        raise NotImplementedError

    def unchanged(self) -> bool:
        """One try at asking whether the file is still the one that was opened."""
        raise NotImplementedError

    def changed(self) -> SourceError:
        return SourceError(
            self.label, "the file was changed or removed while it was open. Open it again."
        )

    def require_unchanged(self) -> None:
        if not RetryPolicy(self.label).run(self.unchanged):
            raise self.changed()

    def require_current(self) -> None:
        # The reads that are yet to come will show a change by themselves.
        if self._was_read or self.size <= self.run:
            with self.session.held():
                self.require_unchanged()

    def confirm(self) -> None:
        """Raise unless all that has been read came from the file that was opened."""
        if self._unconfirmed:
            self.require_unchanged()

    def remember_head(self, head: bytes) -> None:
        """Keep the first bytes, which came with the request that opened the file."""
        if head and self._read_ahead:
            self._read_ahead.add(0, memoryview(head))

    def transfer(
        self, start: int, end: int | None, buffer_at: Callable[[int], memoryview]
    ) -> Generator[memoryview, None, None]:
        """Yield a range, or the rest of an unsized file, carrying on where a reply breaks off.

        `buffer_at` says where the bytes from an offset on are to go.
        """
        retries = RetryPolicy(self.label)
        while end is None or start < end:
            self.require_open()
            began = start
            try:
                with self.request(start, end) as receive:
                    while start != end:
                        buffer = buffer_at(start)[: None if end is None else end - start]
                        count = receive(buffer)
                        if not count:
                            break
                        start += count
                        yield buffer[:count]
                if end is None:
                    return
                if start == began:
                    raise TransientError("the reply was empty")
            except TransientError as fault:
                if start - began >= _HEADWAY:
                    retries = RetryPolicy(self.label)
                retries.wait(fault)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        for _ in self.transfer(
            offset, offset + len(buffer), lambda at: buffer[at - offset :][:_STEP]
        ):
            pass

    def fetch(self, offset: int, buffer: memoryview) -> None:
        read_ahead = self._read_ahead
        if read_ahead is None:
            self._was_read = True
            self._fill(offset, buffer)
            self.confirm()
            return
        while buffer:
            known = read_ahead.at(offset)
            if known is None:
                start, end = read_ahead.plan(offset, offset + len(buffer))
                block = memoryview(bytearray(end - start))
                self._fill(start, block)
                read_ahead.add(start, block)
                known = block[offset - start :]
            count = min(len(known), len(buffer))
            buffer[:count] = known[:count]
            offset, buffer = offset + count, buffer[count:]

    def end_read_ahead(self) -> None:
        self._read_ahead = None
        self.confirm()

    def read_all(self) -> bytes:
        data = super().read_all()
        self.confirm()
        return data

    def read_runs(self, offsets: Sequence[int], buffer: memoryview) -> None:
        run = len(buffer) // len(offsets)
        # Within `self.run`, the bytes may be held already, and only this thread would see them.
        gap = self.run if offsets[-1] + run - offsets[0] <= self.run else _ROW_GAP
        firsts = [0]
        for index in range(1, len(offsets)):
            offset = offsets[index]
            near = 0 <= offset - offsets[index - 1] <= run + gap
            if not near or offset + run - offsets[firsts[-1]] > _ROW_SPAN:
                firsts.append(index)

        def read(group: tuple[int, int]) -> None:
            first, last = group
            start, out = offsets[first], buffer[first * run : last * run]
            if last - first == 1:
                self.read_into(start, out)
                return
            span = memoryview(bytearray(offsets[last - 1] + run - start))
            self.read_into(start, span)
            for index, offset in enumerate(offsets[first:last]):
                out[index * run : (index + 1) * run] = span[offset - start : offset - start + run]

        for_each(read, itertools.pairwise([*firsts, len(offsets)]), _ROW_THREADS)

    def claim(self) -> None:
        """Keep the session up until this file is closed."""
        self.session.users.add(self._user)

    def close(self) -> None:
        super().close()
        self._read_ahead = None
        self.session.users.discard(self._user)
        self.session.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_read_ahead": None}


class RemoteFolder(Folder):
    def __init__(self, label: str, identity: str, session: Session[Any]) -> None:
        super().__init__(label)
        self.identity = identity
        """Tells it from every other folder. It may hold secrets."""
        self.session = session

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def child(self, name: str) -> RemoteFolder | None:
        raise NotImplementedError

    def cached(self, name: str) -> str | None:
        """The path of the file, if another tool has downloaded it."""
        return None

    def content_id(self, name: str) -> str | None:
        """What the file has in common with each other of the same bytes, if the server tells."""
        return None

    def stream(self, name: str) -> Root:
        """The file, to read from front to back: a RemoteFile, or a File if it is here already."""
        raise NotImplementedError

    def close(self) -> None:
        self.session.release()
