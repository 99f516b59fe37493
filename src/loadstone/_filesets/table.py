"""The file sets: ways in which several files make one checkpoint."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

# Each module is imported when its turn comes. It has:
#
#   claim(listing) -> list[str] | None
#       The names of the parts, or None if the folder is of another kind. Every folder that is
#       opened may be asked, so this looks at names and reads as little as it can.
#   assemble(listing, parts) -> Contents
#       The one whole. A part that is missing is damage.
#
# And it may have:
#
#   whole_of(file, contents) -> str | None
#       If a file that was opened alone is one of its parts: the set, as a message would name it.
#   assets_folder(listing) -> Listing | None
#       Where the config and the tokenizer are, if not beside the parts.
FILE_SETS: tuple[str, ...] = ("sharded", "megatron", "dcp", "zero", "meta", "orbax", "fsdp")


def file_sets() -> Iterator[Any]:
    for name in FILE_SETS:
        yield importlib.import_module(f"{__package__}.{name}")
