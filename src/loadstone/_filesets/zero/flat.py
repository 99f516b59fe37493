"""Cutting parameters out of the flat vectors that ZeRO's ranks hold."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from math import prod
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._errors import DamagedError
from loadstone._filesets.rank_files import ONE_SAVE, RankReader, side_by_side, whole_number
from loadstone._tensors.tensor import Tensor, dtype_of

Shapes = dict[str, Shape]
Vectors = Sequence[Sequence[Tensor]]
"""For each rank, its flat vectors."""


class _Chain:
    """Tensors end to end along their last axis. A cut refers only to those that it touches."""

    def __init__(self, links: Sequence[Tensor]) -> None:
        self._links = links
        self._starts = list(itertools.accumulate((link.shape[-1] for link in links), initial=0))
        self.size = self._starts[-1]

    def cut(self, start: int, size: int) -> Tensor:
        if not size:
            return self._links[0][..., :0]
        first = bisect.bisect_right(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, start + size)
        parts = [
            link[..., max(0, start - at) : start + size - at]
            for link, at in zip(self._links[first:last], self._starts[first:last], strict=True)
        ]
        return side_by_side(parts, parts[0].ndim - 1)


def cut_groups(
    reader: RankReader, groups: list[Shapes], vectors: Vectors, paddings: Any
) -> dict[str, Tensor]:
    """Stages 1 and 2: a group's parameters lie end to end, and each rank has a run of them."""
    if any(len(own) != len(groups) for own in vectors):
        raise _misfit(reader, f"{len(groups):,} optimizer groups", "another number")
    if paddings is None:
        paddings = [[0] * len(shapes) for shapes in groups]
    if not _pads_each(paddings, groups):
        raise _misfit(reader, "a padding for each parameter", "others")
    alignment = 2 * len(vectors)
    tensors = {}
    for index, shapes in enumerate(groups):
        runs = [own[index] for own in vectors]
        if len({dtype_of(run) for run in runs}) > 1:
            raise _misfit(reader, "one dtype", "several")
        chain = _Chain(runs)
        sizes = [prod(shape) for shape in shapes.values()]
        steps = [size + padding for size, padding in zip(sizes, paddings[index], strict=True)]
        *starts, end = itertools.accumulate(steps, initial=0)
        needed = starts[-1] + sizes[-1] if sizes else 0
        if not needed <= chain.size <= end + -end % alignment:
            raise _misfit(reader, f"{end:,} values in group {index}", f"{chain.size:,}")
        for (name, shape), start, size in zip(shapes.items(), starts, sizes, strict=True):
            tensors[name] = chain.cut(start, size).reshape(shape)
    return tensors


def _pads_each(paddings: Any, groups: list[Shapes]) -> bool:
    if not isinstance(paddings, list) or len(paddings) != len(groups):
        return False
    return all(
        isinstance(own, list) and len(own) == len(shapes) and None not in map(whole_number, own)
        for own, shapes in zip(paddings, groups, strict=True)
    )


def cut_partitions(reader: RankReader, shapes: Shapes, vectors: Vectors) -> dict[str, Tensor]:
    """Stage 3: each rank has an equal share of every parameter, the last ones padded."""
    ranks = len(vectors)
    if len({len(own) for own in vectors}) > 1 or len(set(map(dtype_of, vectors[0]))) != 1:
        raise _misfit(reader, "the same flat groups on every rank", "others")
    # With a row for each rank, a parameter is a range of columns, however many ranks there are.
    matrices = [
        reader.joined("fp32_flat_groups", [run[None] for run in runs], 0)
        for runs in zip(*vectors, strict=True)
    ]
    chain = _Chain(matrices)
    shares = [-(-prod(shape) // ranks) for shape in shapes.values()]
    *starts, end = itertools.accumulate(shares, initial=0)
    if end != chain.size:
        raise _misfit(reader, f"{end:,} values on each rank", f"{chain.size:,}")
    return {
        name: unpadded(chain.cut(start, share), shape)
        for (name, shape), start, share in zip(shapes.items(), starts, shares, strict=True)
    }


def unpadded(shares: Tensor, shape: Shape) -> Tensor:
    """A parameter, from all the ranks' shares in order."""
    return shares.reshape(prod(shares.shape))[: prod(shape)].reshape(shape)


def _misfit(reader: RankReader, wanted: str, found: str) -> DamagedError:
    return DamagedError(
        reader.label,
        f"its DeepSpeed model file calls for {wanted}, but the optimizer files hold {found}. "
        f"{ONE_SAVE}",
    )
