"""Saving a tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._models.model import Model
from loadstone._saving.documents import make_document, text_metadata
from loadstone._saving.publish import Plan, WriteReport
from loadstone._saving.targets import PathLike, parse_target
from loadstone._trees.collect import collect
from loadstone._trees.plain import Notes


def save(
    tree: Any,
    target: PathLike,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    tied: str = "once",
) -> WriteReport:
    """Write any nesting of containers, plain values, tensors and objects with state, atomically.

    The suffix picks the format; a folder, or a name with no suffix, gets safetensors. A tensor
    with several names is stored once, or under each with `tied="copy"`. A Checkpoint keeps
    its own metadata unless other is given.
    """
    place, notes = parse_target(target), Notes()
    if isinstance(tree, Checkpoint):
        model = model_of(tree)
        if metadata is None:
            metadata = text_metadata(model) or None
    else:
        model = Model.in_memory(collect(tree, notes))
    document = make_document(model, place.writer, notes, metadata=metadata, tied=tied)
    plan = Plan(document, place, max_shard_size, notes)
    plan.write()
    return plan.report
