"""Trying again, for a bounded time, when a fault may pass."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from loadstone._errors import MissingFileError, SourceError, UsageError
from loadstone._storage.cancellation import pause
from loadstone._text import printable

T = TypeVar("T")

PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, *range(507, 600)})
FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5
_RETRY_SECONDS = 75  # an outage of a minute, with room to spare
_RETRY_SECONDS_WITH_COPY = 1
_LEAST_TRIES = 3
_LONGEST_STATED_WAIT = 330  # the Hub counts requests in windows of five minutes
_NOTICE_SECONDS = 10


class TransientError(Exception):
    """A fault that may pass. Its text holds no secret."""

    def __init__(self, cause: str, *, wait: float = 0, answered: bool = True) -> None:
        super().__init__(cause)
        self.wait = wait
        """The seconds that the server asked us to wait."""
        self.answered = answered
        """False if no server was heard from at all, as when this machine is offline."""


class UnreachableError(SourceError):
    """There is no answer to be had for now."""


class OfflineError(UnreachableError, MissingFileError):
    """The caller has asked that nothing be downloaded, and the cache lacks what is wanted."""


class NoAccessError(SourceError):
    """The Hub does not show a repository to this caller, who may yet have a copy of it."""


_use_copy: ContextVar[Callable[[TransientError], bool] | None] = ContextVar("copy", default=None)


@contextlib.contextmanager
def giving_up_early(when: Callable[[TransientError], bool] | None) -> Iterator[None]:
    """For a caller with a copy to fall back on: do not wait out the faults that `when` accepts."""
    token = _use_copy.set(when or _use_copy.get())
    try:
        yield
    finally:
        _use_copy.reset(token)


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        seconds = float(text or default)
        if 0 < seconds < 1e6:
            return seconds
    raise UsageError(f"{variable} is a number of seconds above zero, not {text!r}.")


class RetryPolicy:
    """The tries of one operation."""

    _last_notice = float("-inf")  # shared, since an outage stops many threads at once

    def __init__(self, label: str) -> None:
        self._label = label
        self._tries = 0
        self._first_fault = 0.0
        self._paused = 0.0

    def run(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except TransientError as fault:
                self.wait(fault)

    def wait(self, fault: TransientError) -> None:
        """Pause before the next try, or raise if there is to be none."""
        if not self._tries:
            self._first_fault = time.monotonic()
        self._tries += 1
        spent = max(self._paused, time.monotonic() - self._first_fault)
        if fault.wait > _LONGEST_STATED_WAIT:
            raise self._error(
                f"{fault}, and asks for a wait of {fault.wait:,.0f} s. Try again then."
            )
        if self._is_over(fault, spent):
            remedy = "Try again later." if fault.answered else "Check the address and the network."
            raise self._error(f"{fault}, and trying again did not help. {remedy}")
        # Spread out, so that workers do not return together. `random` is the caller's to seed.
        spread = 0.5 + os.urandom(1)[0] / 510
        backoff = min(FIRST_PAUSE * 2 ** min(self._tries - 1, 16), _LONGEST_PAUSE)
        seconds = max(fault.wait, backoff * spread)
        if spent + seconds > _NOTICE_SECONDS:
            self._notify(fault)
        self._paused += seconds
        if not pause(seconds):
            raise self._error(f"{fault}, and the job was stopped.")

    def _is_over(self, fault: TransientError, spent: float) -> bool:
        use_copy = _use_copy.get()
        limit = seconds_from("LOADSTONE_RETRY_TIME", _RETRY_SECONDS)
        if use_copy and use_copy(fault):
            return spent >= min(limit, _RETRY_SECONDS_WITH_COPY)
        return spent >= limit and self._tries >= _LEAST_TRIES

    def _notify(self, fault: TransientError) -> None:
        """Say why nothing moves. It is no warning, which a filter could turn into an error."""
        if time.monotonic() - RetryPolicy._last_notice > _RETRY_SECONDS:
            RetryPolicy._last_notice = time.monotonic()
            message = printable(f"{self._label}: {fault}. Waiting to try again.")
            logging.getLogger("loadstone").warning("%s", message)

    def _error(self, cause: str) -> UnreachableError:
        error = UnreachableError(self._label, cause)
        error.__suppress_context__ = True
        return error


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """A library's error, and those that it wraps."""
    while error is not None:
        yield error
        inner = (arg for arg in error.args if isinstance(arg, BaseException))
        error = error.__cause__ or next(inner, None)
