"""What all remote files and folders do alike, whatever carries their bytes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loadstone._errors import SourceError
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.remote.blocks import Blocks
from loadstone._storage.remote.link import Link
from loadstone._storage.remote.retries import Patience, TransientError

Chunks = Generator[bytes, None, None]

# A download passes on what it has in small steps. Threads that fill memory take long ones, or most
# of their time goes to handing the GIL around.
_STEP, _LONG_STEP = 256 << 10, 4 << 20
_HEADWAY = 1 << 20  # a reply that brought this much before it broke earns a new set of tries
# For the rows of one slice. `Root.gap` stays small: it also joins neighbouring tensors, and a
# worker that wants half of each would read the other halves.
_ROW_GAP, _ROW_SPAN, _ROW_THREADS = 128 << 10, 2 << 20, 4


class RemoteFile(Root):
    """Reads give the bytes that the file had when it was opened, or an error."""

    run = 1 << 20
    threads = 16
    sized = True
    """Whether `size` is known. If not, the file can only be streamed to its end."""

    def __init__(self, label: str, size: int, link: Link[Any], version: str | None) -> None:
        super().__init__(label, size)
        self.version = version
        """Changes when the content does. None if the server gives nothing that would."""
        self.link, self._user = link, os.urandom(8)
        self._blocks: Blocks | None = Blocks(size)
        self._unconfirmed = False

    def request(self, start: int, end: int | None, step: int) -> Chunks:
        """One try at a range, in chunks of about `step`; it may stop early. Sets `_unconfirmed`
        unless the reply itself shows that the file is unchanged."""
        raise NotImplementedError

    def unchanged(self) -> bool:
        """One try at asking whether the file is still the one that was opened."""
        raise NotImplementedError

    def changed(self) -> SourceError:
        return SourceError(
            self.label, "the file was changed or removed while it was open. Open it again."
        )

    def confirm(self) -> None:
        """Raise unless all that has been read came from the file that was opened."""
        if self._unconfirmed and not Patience(self.label).run(self.unchanged):
            raise self.changed()

    def stream(self, start: int, end: int | None, step: int = _STEP) -> Chunks:
        """A range, or all the rest of an unsized file, carrying on where a reply breaks off."""
        patience = Patience(self.label)
        while end is None or start < end:
            self.require_open()
            began = start
            try:
                with contextlib.closing(self.request(start, end, step)) as chunks:
                    for chunk in chunks:
                        start += len(chunk)
                        yield chunk
                if end is None:
                    return
                if start == began:
                    raise TransientError("the reply was empty")
            except TransientError as fault:
                if start - began >= _HEADWAY:
                    patience = Patience(self.label)
                patience.wait(fault)

    def _transfer(self, offset: int, buffer: memoryview) -> None:
        at = 0
        with contextlib.closing(self.stream(offset, offset + len(buffer), _LONG_STEP)) as chunks:
            for chunk in chunks:
                buffer[at : at + len(chunk)] = chunk
                at += len(chunk)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        blocks = self._blocks
        if blocks is None:
            self._transfer(offset, buffer)
            self.confirm()
            return
        while buffer:
            known = blocks.at(offset)
            if known is None:
                start, end = blocks.plan(offset, offset + len(buffer))
                block = memoryview(bytearray(end - start))
                self._transfer(start, block)
                blocks.add(start, block)
                known = block[offset - start :]
            count = min(len(known), len(buffer))
            buffer[:count] = known[:count]
            offset, buffer = offset + count, buffer[count:]

    def end_read_ahead(self) -> None:
        self._blocks = None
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

        def read(first: int, last: int) -> None:
            start, out = offsets[first], buffer[first * run : last * run]
            if last - first == 1:
                self.read_into(start, out)
                return
            span = memoryview(bytearray(offsets[last - 1] + run - start))
            self.read_into(start, span)
            for index, offset in enumerate(offsets[first:last]):
                out[index * run : (index + 1) * run] = span[offset - start : offset - start + run]

        if len(firsts) == 1:
            read(0, len(offsets))
            return
        with ThreadPoolExecutor(_ROW_THREADS, "loadstone") as pool:
            list(pool.map(read, firsts, [*firsts[1:], len(offsets)]))

    def claim(self) -> None:
        """Keep the link up until this file is closed."""
        self.link.users.add(self._user)

    def close(self) -> None:
        super().close()
        self._blocks = None
        self.link.users.discard(self._user)
        self.link.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blocks": None}


class RemoteFolder(Folder):
    def __init__(self, label: str, identity: str, link: Link[Any]) -> None:
        super().__init__(label)
        self.identity = identity
        """Tells it from every other folder. It may hold secrets."""
        self.link = link

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def cached(self, name: str) -> str | None:
        """The path of the file, if another tool has downloaded it."""
        return None

    def stream(self, name: str) -> Root:
        """The file, to read from front to back: a RemoteFile, or a File if it is here already."""
        return self.open(name)

    def close(self) -> None:
        self.link.release()
