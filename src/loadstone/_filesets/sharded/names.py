"""The names of the files that ranks save together, and of the chunks in them."""

from __future__ import annotations

import re

FORMAT = "loadstone-ranks"
KIND = "what several ranks saved together"
INDEX = "loadstone.json"
UNFINISHED = "loadstone.unfinished"
"""There from before the first rank's file until after the index, so a cut-off save is no damage."""
RANK_FILE = re.compile(r"rank-[0-9]{5,9}\.(?P<save>[0-9a-f]{12})\.safetensors")


def rank_file(rank: int, save: str) -> str:
    return f"rank-{rank:05}.{save}.safetensors"


def chunk_name(name: str, origin: tuple[int, ...]) -> str:
    return f"{name}@{','.join(map(str, origin))}"


def parse_chunk(stored: str) -> tuple[str, tuple[int, ...]]:
    """The tensor's name, and where the chunk starts. Raises ValueError for any other name."""
    name, origin = stored.rsplit("@", 1)
    return name, tuple(map(int, origin.split(","))) if origin else ()
