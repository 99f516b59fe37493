"""Weighted averages, and one model taken as it is."""

from __future__ import annotations

from loadstone._engine.node import Node
from loadstone._tensors.casts import cast
from loadstone._transforms.merging.methods.base import Method, Operands
from loadstone._transforms.merging.parameters import Parameter
from loadstone._transforms.sums import Sum


def _linear(operands: Operands) -> Node:
    # A model of weight 0 is not read.
    terms = [term for term in operands.terms if term.values["weight"]] or operands.terms[:1]
    weights = [term.values["weight"] for term in terms]
    divisor = sum(weights) if operands.values["normalize"] else 1.0
    if not divisor:
        raise ValueError("the weights add up to 0, so there is no average. Set normalize: false")
    if weights == [divisor]:
        return cast(terms[0].node, operands.dtype)
    return Sum([term.node for term in terms], weights, operands.dtype, divisor)


def _passthrough(operands: Operands) -> Node:
    ((node, values),) = operands.terms
    if values["scale"] == 1:
        return cast(node, operands.dtype)
    return Sum([node], [values["scale"]], operands.dtype)


LINEAR = Method(
    "linear",
    _linear,
    {"weight": Parameter(per_model=True), "normalize": Parameter(True)},
    sets_base_apart=False,
)
PASSTHROUGH = Method(
    "passthrough",
    _passthrough,
    {"scale": Parameter(1.0, per_model=True)},
    sets_base_apart=False,
    most=1,
)
