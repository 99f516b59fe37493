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
    _join(helpers, errors)


def for_each_lazily(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """As `for_each`, but this thread makes each item, and only when a thread is free for it."""
    running: deque[threading.Thread] = deque()
    errors: list[BaseException] = []
    cancelled = cancellation_check()

    def run(item: T) -> None:
        try:
            with cancelled_when(lambda: errors or cancelled()):
                work(item)
        except BaseException as error:
            errors.append(error)

    try:
        for item in items:
            running.append(threading.Thread(target=run, args=(item,), name="loadstone"))
            try:
                running[-1].start()
            except RuntimeError:  # no more threads
                running.pop()
                run(item)
            del item
            if len(running) >= threads:
                running[0].join()
                running.popleft()
            if errors:
                break
    except BaseException as error:
        errors.append(error)
    _join(running, errors)


def _join(threads: Iterable[threading.Thread], errors: list[BaseException]) -> None:
    for thread in threads:
        while thread.is_alive():
            try:
                thread.join()
            except BaseException as error:  # from a signal handler
                errors.insert(0, error)
    if errors:
        raise errors[0]
