"""Saving a tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._models.model import Model
from loadstone._saving.planning import Options, Planner
from loadstone._saving.report import WriteReport
from loadstone._saving.targets import TargetLike, parse_target
from loadstone._sizes import parse_size
from loadstone._tensors.resident import Resident
from loadstone._tensors.sharded import any_sharded
from loadstone._tensors.tensor import node_of
from loadstone._transforms.state_dicts import as_state_dicts
from loadstone._trees.collect import collect
from loadstone._trees.plain import Notes


def save(
    tree: Any,
    target: TargetLike,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    tied: str = "once",
    format: str | None = None,
) -> WriteReport:
    """Write tensors and plain values, atomically and with no pickled code.

    If the tree holds DTensors or JAX arrays that span processes, call it on every rank with the
    same folder. Each rank writes its own part, and returns once all parts are durable.

    Args:
        tree: Any nesting of containers, plain values, tensors, arrays and objects with state. A
            `Checkpoint` from a model folder takes its config and tokenizer along to a folder.
        target: A file, whose suffix picks the format; a folder, which gets safetensors; the URL
            of either in an object store; or a binary file object, which is left open.
        metadata: Text to store in the file. A `Checkpoint` keeps its own unless this is given.
        max_shard_size: Write shards of at most this, such as "5GB", with an index.
        tied: "once" stores a tensor with several names once, and "copy" under each name.
        format: "safetensors", "torch", "gguf", "npz" or "paddle", where the suffix does not say.

    Returns:
        What was written, and what changed on the way.

    Raises:
        MismatchError: The format cannot hold a value. Nothing has been written.
        SourceError: Writing failed. The target is as it was.

    Example:
        >>> loadstone.save({"model": model, "step": 7}, "state.safetensors")
    """
    place, notes = parse_target(target, format), Notes()
    is_checkpoint = isinstance(tree, Checkpoint)
    if is_checkpoint:
        model = as_state_dicts(model_of(tree), keep_others=True)
    else:
        model = Model.in_memory(collect(tree, notes, sharded=True))
    options = Options(
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        tied=tied,
        metadata=metadata,
        is_torch=not is_checkpoint and _has_torch_tensors(model),
    )
    if any_sharded(model.tensors.values()):
        from loadstone._saving.sharded.saving import save_sharded

        return save_sharded(model, place, options, notes)
    planner = Planner(place, options, notes)
    report = planner.add(model)
    planner.plan.write()
    return report


def _has_torch_tensors(model: Model) -> bool:
    leaves = (leaf for tensor in model.tensors.values() for leaf in node_of(tensor).leaves())
    return any(isinstance(leaf, Resident) and leaf.framework.name == "torch" for leaf in leaves)
