"""DeepSpeed ZeRO: names and shapes in a model file, and values in each rank's optimizer file."""

from __future__ import annotations

import re

from loadstone._filesets.listing import Listing
from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents

_PART = re.compile(
    r"(bf16_|fp16_)?(zero_pp|expp)_rank_\d+_mp_rank_\d+_(optim|model)_states\.pt"
    r"|(layer_.*|expert_.*|mp_rank_(?!00_)\d+_)model_states\.pt"
)
# Asked for one by one where a folder cannot be listed.
_FIRST = [f"{prefix}zero_pp_rank_0_mp_rank_00_optim_states.pt" for prefix in ("bf16_", "")]


def claim(listing: Listing) -> list[str] | None:
    if not listing.names:
        return list(filter(listing.has, _FIRST)) or None
    return list(filter(_PART.fullmatch, listing.names)) or None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    from loadstone._filesets.zero.model import read_model

    return read_model(listing, parts)


def whole_of(file: Input, contents: Contents) -> str | None:
    match contents.tree:
        case {"optimizer_state_dict": {"partition_count": _}}:
            is_part = True
        case {"module": _, "mp_world_size": int(size), "ds_version": _}:
            # Below stage 3, a model file holds all of a model that is not cut in other ways.
            is_part = size > 1 or bool(_PART.fullmatch(file.name))
        case _:
            is_part = bool(_PART.fullmatch(file.name))
    return f"the DeepSpeed ZeRO checkpoint in {file.folder.label}" if is_part else None
