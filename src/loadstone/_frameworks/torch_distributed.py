"""Which part of a torch DTensor this process holds."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from loadstone._errors import MismatchError

Spans = list[range]
"""The indexes held along one axis, in their local order."""


def is_distributed(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(array: Any) -> Any:
    # In this order: detaching the DTensor itself goes through its slow dispatch.
    return array.to_local().detach()


def local_part(array: Any) -> tuple[Any, list[Spans]]:
    """The plain tensor that holds this rank's values, and where they lie in the whole."""
    local, mesh = local_tensor(array), array.device_mesh
    held = [[range(size)] for size in array.shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # this rank is not in the mesh
        return local, [[]]
    for number, (placement, rank) in enumerate(zip(array.placements, coordinate, strict=True)):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise MismatchError(
                f"a DTensor placed as {placement} does not hold plain slices. Redistribute it to "
                "Shard or Replicate."
            )
        # A strided shard is a shard of each of the parts that a later axis of the mesh makes.
        spans, parts = held[placement.dim], int(getattr(placement, "split_factor", 1))
        held[placement.dim] = [
            span
            for part in range(parts)
            for span in _chunk(_chunk(spans, part, parts), rank, mesh.size(number))
        ]
    shape = tuple(sum(map(len, spans)) for spans in held)
    if shape != tuple(local.shape) and (0 not in shape or local.numel()):
        raise MismatchError(
            f"this rank's part has shape {tuple(local.shape)}, but its placements "
            f"{array.placements} give {shape}. Shard it as torch.chunk does."
        )
    return local, held


def tiles_of(held: list[Spans]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """For each box that a rank holds: where it starts in the whole, and its index in the part."""
    axes = []
    for spans in held:
        ends = itertools.accumulate(map(len, spans))
        pairs = zip(spans, ends, strict=True)
        axes.append([(span.start, slice(end - len(span), end)) for span, end in pairs])
    for tile in itertools.product(*axes):
        yield tuple(start for start, _ in tile), tuple(part for _, part in tile)


def replica_of(array: Any) -> tuple[int, int]:
    """Which of the copies of its part this rank holds, and how many there are."""
    mesh, replica, replicas = array.device_mesh, 0, 1
    for axis, rank in enumerate(mesh.get_coordinate() or ()):
        if array.placements[axis].is_replicate():
            replica, replicas = replica * mesh.size(axis) + rank, replicas * mesh.size(axis)
    return replica, replicas


def _chunk(spans: Spans, rank: int, world: int) -> Spans:
    """As `torch.chunk` would cut the spans laid end to end."""
    step = -(-sum(map(len, spans)) // world)
    start, kept = rank * step, []
    for span in spans:
        kept.append(span[max(start, 0) : max(start + step, 0)])
        start -= len(span)
    return [span for span in kept if span]


def replicated(like: Any, local: Any) -> Any:
    """A DTensor on the same mesh of which every rank holds the whole."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)
