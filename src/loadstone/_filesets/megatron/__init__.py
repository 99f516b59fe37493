"""Megatron: a distributed checkpoint with common.pt, or a folder mp_rank_TT[_PPP] for each rank."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from loadstone._errors import FormatError
from loadstone._filesets import dcp
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import RankReader, holds, whole_number
from loadstone._formats.reading import Input
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import SCALARS
from loadstone._trees.opaque import Opaque, attributes, brief

KIND = "a Megatron checkpoint"
RANK_FOLDER = r"mp_rank_[0-9]{2,6}(_[0-9]{3,6}){0,2}"
RANK_FILE = "model_optim_rng.pt"
BACKENDS = "metadata.json"
_COMMON = "common.pt"
_LONGEST_SETTING = 64  # items in a list; longer ones name data sets, and say nothing of the model


def claim(listing: Listing) -> list[str] | None:
    if holds(listing, _COMMON) and holds(listing, BACKENDS):
        return [_COMMON]
    if listing.names:
        return [name for name in listing.names if re.fullmatch(RANK_FOLDER, name)] or None
    firsts = ("mp_rank_00", "mp_rank_00_000")
    return [name for name in firsts if listing.has(f"{name}/{RANK_FILE}")] or None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    if parts == [_COMMON]:
        return _read_distributed(listing)
    from loadstone._filesets.megatron.ranks import read_ranks

    return read_ranks(listing, parts)


def _read_distributed(listing: Listing) -> Contents:
    """Its tensors are whole already, and keep the names and the stacking that they have."""
    backends = listing.json(BACKENDS)
    backend = backends.get("sharded_backend") if isinstance(backends, dict) else None
    if backend != "torch_dist":
        raise FormatError(
            listing.label,
            f"this is {KIND} with the backend {quoted(str(backend))}, which loadstone does not "
            "read. Load it with Megatron, and save it with --ckpt-format torch_dist.",
        )
    reader = RankReader(listing, KIND)
    common = reader.read(_COMMON).state
    contents = dcp.assemble(listing, dcp.claim(listing) or reader.require([".metadata"]))
    return replace(
        contents,
        metadata=counters_of(common),
        records=[*contents.records, *reader.records],
        config=settings_of(common),
        layout="megatron",
    )


def whole_of(file: Input, contents: Contents) -> str | None:
    state = contents.tree
    if not isinstance(state, dict) or "args" not in state or "iteration" not in state:
        return None
    if "model" not in state and "model0" not in state:
        return None
    if parallel_sizes(settings_of(state) or {}) == (1, 1, 1):
        return None
    return f"the Megatron checkpoint in the folder above {file.folder.label}"


def parallel_sizes(settings: dict[str, Any]) -> tuple[int, int, int]:
    """The numbers of tensor-parallel ranks, pipeline stages and expert-parallel ranks."""

    def size(*keys: str) -> int:
        return next(filter(None, (whole_number(settings.get(key)) for key in keys)), 1)

    return (
        size("tensor_model_parallel_size", "model_parallel_size"),
        size("pipeline_model_parallel_size"),
        size("expert_model_parallel_size"),
    )


def settings_of(state: dict[Any, Any]) -> dict[str, Any] | None:
    """The run's arguments, as JSON can hold them."""
    args = state.get("args")
    values = attributes(args) if type(args) is Opaque else args
    if not isinstance(values, dict):
        return None
    settings = {key: _setting(value) for key, value in values.items() if type(key) is str}
    return {**settings, "checkpoint_version": _setting(state.get("checkpoint_version", 0))}


def _setting(value: Any, *, nested: bool = False) -> Any:
    if type(value) in SCALARS - {bytes, complex, int} or (
        type(value) is int and abs(value) < 1 << 64
    ):
        return value
    if type(value) in (list, tuple) and not nested and len(value) <= _LONGEST_SETTING:
        return [_setting(item, nested=True) for item in value]
    return brief(value)


def counters_of(state: dict[Any, Any]) -> dict[str, Any]:
    iteration = whole_number(state.get("iteration"))
    return {} if iteration is None else {"iteration": iteration}
