"""Running work on threads that last no longer than the call."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from loadstone._storage.cancellation import cancellation_check, cancelled_when
from loadstone._storage.locks import holds_a_lock

T = TypeVar("T")

_LOOK_AGAIN = 0.05  # seconds: a wait that a signal handler forks in must end in the child too


def allowed_processors() -> set[int]:
    """The numbers of those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def processors() -> int:
    return len(allowed_processors())


def local_threads() -> int:
    """One for each processor, and enough that a disk has work while some of them compute."""
    return max(4, processors())


def run_all(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `work` on each item, taking items only as threads come free.

    The first error, or whatever a signal handler raises, stops the rest, and is raised once no
    thread is at work.
    """
    pending = iter(items)
    first = list(itertools.islice(pending, threads))
    pending = itertools.chain(first, pending)
    if len(first) < 2 or holds_a_lock():
        for item in pending:
            work(item)
        return
    lock, process = threading.Lock(), os.getpid()
    errors: list[BaseException] = []
    # Thread.join and Thread.start cannot be trusted once interrupted, so each helper signs in
    # before it looks for work. One that starts late finds the job over.
    at_work: set[int] = set()
    ended: list[None] = []
    left: queue.SimpleQueue[None] = queue.SimpleQueue()
    over, cancelled = False, cancellation_check()

    def drain() -> None:
        with cancelled_when(lambda: errors or cancelled()):  # ends a wait for the network
            while not errors and not over:
                with lock:
                    taken = list(itertools.islice(pending, 1))
                if not taken:
                    return
                work(taken[0])

    def help_out() -> None:
        at_work.add(threading.get_ident())
        try:
            drain()
        except BaseException as error:
            errors.append(error)
        finally:
            at_work.remove(threading.get_ident())
            ended.append(None)
            left.put(None)

    helpers: list[threading.Thread] = []
    try:
        # Signal handlers run on the main thread. It only waits, so that a job which one of them
        # starts finds no lock held by the code that it interrupted.
        is_main = threading.current_thread() is threading.main_thread()
        _start(helpers, help_out, len(first) if is_main else len(first) - 1)
        if not is_main or not helpers:
            drain()
        while len(ended) < len(helpers) and os.getpid() == process:
            _wait(left)
    except BaseException as error:
        errors.insert(len(errors) if isinstance(error, Exception) else 0, error)
    finally:
        over = True
        while True:
            try:
                while at_work and os.getpid() == process:
                    _wait(left)
                while helpers:
                    helpers.pop().join()
                break
            except BaseException as error:
                errors.insert(0, error)
    if os.getpid() != process and not errors:
        raise RuntimeError("a job cannot go on in a process that was forked in the middle of it")
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # the traceback leads back here, and the cycle would hold the buffers


def _start(helpers: list[threading.Thread], target: Callable[[], None], count: int) -> None:
    for _ in range(count):
        # Other threads take a process-wide lock as they start and end, which a signal handler
        # may find held by the code that it interrupted.
        helper = threading.Thread(target=target, name="loadstone", daemon=True)
        try:
            helper.start()
        except RuntimeError:  # no more threads, or the interpreter is exiting: do with fewer
            return
        helpers.append(helper)


def _wait(left: queue.SimpleQueue[None]) -> None:
    with contextlib.suppress(queue.Empty):
        left.get(timeout=_LOOK_AGAIN)
