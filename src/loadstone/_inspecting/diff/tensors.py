"""Comparing the values of pairs of tensors, in fixed memory."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from typing import Any

from loadstone._codecs.floats import KERNEL_TYPES, Typed
from loadstone._codecs.sums import compare
from loadstone._collector import no_collections
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node
from loadstone._engine.reader import ChecksumTracker, Reader
from loadstone._engine.small import FEWEST, batches, read_small, small_extent
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import sweep
from loadstone._engine.views import transpose
from loadstone._inspecting.diff.distance import Distance, Figures, figures_of, measure
from loadstone._inspecting.diff.report import TensorDiff, relative
from loadstone._inspecting.numbers import fits_float32, steps
from loadstone._numpy import np
from loadstone._progress import progress_bar
from loadstone._storage.base import Extent
from loadstone._tensors.tensor import Tensor, node_of

Pairs = Mapping[str, tuple[Tensor, Tensor]]


def compare_tensors(
    pairs: Pairs, rtol: float = 0, atol: float = 0, progress: bool = False
) -> dict[str, TensorDiff]:
    with no_collections():
        found = _compare_small(pairs, rtol, atol) if len(pairs) >= FEWEST else {}
    work: dict[Hashable, _Pair] = {}  # tied tensors are compared once
    pair_of: dict[str, _Pair] = {}
    rest = [name for name in pairs if name not in found]
    for name in rest:
        a, b = map(node_of, pairs[name])
        if a.shape == b.shape and (0 in a.shape or not (a.problem() or b.problem())):
            key = a.identity(), b.identity()
            pair_of[name] = work.get(key) or work.setdefault(key, _Pair(name, a, b))
    _measure([pair for pair in work.values() if pair.nbytes], rtol, atol, progress)
    for name in rest:
        figures = pair_of[name].distance.figures() if name in pair_of else None
        found[name] = _entry(*pairs[name], figures, bool(rtol or atol))
    return {name: found[name] for name in pairs} if rest else found


def _entry(first: Tensor, second: Tensor, figures: Figures | None, is_lenient: bool) -> TensorDiff:
    a, b = node_of(first), node_of(second)
    sides = a.shape, b.shape, a.dtype.name, b.dtype.name, first.encoding, second.encoding
    if figures is None:
        problem = str(a.problem() or b.problem()) if a.shape == b.shape else None
        return TensorDiff(False, *sides, unreadable=problem)
    equal = not figures.mismatched and (a.dtype is b.dtype or is_lenient)
    numbers = (*figures, relative(figures.l2, figures.norm_a))
    fields: tuple[Any, ...] = (equal, *sides, *numbers)
    return TensorDiff(*fields)


def _compare_small(pairs: Pairs, rtol: float, atol: float) -> dict[str, TensorDiff]:
    """Those that a kernel can take straight from their bytes."""
    found, reader = {}, Reader(ChecksumTracker())
    for names in batches(list(pairs)):
        firsts, seconds = [], []
        for name in names:
            a, b = map(node_of, pairs[name])
            if a.shape == b.shape and a.dtype in KERNEL_TYPES and b.dtype in KERNEL_TYPES:
                if (at_a := small_extent(a)) and (at_b := small_extent(b)):
                    firsts.append((name, a, at_a))
                    seconds.append((name, b, at_b))
        data = read_small(firsts, reader), read_small(seconds, reader)
        for (name, a, _), (_, b, _), x, y in zip(firsts, seconds, *data, strict=True):
            values = Typed.of_bytes(x, a.dtype), Typed.of_bytes(y, b.dtype)
            figures = figures_of(compare(*values, rtol, atol))
            found[name] = _entry(*pairs[name], figures, bool(rtol or atol))
    reader.tracker.finish()
    return found


class _Pair(Computed):
    """Two tensors of one shape, as one for the engine to plan and cut. It is never filled."""

    __slots__ = ("distance", "name")

    def __init__(self, name: str, a: Node, b: Node) -> None:
        a, b = transpose(a, a.order()), transpose(b, a.order())  # so that a is read straight
        super().__init__(a.shape, a.dtype, a, b)
        self.name, self.distance = name, Distance()

    def inputs(self) -> tuple[Node, ...]:
        """The plan follows the first, so that is the one whose reads cost more."""
        a, b = self.operands
        return (b, a) if _read_cost(b) > _read_cost(a) else (a, b)

    def extent(self) -> Extent | None:
        return self.inputs()[0].extent()

    def weight(self) -> int:
        return sum(node.weight() for node in self.operands)

    def order(self) -> Shape:
        """That of b. A sweep for writing adds C order, which is that of a."""
        return self.operands[1].order()


def _read_cost(node: Node) -> int:
    stored = (leaf for leaf in node.leaves() if isinstance(leaf, Stored))
    return next((leaf.source.root.run for leaf in stored), 0)


def _measure(pairs: list[_Pair], rtol: float, atol: float, progress: bool) -> None:
    lock = threading.Lock()

    def visit(index: int, box: Box, reader: Reader) -> None:
        pair = pairs[index]
        a, b = (Typed(node.take(box, reader), node.dtype) for node in pair.operands)
        if fits_float32(a.dtype) and fits_float32(b.dtype):
            distances = [Distance.of(compare(a, b, rtol, atol))]
        else:
            with np.errstate(all="ignore"):
                runs = zip(steps(*a), steps(*b), strict=True)
                distances = [measure(x, y, rtol, atol) for x, y in runs]
        with lock:
            for distance in distances:
                pair.distance.add(distance)

    with progress_bar(progress, "Comparing", sum(pair.nbytes for pair in pairs)) as advance:
        sweep([(pair.name, pair) for pair in pairs], visit, advance=advance, writing=True)
