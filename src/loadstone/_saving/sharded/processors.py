"""Sharing out a machine's processors among the ranks that save on it at the same time.

Writing from memory is all processor work, so more threads than processors only take turns.
"""

from __future__ import annotations

import zlib
from collections import Counter

from loadstone._engine.threads import allowed_processors, processors
from loadstone._storage.sinks import owners

Pool = tuple[str, int]
"""A name that is the same for ranks that run on the same processors, and how many those are."""


def own_pool() -> Pool:
    allowed = sorted(allowed_processors())
    return f"{owners.machine()}-{zlib.crc32(repr(allowed).encode()):08x}", processors()


def share_out(pools: list[Pool]) -> list[int | None]:
    """The most threads for each rank. None for one that has its processors to itself."""
    ranks = Counter(name for name, _ in pools)
    return [max(1, size // ranks[name]) if ranks[name] > 1 else None for name, size in pools]
