"""Holding NumPy's BLAS to one thread, so that its sums do not follow the machine."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from loadstone._numpy import np


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    np.empty(0)  # NumPy has to have loaded its BLAS
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, threads: int) -> None:
    if library.num_threads == threads:
        return
    # From threadpoolctl 3.8, OpenBLAS obeys only the thread that set its limit last.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(threads)
    release(force=True)


class _Limit:
    """The number of threads is the process's, so the last product to end puts it back."""

    def __init__(self) -> None:
        self.before: list[tuple[Any, int]] = []
        self.forget_users()

    def forget_users(self) -> None:
        self.lock = threading.RLock()  # a signal handler may start a job of its own
        self.users: set[object] = set()


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.forget_users)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    libraries, user = _libraries(), object()
    try:
        with _limit.lock:
            _limit.users.add(user)
            _limit.before = _limit.before or [(each, each.num_threads) for each in libraries]
            for library in libraries:  # every time: with OpenMP, each thread has its own number
                _set_threads(library, 1)
        yield
    finally:
        with _limit.lock:
            _limit.users.discard(user)
            if not _limit.users:
                for library, threads in _limit.before:
                    _set_threads(library, threads)
                _limit.before = []
