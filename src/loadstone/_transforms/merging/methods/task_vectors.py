"""Adding each fine-tune's difference from the base: task arithmetic, TIES and DARE."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from math import prod
from typing import Literal, NamedTuple

from loadstone._codecs.floats import Typed
from loadstone._codecs.merging import add_tasks
from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, whole
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed
from loadstone._engine.evaluation import Part, Request
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.views import reshape
from loadstone._numpy import Array
from loadstone._tensors.casts import cast, report_losses
from loadstone._transforms.cast import RoundedOnce
from loadstone._transforms.merging.methods.base import Method, Operands
from loadstone._transforms.merging.methods.trimming import UNTRIMMED, Thresholds, Trim
from loadstone._transforms.merging.parameters import Parameter

Keeping = Literal["all", "largest", "random"]


class _Recipe(NamedTuple):
    weights: tuple[float, ...]
    trims: tuple[Trim, ...]
    elects: bool
    normalizes: bool
    scale: float


class _Flat(Computed):
    """The operands are the base, the fine-tunes, and their thresholds if they need any."""

    __slots__ = ("recipe",)

    def __init__(self, operands: Sequence[Node], recipe: _Recipe, dtype: DType) -> None:
        super().__init__(operands[0].shape, dtype, *operands)
        self.recipe = recipe

    def parameters(self) -> Hashable:
        return self.recipe

    def needs(self, box: Box) -> Sequence[Request]:
        count = 1 + len(self.recipe.trims)
        return [(n, box if i < count else whole(n.shape)) for i, n in enumerate(self.operands)]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        recipe, count = self.recipe, 1 + len(self.recipe.trims)
        base, *tuned = (Typed(part.take(), part.node.dtype) for part in parts[:count])
        rows = parts[count].take().tolist() if parts[count:] else [UNTRIMMED] * len(tuned)
        tasks = [
            trim.task(values, box[0], row)._replace(weight=weight)
            for trim, values, row, weight in zip(
                recipe.trims, tuned, rows, recipe.weights, strict=True
            )
        ]
        is_direct = out.flags.c_contiguous
        result = Typed(out, self.dtype) if is_direct else Typed.empty(out.shape, self.dtype)
        losses = add_tasks(
            result,
            base,
            tasks,
            elect=recipe.elects,
            normalize=recipe.normalizes,
            scale=recipe.scale,
        )
        report_losses(reader, losses, self.dtype)
        if not is_direct:
            copy(out, result.array)


class _Shaped(RoundedOnce):
    __slots__ = ("_flat",)

    def __init__(self, flat: _Flat, shape: Shape) -> None:
        super().__init__(shape, flat.dtype, reshape(flat, shape))
        self._flat = flat

    def rounded_to(self, dtype: DType) -> _Shaped:
        return _Shaped(_Flat(self._flat.operands, self._flat.recipe, dtype), self.shape)

    def shallow_weight(self) -> int:
        return self.operands[0].weight()

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        parts[0].fill(out)


def _merge(operands: Operands, *, keeping: Keeping, elects: bool) -> Node:
    base, values = operands.base, operands.values
    assert base
    numbered = [(n, term) for n, term in enumerate(operands.terms) if term.values["weight"]]
    if not numbered or 0 in base.shape:
        return cast(base, operands.dtype)
    trims = tuple(
        Trim(
            1.0 if keeping == "all" else term.values["density"],
            f"{operands.seed} {number}" if keeping == "random" else None,
            bool(values.get("rescale")),
        )
        for number, term in numbered
    )
    weights = tuple(term.values["weight"] for _, term in numbered)
    nodes = [reshape(n, (prod(base.shape),)) for n in (base, *(t.node for _, t in numbered))]
    if any(trim.needs_pass for trim in trims):
        nodes.append(Thresholds(nodes[0], nodes[1:], trims))
    recipe = _Recipe(weights, trims, elects, bool(values["normalize"]), values["lambda"])
    return _Shaped(_Flat(nodes, recipe, operands.dtype), base.shape)


def _method(name: str, keeping: Keeping, *, elects: bool) -> Method:
    parameters = {
        "weight": Parameter(per_model=True),
        "normalize": Parameter(keeping == "largest"),
        "lambda": Parameter(1.0),
    }
    if keeping != "all":
        parameters["density"] = Parameter(1.0, per_model=True, bounds=(0, 1))
        parameters["rescale"] = Parameter(keeping == "random")
    merge = functools.partial(_merge, keeping=keeping, elects=elects)
    return Method(name, merge, parameters, needs_base=True)


TASK_ARITHMETIC = _method("task_arithmetic", "all", elects=False)
TIES = _method("ties", "largest", elects=True)
DARE_TIES = _method("dare_ties", "random", elects=True)
DARE_LINEAR = _method("dare_linear", "random", elects=False)
