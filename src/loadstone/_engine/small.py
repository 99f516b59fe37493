"""Reading many small tensors as plain bytes, where the engine's work for each would dominate."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeVar

from loadstone._engine.node import Node
from loadstone._engine.reader import Reader, blame
from loadstone._engine.stored import Stored
from loadstone._errors import DamagedError
from loadstone._storage.base import Extent, Root

FEWEST = 256
"""With fewer such tensors, the engine's threads do as well."""
_SMALL = 32 << 10
_WINDOW = 4 << 20  # read at once
_BATCH = 512  # tensors, and so 16 MiB at most

T = TypeVar("T")
Small = tuple[str | None, Node, Extent]
"""A name, a node and its `small_extent`. Plain tuples, as there are very many."""


def small_extent(node: Node) -> Extent | None:
    """Where the tensor is, if it is a few bytes in a row of a local file that need no decoding."""
    if type(node) is not Stored or node.strides is not None:
        return None
    source, size = node.source, prod(node.shape) * node.dtype.itemsize
    if not 0 < size <= _SMALL or not node.byteorder == sys.byteorder == "little":
        return None
    if size != source.size and source is not source.root:
        return None
    extent = source.extent(node.offset, node.offset + size)
    return None if extent.root.threads or extent.end - extent.start > 2 * _SMALL else extent


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def read_small(tensors: Sequence[Small], reader: Reader) -> list[bytearray]:
    """The bytes of each of one batch. Neighbours share a read."""
    found = [bytearray(prod(node.shape) * node.dtype.itemsize) for _, node, _ in tensors]
    places: dict[Root, list[tuple[int, int, int]]] = {}
    for index, (_, _, (root, start, end)) in enumerate(tensors):
        places.setdefault(root, []).append((start, end, index))
    try:
        for root, own in places.items():
            for start, end, indexes in _windows(sorted(own), root.gap):
                with root.holding(start, end) if indexes[1:] else contextlib.nullcontext():
                    for index in indexes:
                        reader.name, node, _ = tensors[index]
                        assert isinstance(node, Stored)
                        reader.read(node.source, node.offset, memoryview(found[index]))
    except DamagedError as error:
        raise blame(error, reader.name) from None
    return found


def _windows(places: list[tuple[int, int, int]], gap: int) -> Iterator[tuple[int, int, list[int]]]:
    """Neighbours in the source, with the range that covers them."""
    start, end, _ = places[0]
    indexes: list[int] = []
    for first, last, index in places:
        if first > end + gap or last - start > _WINDOW:
            yield start, end, indexes
            start, end, indexes = first, last, []
        indexes.append(index)
        if last > end:
            end = last
    yield start, end, indexes
