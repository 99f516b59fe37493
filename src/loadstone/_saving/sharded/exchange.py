"""What the ranks of a job tell one another during one save or restore, in bounded time."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any

from loadstone._errors import SourceError
from loadstone._frameworks.jobs import Job
from loadstone._storage.sinks import owners

LEADER = 0
_PIECE = 1 << 20  # bytes in one value of the table; torch's takes 8 MB at most
_COUNT_BYTES = 4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25
_PAUSE_SHARE = 0.02  # of the time waited so far, which bounds what polling adds to it
_CHECK_SECONDS = 0.25  # between looks for a failure, and between signs of progress
_FAREWELL_SECONDS = 10


@functools.cache
def _identity(pid: int) -> bytes:
    return owners.new_name().encode()


def introduce(job: Job) -> None:
    """Let the ranks on this machine tell at once if this process dies."""
    with contextlib.suppress(RuntimeError):
        job.put(f"process/{job.rank}", _identity(os.getpid()))


def pauses() -> Iterator[float]:
    """For a loop that polls: sleeps between rounds, and yields the seconds since the first."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        yield waited
        time.sleep(min(max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE))


class Exchange:
    """Every rank makes those of one channel in the same order, and the same calls on each.

    Values are JSON. `label` is the folder, for messages.
    """

    def __init__(self, job: Job, label: str, channel: str = "all") -> None:
        self.job, self.rank, self.is_leader = job, job.rank, job.rank == LEADER
        self._label = label
        job.uses[channel] += 1
        self._prefix = f"{channel}/{job.uses[channel]}"
        self._round = 0
        self._keys = [f"{self._prefix}/progress"]
        self._last_sign = 0.0

    @contextlib.contextmanager
    def telling_failure(self) -> Iterator[None]:
        """An error in the block becomes one on every other rank too."""
        try:
            yield
        except BaseException as error:
            reason = f"rank {self.rank} failed: {error or type(error).__name__}"
            with contextlib.suppress(RuntimeError):
                self.job.put_once(f"{self._prefix}/failure", reason.encode(errors="replace"))
            raise

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value."""
        key = self._next_key()
        with self._reachable():
            if not self.is_leader:
                return self._receive(key, LEADER)
            self._send(key, value)
            return value

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on the leader, and nothing on the others."""
        key = self._next_key()
        with self._reachable():
            if self.is_leader:
                others = range(1, self.job.size)
                return [value, *(self._receive(f"{key}/{rank}", rank) for rank in others)]
            self._send(f"{key}/{self.rank}", value)
            return []

    def scatter(self, values: list[Any]) -> Any:
        """This rank's own of the leader's values."""
        key = self._next_key()
        with self._reachable():
            if not self.is_leader:
                return self._receive(f"{key}/{self.rank}", LEADER)
            for rank in range(1, self.job.size):
                self._send(f"{key}/{rank}", values[rank])
            return values[LEADER]

    def advance(self, count: int = 0) -> None:
        """Show that this rank is at work, so that the others go on waiting."""
        if (now := time.monotonic()) - self._last_sign > _CHECK_SECONDS:
            self._last_sign = now
            with contextlib.suppress(RuntimeError):  # the next message will tell
                self.job.put(f"{self._prefix}/progress", f"{self.rank} {now}".encode())

    def close(self) -> None:
        """The table may end with the leader's process, so that leaves last, and tidies up."""
        job, key = self.job, self._next_key()
        with contextlib.suppress(RuntimeError):
            if not self.is_leader:
                job.put(f"{key}/{self.rank}", b"left")
                return
            farewells = [f"{key}/{rank}" for rank in range(1, job.size)]
            awaited = farewells.copy()
            for waited in pauses():
                while awaited and job.get(awaited[-1]):
                    awaited.pop()
                if not awaited:
                    break
                if waited > _FAREWELL_SECONDS or self._has_died(len(awaited)):
                    return
            for used in [*self._keys, *farewells]:
                job.delete(used)

    def _next_key(self) -> str:
        if not self._round:
            introduce(self.job)
        self._round += 1
        return f"{self._prefix}/{self._round}"

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise self._error(f"the other ranks cannot be reached ({reason}).") from error

    def _error(self, cause: str) -> SourceError:
        return SourceError(self._label, f"{cause} What was saved before is whole.")

    def _send(self, key: str, value: Any) -> None:
        """The first piece says how many there are, and is put last."""
        data = zlib.compress(json.dumps(value).encode(), 1)
        pieces = [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]
        pieces[0] = len(pieces).to_bytes(_COUNT_BYTES) + pieces[0]
        for number in reversed(range(len(pieces))):
            self.job.put(f"{key}/{number}", pieces[number])
            self._keys.append(f"{key}/{number}")

    def _receive(self, key: str, sender: int) -> Any:
        first = self._await(f"{key}/0", sender)
        keys = [f"{key}/{number}" for number in range(int.from_bytes(first[:_COUNT_BYTES]))]
        self._keys += keys
        pieces = [first[_COUNT_BYTES:], *(self._await(later, sender) for later in keys[1:])]
        return json.loads(zlib.decompress(b"".join(pieces)))

    def _await(self, key: str, sender: int) -> bytes:
        job = self.job
        progress, progressed, checked = None, 0.0, 0.0
        for waited in pauses():
            if value := job.get(key):
                return value
            if waited - checked < _CHECK_SECONDS:
                continue
            checked, has_died = waited, self._has_died(sender)
            if failure := job.get(f"{self._prefix}/failure"):
                raise self._error(f"{failure.decode().rstrip('.')}.")
            if has_died and not job.get(key):
                raise self._error(f"rank {sender} has died.")
            if (sign := job.get(f"{self._prefix}/progress")) != progress:
                progress, progressed = sign, waited
            if waited - progressed > job.timeout:
                break
        raise self._error(
            f"rank {sender} has not answered for {job.timeout:.0f} s. It has hung or died, or did "
            "not make the same call, as every rank must."
        )

    def _has_died(self, rank: int) -> bool:
        name = self.job.get(f"process/{rank}")
        return bool(name and owners.has_died(name.decode()))
