"""Several steps of arithmetic as one node, which works through a piece while it is in cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from loadstone._codecs.floats import STEP, Losses, Typed, cast_into
from loadstone._codecs.merging import weighted_sum
from loadstone._dtypes import DTYPES, FLOAT32, DType
from loadstone._engine.boxes import Shape, cut, index_of
from loadstone._engine.computed import Elementwise, broadcast_box
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._tensors.casts import report_losses

_MOST_INLINED = 12  # steps: a longer expression becomes an operand, so that growing one stays cheap


class Step(NamedTuple):
    operation: str
    """Either "load", "number" or the name of a NumPy ufunc."""
    arguments: Any
    """The index of an operand, the bytes of a number, or the indexes of earlier steps."""
    dtype: DType
    """Of its values. NumPy has it."""


def working_dtype(dtype: DType) -> DType:
    """The dtype in which values are worked on."""
    if dtype.kind == "f" and dtype.itemsize < 4:
        return FLOAT32
    if dtype.builtin:
        return dtype
    return DTYPES["complex64" if dtype.kind == "c" else "int8"]


class Expression(Elementwise):
    """The values of its last step, rounded to its dtype."""

    __slots__ = ("_unrounded", "steps")

    def __init__(
        self, shape: Shape, dtype: DType, steps: tuple[Step, ...], operands: Sequence[Node]
    ) -> None:
        super().__init__(shape, dtype, *operands)
        self.steps = steps
        self._unrounded: Node | None = None

    @property
    def rounds(self) -> bool:
        """Whether a longer expression should go on from more precise values than it gives."""
        return self.dtype.kind in "fc" and self.dtype is not self.steps[-1].dtype

    def rearranged(self, change: Callable[[Node], Node]) -> Node:
        if not self.rounds:
            return change(self)
        changed = change(unrounded(self))  # a view or a reshape does not end an expression
        return self if changed is unrounded(self) else rounded(changed, self.dtype)

    def parameters(self) -> Hashable:
        return self.steps

    def __getstate__(self) -> Any:
        attributes, slots = super().__getstate__()
        return attributes, {**slots, "_unrounded": None}

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        operands = [Typed(v, node.dtype) for v, node in zip(values, self.operands, strict=True)]
        result, linear = Typed(out, self.dtype), _as_weighted_sum(self.steps)
        narrow = any(typed.dtype is not FLOAT32 for typed in (result, *operands))
        if linear and narrow and all(value.shape == out.shape for value in values):
            terms = [operands[index] for index in linear.operands]
            losses = weighted_sum(result, terms, linear.weights, linear.divisor)
        else:
            losses = self._interpret(result, operands, reader)
        report_losses(reader, losses, self.dtype)

    def _interpret(self, out: Typed, operands: list[Typed], reader: Reader) -> Losses:
        def complain(fault: str, _: int) -> None:
            reader.warn(f"met a floating-point fault in arithmetic: {fault}.")

        shape, losses = out.array.shape, Losses()
        with np.errstate(all="call", under="ignore", call=complain):
            for box in cut(shape, STEP, tuple(range(len(shape))), STEP):
                parts = [
                    Typed(array[index_of(broadcast_box(box, array.shape))], dtype)
                    for array, dtype in operands
                ]
                target = Typed(out.array[index_of(box)], out.dtype)
                losses = losses.plus(self._run(target, parts))
        return losses

    def _run(self, out: Typed, operands: list[Typed]) -> Losses:
        last, found = self.steps[-1], list[Any]()
        for step in self.steps:
            if step.operation == "load":
                found.append(_loaded(operands[step.arguments], step.dtype))
            elif step.operation == "number":
                found.append(_number(step))
            else:
                direct = step is last and out.dtype is step.dtype
                found.append(
                    getattr(np, step.operation)(
                        *[found[index] for index in step.arguments],
                        out=out.array if direct else None,
                        dtype=None if step.operation == "absolute" else step.dtype.carrier,
                    )
                )
        if found[-1] is out.array:
            return Losses()
        return cast_into(out, Typed(np.asarray(found[-1]), last.dtype))


def _loaded(values: Typed, dtype: DType) -> Array:
    if values.dtype is dtype:
        return values.array
    wide = Typed.empty(values.array.shape, dtype)
    cast_into(wide, values)
    return wide.array


def _number(step: Step) -> Any:
    return np.frombuffer(step.arguments, step.dtype.carrier)[0]


def unrounded(node: Node) -> Node:
    """The values that arithmetic goes on from."""
    if not isinstance(node, Expression) or not node.rounds:
        return node
    if node._unrounded is None:  # remembered, so that all its users share it
        dtype = node.steps[-1].dtype
        if len(node.steps) == 1 and node.operands[0].dtype is dtype:
            node._unrounded = node.operands[0]
        else:
            node._unrounded = Expression(node.shape, dtype, node.steps, node.operands)
    return node._unrounded


def rounded(node: Node, dtype: DType) -> Expression:
    """A result of arithmetic, which keeps the precision of `node` for any that follows."""
    return Expression(node.shape, dtype, (Step("load", 0, node.dtype),), [node])


class Builder:
    """Collects the steps of an expression, each only once. Its methods give a step's index."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._steps: dict[Step, int] = {}
        self._operands: dict[Node, int] = {}

    def add(self, step: Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def number(self, value: Any, dtype: DType) -> int:
        return self.add(Step("number", np.asarray(value, dtype.carrier).tobytes(), dtype))

    def load(self, node: Node) -> int:
        index = self._operands.setdefault(node, len(self._operands))
        return self.add(Step("load", index, working_dtype(node.dtype)))

    def inline(self, node: Node) -> int | None:
        """Take over the steps of a short expression that is not broadcast."""
        if not isinstance(node, Expression) or node.shape != self._shape:
            return None
        exact = node.rounds or node.dtype is node.steps[-1].dtype
        if not exact or len(node.steps) > _MOST_INLINED:
            return None
        places: list[int] = []
        for step in node.steps:
            if step.operation == "load":
                places.append(self.load(node.operands[step.arguments]))
            elif step.operation == "number":
                places.append(self.add(step))
            else:
                arguments = tuple(places[index] for index in step.arguments)
                places.append(self.add(Step(step.operation, arguments, step.dtype)))
        return places[-1]

    def finish(self, last: Step, dtype: DType) -> Expression:
        return Expression(self._shape, dtype, (*self._steps, last), list(self._operands))


class _WeightedSum(NamedTuple):
    operands: list[int]
    weights: list[float]
    divisor: float


def _as_weighted_sum(steps: Sequence[Step]) -> _WeightedSum | None:
    """`(w0 * t0 + w1 * t1 + ...) / divisor`, if that rounds exactly as the steps do."""
    if any(step.dtype is not FLOAT32 for step in steps):
        return None
    step, divisor = steps[-1], 1.0
    if scaled := _scaled(steps, step, "divide"):
        step, divisor = scaled
    elif (scaled := _scaled(steps, step, "multiply")) and _is_power_of_two(scaled[1]):
        step, divisor = scaled[0], 1 / scaled[1]
    terms = []
    while step.operation in ("add", "subtract"):
        left, right = step.arguments
        terms.append((steps[right], 1.0 if step.operation == "add" else -1.0))
        step = steps[left]
    operands, weights = [], []
    for term, sign in [(step, 1.0), *reversed(terms)]:
        load, weight = _scaled(steps, term, "multiply") or (term, 1.0)
        if load.operation != "load":
            return None
        operands.append(load.arguments)
        weights.append(sign * weight)
    return _WeightedSum(operands, weights, divisor) if divisor else None


def _scaled(steps: Sequence[Step], step: Step, operation: str) -> tuple[Step, float] | None:
    """The step that this one multiplies or divides by a number, and that number."""
    if step.operation != operation:
        return None
    left, right = (steps[index] for index in step.arguments)
    if operation == "multiply" and left.operation == "number":
        left, right = right, left
    return (left, float(_number(right))) if right.operation == "number" else None


def _is_power_of_two(number: float) -> bool:
    """And one whose inverse float32 holds."""
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < np.finfo(np.float32).maxexp - 2
