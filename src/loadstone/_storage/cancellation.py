"""Pauses that end when the job that a thread works for has failed or been interrupted."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


class _Jobs(threading.local):
    checks: tuple[Callable[[], object], ...] = ()


_jobs = _Jobs()


@contextlib.contextmanager
def cancelled_when(check: Callable[[], object]) -> Iterator[None]:
    """Within the block, this thread's pauses end as soon as `check` gives a true value."""
    before = _jobs.checks
    _jobs.checks = (*before, check)
    try:
        yield
    finally:
        _jobs.checks = before


def cancellation_check() -> Callable[[], bool]:
    """Whether this thread's job is cancelled, as a function that its helper threads can call."""
    checks = _jobs.checks
    return lambda: any(check() for check in checks)


def pause(seconds: float) -> bool:
    """Sleep. False if the job was cancelled, so that waiting is of no more use."""
    cancelled = cancellation_check()
    step = _POLL_SECONDS if _jobs.checks else seconds
    while seconds > 0 and not cancelled():
        time.sleep(min(step, seconds))
        seconds -= step
    return not cancelled()
