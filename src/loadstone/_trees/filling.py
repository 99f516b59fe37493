"""Which live objects a restore is filling, so that nothing saves them half filled.

A signal handler or another thread can ask for a save at any moment, and cannot wait.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from loadstone._errors import UsageError
from loadstone._text import quoted
from loadstone._trees.naming import SCALARS

_restores: dict[object, dict[int, Any]] = {}
"""For each restore under way, its objects by their ids."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restores.clear)


@contextlib.contextmanager
def filling(objects: Iterable[Any]) -> Iterator[None]:
    token = object()
    # Python shares equal constants between objects that have nothing to do with each other.
    own = {id(o): o for o in objects if type(o) not in SCALARS and type(o) is not tuple}
    try:
        _restores[token] = own
        yield
    finally:
        _restores.pop(token, None)


def require_whole(node: Any, path: str | None) -> None:
    if _restores and any(id(node) in objects for objects in _restores.copy().values()):
        raise UsageError(
            f"{quoted(path) if path else 'the state'} is being restored, so it may be part old and "
            "part new, and was not saved. What it is restored from is whole, and nothing is lost."
        )
