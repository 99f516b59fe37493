"""A lock that neither a signal handler nor a fork can find taken for ever."""

from __future__ import annotations

import os
import threading
from typing import Any


class _Held(threading.local):
    count = 0


_held = _Held()


def holds_a_lock() -> bool:
    """Whether this thread does. A job that interrupts it cannot use others, which would wait."""
    return _held.count > 0


class SourceLock:
    """Re-entrant, and free again in a forked child or after pickling."""

    __slots__ = ("_locks",)

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}  # by process

    def __enter__(self) -> None:
        process = os.getpid()
        lock = self._locks.get(process) or self._locks.setdefault(process, threading.RLock())
        _held.count += 1
        try:
            lock.acquire()
        except BaseException:
            _held.count -= 1
            raise

    def __exit__(self, *_: object) -> None:
        if lock := self._locks.get(os.getpid()):
            lock.release()
        _held.count -= 1

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceLock, ()
