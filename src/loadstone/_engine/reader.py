"""The reads of one job, and the checksums that they add up to."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from loadstone._engine.spool import Rereads
from loadstone._engine.threads import local_threads, run_all
from loadstone._errors import DamagedError, LoadstoneError, warn
from loadstone._storage.base import Source
from loadstone._storage.checksums import Checksum
from loadstone._text import quoted

_TELLING_SHARE = 0.1  # a few tiny values flush to zero in any cast of real weights


class _Account:
    """What has been read of one checksummed source."""

    __slots__ = ("count", "name", "ranges")

    def __init__(self, name: str | None) -> None:
        self.name, self.count = name, 0
        self.ranges: list[tuple[int, int, int]] = []  # start, end and CRC

    def check(self, source: Source) -> None:
        """Read whatever the ranges leave out, and compare the sum of all."""
        assert source.checksum
        crc, value, at = source.checksum.crc, 0, 0
        ranges = sorted(self.ranges)
        if (len(ranges) - 1) * source.root.run > source.size and self.count < source.size:
            ranges = []  # the gaps would take longer than one run through the whole
        try:
            for start, end, known in [*ranges, (source.size, source.size, 0)]:
                if start > at:
                    value = crc.combine(value, source.sum(crc, at, start), start - at)
                if start >= at:
                    value, at = crc.combine(value, known, end - start), end
            source.compare(value)
        except DamagedError as error:
            raise blame(error, self.name) from None


class ChecksumTracker:
    """Shared by the threads of a job.

    Args:
        verify: None leaves it to how each file was opened.
        thorough: Check every record that is touched, whole. Whatever writes must. Otherwise a
            record is checked only if all of it is read.
    """

    def __init__(self, verify: bool | None = None, *, thorough: bool = True) -> None:
        self.verify, self.thorough = verify, thorough
        self.warnings: dict[str, None] = {}
        self.unchecked = False  # whether `finish` left a record that was read in part unchecked
        self.results: dict[Any, Any] = {}  # from each pass that has run to its values
        self.vetted: dict[Any, bool] = {}  # what nodes have found out about themselves in this job
        self.rereads = Rereads()
        self._open: dict[Source, _Account] = {}
        self._tallies: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def checks(self, source: Source) -> bool:
        return source.root.verify if self.verify is None else self.verify

    def checksum_of(self, source: Source) -> Checksum | None:
        """The source's checksum, if this job checks it."""
        return source.checksum if self.checks(source) else None

    def note(
        self, source: Source, name: str | None, size: int, offset: int | None = None, value: int = 0
    ) -> None:
        """Count bytes just read: scattered ones, or one range at `offset` whose CRC is `value`."""
        if offset == 0 and size == source.size:
            source.compare(value)
            return
        with self._lock:
            account = self._open.get(source)
            if account is None:
                account = self._open[source] = _Account(name)
            account.count += size
            if offset is not None:
                account.ranges.append((offset, offset + size, value))
            if account.count != source.size or not _tile(account.ranges, source.size):
                return
            del self._open[source]
        account.check(source)

    def touch(self, source: Source, name: str | None) -> None:
        """Have a thorough job check the record that these bytes lie in, if they lie in one."""
        if self.thorough and (guard := source.guard()) and self.checks(guard):
            self.note(guard, name, 0)

    def tally(self, message: str, faults: int, total: int) -> None:
        with self._lock:
            before = self._tallies.get(message, (0, 0))
            self._tallies[message] = before[0] + faults, before[1] + total

    def finish(self) -> None:
        """Check the records that were read in part, and pass on the warnings."""
        if self._open:
            threads = max(source.root.threads for source in self._open) or local_threads()
            run_all(self._check_rest, list(self._open), threads)
            self._open.clear()
        for message, (faults, total) in self._tallies.items():
            if faults and faults >= total * _TELLING_SHARE:
                self.warnings[message] = None
        for message in self.warnings:
            warn(message)

    def _check_rest(self, source: Source) -> None:
        account, checksum = self._open[source], source.checksum
        assert checksum
        if account.count >= source.size - checksum.lead:
            account.check(source)
        elif self.thorough:
            # Remembered, or writing a record out in many parts would read it once for each.
            mark = (*source.extent(0, source.size)[1:], source.size, checksum.value)
            if mark not in source.root.sound:
                account.check(source)
                source.root.sound.add(mark)
        else:
            self.unchecked = True


def _tile(ranges: list[tuple[int, int, int]], size: int) -> bool:
    at = 0
    for start, end, _ in sorted(ranges):
        if start != at:
            return False
        at = end
    return at == size


def subject(name: str | None) -> str:
    return "a tensor" if name is None else f"tensor {quoted(name)}"


def blame(error: LoadstoneError, name: str | None) -> LoadstoneError:
    """The error, naming the tensor if it has a name."""
    return error if name is None else error._about(subject(name))


class Reader:
    """One thread's hand on the tracker, while it works on the tensor called `name`."""

    __slots__ = ("name", "tracker")

    def __init__(self, tracker: ChecksumTracker, name: str | None = None) -> None:
        self.tracker, self.name = tracker, name

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        if checksum := self.tracker.checksum_of(source):
            value = source.read_summing(offset, buffer, checksum.crc)
            self.tracker.note(source, self.name, len(buffer), offset, value)
        else:
            source.read_into(offset, buffer)
            if source is not source.root:
                self.tracker.touch(source, self.name)

    def read_runs(self, source: Source, offsets: Sequence[int], buffer: memoryview) -> None:
        span = offsets[-1] - offsets[0] + len(buffer) // len(offsets)
        if copy := self.tracker.rereads.copy_of(source, span, self.read):
            copy.read_runs(offsets, buffer)
        elif len(offsets) == 1:
            self.read(source, offsets[0], buffer)
        else:
            source.read_runs(offsets, buffer)
            if self.tracker.checksum_of(source):
                self.tracker.note(source, self.name, len(buffer))
            else:
                self.tracker.touch(source, self.name)

    def warn(self, what: str) -> None:
        """Warn once about this tensor, on the caller's thread, when the job ends."""
        self.tracker.warnings[f"{subject(self.name)} {what}"] = None

    def tally(self, what: str, faults: int, total: int) -> None:
        """Warn if, over all the pieces of this tensor, a telling share of its values are faulty."""
        self.tracker.tally(f"{subject(self.name)} {what}", faults, total)
