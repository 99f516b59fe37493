"""Whether two things in a checkpoint are the same, where the live state has only one."""

from __future__ import annotations

from loadstone._engine.boxes import Box
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import require_readable, sweep
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._training.restoring.saved import Saved


def same_values(name: str, first: Node, second: Node) -> bool:
    """Every byte is compared, in fixed memory. A stored tie costs no read."""
    if first.identity() == second.identity():
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    require_readable([(name, second)])
    differences: list[Box] = []

    def visit(index: int, box: Box, reader: Reader) -> None:
        if (
            not differences
            and first.take(box, reader).tobytes() != second.take(box, reader).tobytes()
        ):
            differences.append(box)

    sweep([(name, first)], visit)
    return not differences


def same_at(saved: Saved, first: str | None, second: str | None) -> bool:
    """Whether the checkpoint holds the same at two paths."""
    ours, theirs = saved.leaves_at(first), saved.leaves_at(second)
    if ours.keys() != theirs.keys():
        return False
    for key, one in ours.items():
        other = theirs[key]
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            if not same_values(f"{first}{key}", node_of(one), node_of(other)):
                return False
        elif one is not other and repr(one) != repr(other):  # by their text, NaNs are equal
            return False
    return True
