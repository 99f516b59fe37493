"""Finding the names that stand for one tensor."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from loadstone._tensors.tensor import Tensor, node_of


def same_tensors(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """All the names, grouped by the tensor that they stand for."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(node_of(tensor).identity(), []).append(name)
    return list(groups.values())


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The groups of several names."""
    hashes = {hash(node_of(tensor).identity()) for tensor in tensors.values()}
    if len(hashes) == len(tensors):  # the usual case, in a fraction of the time and memory
        return []
    return [names for names in same_tensors(tensors) if len(names) > 1]
