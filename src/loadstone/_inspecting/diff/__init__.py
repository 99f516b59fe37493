"""Comparing two checkpoints."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone._engine.boxes import Box, Shape
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import sweep
from loadstone._engine.views import transpose
from loadstone._errors import UsageError
from loadstone._inspecting.diff.distance import Distance, measure
from loadstone._inspecting.diff.report import DiffReport, TensorDiff, relative
from loadstone._inspecting.numbers import square_root, steps
from loadstone._loading.open import open
from loadstone._models.checkpoint import model_of
from loadstone._models.opening import SourceLike
from loadstone._numpy import Array, np
from loadstone._progress import progress_bar
from loadstone._storage.base import Extent
from loadstone._tensors.tensor import Tensor, node_of

if TYPE_CHECKING:
    from loadstone._transforms.recipes.recipe import RecipeLike


def diff(
    a: SourceLike,
    b: SourceLike,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    recipe: RecipeLike = None,
    progress: bool = False,
) -> DiffReport:
    """Compare the tensors of two checkpoints of any formats, in fixed memory.

    Values match if |a - b| <= atol + rtol * |b|, or if both are NaN. With no tolerance the dtypes
    must match too. `recipe` is applied to `a` first. Without one, a GGUF file is compared with a
    transformers model under that model's names.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not 0 <= tolerance < math.inf:
            raise UsageError(f"{name} is zero or a positive number such as 1e-5, not {tolerance}.")
    with open(a) as opened, open(b) as other:
        first: Mapping[str, Tensor] = opened
        second: Mapping[str, Tensor] = other
        if recipe is not None:
            from loadstone._transforms.recipes.recipe import apply_recipes

            first = apply_recipes(recipe, opened)
        elif "gguf" in (model_of(opened).layout, model_of(other).layout):
            from loadstone._transforms.gguf.pairing import pair_with_gguf

            first, second = pair_with_gguf(model_of(opened), model_of(other))
        nodes = {
            name: (node_of(t), node_of(second[name])) for name, t in first.items() if name in second
        }
        found = _compare(nodes, float(rtol), float(atol), progress)
        only_a = tuple(name for name in first if name not in nodes)
        only_b = tuple(name for name in second if name not in nodes)
    return DiffReport(
        equal=not only_a and not only_b and all(entry.equal for entry in found.values()),
        only_a=only_a,
        only_b=only_b,
        tensors=dict(sorted(found.items(), key=lambda item: _rank(item[1]))),
    )


def _rank(entry: TensorDiff) -> tuple[bool, bool, float]:
    return entry.equal, entry.max_abs is not None, -(entry.max_abs or 0.0)


def _compare(
    nodes: Mapping[str, tuple[Node, Node]], rtol: float, atol: float, progress: bool
) -> dict[str, TensorDiff]:
    pairs: dict[Hashable, _Pair] = {}  # tied tensors are compared once
    pair_of: dict[str, _Pair] = {}
    for name, (a, b) in nodes.items():
        if a.shape == b.shape and (0 in a.shape or not (a.problem() or b.problem())):
            key = a.identity(), b.identity()
            pair_of[name] = pairs.get(key) or pairs.setdefault(key, _Pair(name, a, b))
    _measure([pair for pair in pairs.values() if pair.nbytes], rtol, atol, progress)
    found = {}
    for name, (a, b) in nodes.items():
        entry = TensorDiff(
            equal=False,
            shape_a=a.shape,
            shape_b=b.shape,
            dtype_a=a.dtype.name,
            dtype_b=b.dtype.name,
        )
        if name in pair_of:
            distance = pair_of[name].distance
            norm = square_root(distance.aa)
            l2 = math.inf if distance.max_abs == math.inf else square_root(distance.squared_error)
            entry = replace(
                entry,
                equal=not distance.mismatched and (a.dtype is b.dtype or bool(rtol or atol)),
                mismatched=distance.mismatched,
                max_abs=distance.max_abs,
                max_rel=distance.max_rel,
                cosine=distance.cosine(),
                norm_a=norm,
                norm_b=square_root(distance.bb),
                l2=l2,
                rel_l2=relative(l2, norm),
            )
        elif a.shape == b.shape:
            entry = replace(entry, unreadable=str(a.problem() or b.problem()))
        found[name] = entry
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

    def add(pair: _Pair, values: list[Array]) -> None:
        runs = (steps(part, node.dtype) for part, node in zip(values, pair.operands, strict=True))
        with np.errstate(all="ignore"):
            for a, b in zip(*runs, strict=True):
                distance = measure(a, b, rtol, atol)
                with lock:
                    pair.distance.add(distance)

    def visit(index: int, box: Box, reader: Reader) -> None:
        add(pairs[index], [node.take(box, reader) for node in pairs[index].operands])

    with progress_bar(progress, "Comparing", sum(pair.nbytes for pair in pairs)) as advance:
        sweep([(pair.name, pair) for pair in pairs], visit, advance=advance, writing=True)
