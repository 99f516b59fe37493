"""Finding the tensors that two checkpoints hold under different names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import prod

from loadstone._engine.boxes import flat_boxes
from loadstone._engine.sweep import Named, read_all
from loadstone._engine.views import view
from loadstone._inspecting.diff.tensors import compare_tensors
from loadstone._inspecting.layers import natural_order
from loadstone._tensors.tensor import Tensor, dtype_of, node_of

_SAMPLED = 16  # values from the middle of each


def find_renames(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, str]:
    """For names of `first`, one of `second` with equal values. Only likely pairs are read whole."""
    kinds = set(map(_kind, first.values())) & set(map(_kind, second.values()))
    ours, theirs = (_by_sample(side, kinds) for side in (first, second))
    likely = {
        name: other
        for key, names in ours.items()
        for name, other in zip(names, theirs.get(key, ()), strict=False)
    }
    found = compare_tensors({name: (first[name], second[other]) for name, other in likely.items()})
    return {name: likely[name] for name in first if name in found and found[name].equal}


def _kind(tensor: Tensor) -> Hashable:
    return dtype_of(tensor), tensor.shape


def _by_sample(tensors: Mapping[str, Tensor], kinds: set[Hashable]) -> dict[Hashable, list[str]]:
    names, samples = [], list[Named]()
    for name in sorted(tensors, key=natural_order):
        node, count = node_of(tensors[name]), prod(tensors[name].shape)
        if _kind(tensors[name]) in kinds and count and not node.problem():
            box = next(flat_boxes(node.shape, count // 2, min(count, count // 2 + _SAMPLED)))
            names.append(name)
            samples.append((name, view(node, box, tuple(range(len(box))))))
    groups: dict[Hashable, list[str]] = {}
    for name, values in zip(names, read_all(samples, thorough=False), strict=True):
        groups.setdefault((_kind(tensors[name]), values.tobytes()), []).append(name)
    return groups
