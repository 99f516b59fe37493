"""Several requests at once, on threads that last no longer than the call.

concurrent.futures is of no use here: it has locks that a signal handler may find taken, and it
refuses work while the interpreter exits, which is when a last save is made.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from loadstone._storage.cancellation import cancellation_check, cancelled_when

T = TypeVar("T")


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int = 16) -> None:
    """The first error stops the rest, and is raised once no thread is at work."""
    pending = deque(items)
    errors: list[BaseException] = []
    cancelled = cancellation_check()

    def drain() -> None:
        with cancelled_when(lambda: errors or cancelled()):
            while not errors:
                try:
                    item = pending.popleft()
                except IndexError:
                    return
                try:
                    work(item)
                except BaseException as error:
                    errors.append(error)

    count = min(threads, len(pending)) - 1
    helpers = [threading.Thread(target=drain, name="loadstone") for _ in range(count)]
    try:
        with contextlib.suppress(RuntimeError):  # no more threads: this one carries on
            for helper in helpers:
                helper.start()
        drain()
    except BaseException as error:
        errors.append(error)
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as error:  # from a signal handler
                errors.insert(0, error)
    if errors:
        raise errors[0]
