"""Whether tensors hold the same bits, in fixed memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from loadstone._engine.boxes import Box
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import sweep
from loadstone._tensors.tensor import Tensor, node_of


class _DifferenceError(Exception):
    """Ends the sweep at the first piece that differs."""


def same_bits(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    nodes = [(node_of(left), node_of(right)) for left, right in pairs]
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in nodes):
        return False
    nodes = [(a, b) for a, b in nodes if a.identity() != b.identity()]

    def visit(index: int, box: Box, reader: Reader) -> None:
        left, right = (node.take(box, reader).tobytes() for node in nodes[index])
        if left != right:
            raise _DifferenceError

    with contextlib.suppress(_DifferenceError):
        sweep([(None, left) for left, _ in nodes], visit)
        return True
    return False
