"""The reads of one job, and the checksums that they add up to."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from loadstone._errors import DamagedError, LoadstoneError, warn
from loadstone._storage.base import Source
from loadstone._storage.checksums import Checksum, Runs
from loadstone._text import quoted


class _Account:
    """What has been read of one checksummed source."""

    def __init__(self, checksum: Checksum, name: str | None) -> None:
        self.checksum, self.name = checksum, name
        self.runs, self.count = Runs(checksum.crc), 0


class ChecksumTracker:
    """Shared by the threads of a job. `verify` of None leaves it to how each file was opened."""

    def __init__(self, verify: bool | None = None) -> None:
        self.verify = verify
        self.warnings: dict[str, None] = {}
        self._open: dict[Source, _Account] = {}
        self._checked: set[Source] = set()
        self._lock = threading.Lock()

    def checksum_of(self, source: Source) -> Checksum | None:
        """The source's checksum, if this job checks it."""
        wanted = source.root.verify if self.verify is None else self.verify
        return source.checksum if wanted else None

    def note(
        self, source: Source, name: str | None, size: int, offset: int | None = None, value: int = 0
    ) -> None:
        """Count bytes just read: scattered ones, or one range at `offset` whose CRC is `value`."""
        if offset == 0 and size == source.size:
            source.compare(value)
            self._checked.add(source)
            return
        with self._lock:
            account = self._open.get(source)
            if account is None:
                assert source.checksum
                account = self._open[source] = _Account(source.checksum, name)
            account.count += size
            if offset is not None:
                account.runs.add(offset, offset + size, value)
            total = account.runs.value(0, source.size)
            if total is not None:
                del self._open[source]
                self._checked.add(source)
        if total is not None:
            source.compare(total)

    def finish(self) -> None:
        """Check what was covered in scattered or overlapping reads, and pass on the warnings."""
        for source, account in self._open.items():
            crc, _, lead = account.checksum
            if source in self._checked or account.count < source.size - lead:
                continue
            rest = account.runs.value(lead, source.size)
            try:
                if rest is None:
                    source.compare(source.sum(crc, 0, source.size))
                else:
                    source.compare(crc.combine(source.sum(crc, 0, lead), rest, source.size - lead))
            except DamagedError as error:
                raise blame(error, account.name) from None
        for message in self.warnings:
            warn(message)


def subject(name: str | None) -> str:
    return "a tensor" if name is None else f"tensor {quoted(name)}"


def blame(error: LoadstoneError, name: str | None) -> LoadstoneError:
    """The error, naming the tensor if it has a name."""
    return error if name is None else error._about(subject(name))


class Reader:
    """One thread's hand on the tracker, while it works on the tensor called `name`."""

    __slots__ = ("_tracker", "name")

    def __init__(self, tracker: ChecksumTracker, name: str | None = None) -> None:
        self._tracker, self.name = tracker, name

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        if checksum := self._tracker.checksum_of(source):
            value = source.read_summing(offset, buffer, checksum.crc)
            self._tracker.note(source, self.name, len(buffer), offset, value)
        else:
            source.read_into(offset, buffer)

    def read_runs(self, source: Source, offsets: Sequence[int], buffer: memoryview) -> None:
        if len(offsets) == 1:
            self.read(source, offsets[0], buffer)
        else:
            source.read_runs(offsets, buffer)
            if self._tracker.checksum_of(source):
                self._tracker.note(source, self.name, len(buffer))

    def warn(self, what: str) -> None:
        """Warn once about this tensor, on the caller's thread, when the job ends."""
        self._tracker.warnings[f"{subject(self.name)} {what}"] = None
