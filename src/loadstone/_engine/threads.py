"""Running work on threads that last no longer than the call."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_threads() -> int:
    """One for each processor, and enough that a disk has work while some of them compute."""
    return max(4, processors())


def run_all(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `work` on each item, taking items only as threads come free.

    The first error, or Ctrl-C, stops the rest, and is raised once no thread is at work.
    """
    pending = iter(items)
    first = list(itertools.islice(pending, threads))
    pending = itertools.chain(first, pending)
    lock = threading.Lock()
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors:
                with lock:
                    taken = list(itertools.islice(pending, 1))
                if not taken:
                    return
                work(taken[0])
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        for _ in first[1:]:
            helper = threading.Thread(target=drain, name="loadstone")
            helper.start()
            helpers.append(helper)
    except RuntimeError:  # no more threads, or the interpreter is exiting: this one carries on
        pass
    except BaseException as error:
        errors.append(error)
    drain()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except KeyboardInterrupt as error:
                errors.insert(0, error)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # the traceback leads back here, and the cycle would hold the buffers
