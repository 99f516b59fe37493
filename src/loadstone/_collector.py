"""Pausing the garbage collector while many small objects are made."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """An index is many small objects and no garbage; searching them takes a third of the time.

    Only the caller that found the collector on turns it on again, so threads may overlap.
    """
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        try:
            gc.enable()
        finally:  # a signal's handler can raise between any two steps
            gc.enable()
            _pauses.discard(pause)


def _after_fork() -> None:
    """The thread that paused it does not exist in the child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
