"""Interpolating along the arc between two tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from loadstone._engine.node import Node
from loadstone._numpy import np
from loadstone._tensors.casts import cast
from loadstone._transforms.merging.methods.base import Method, Operands
from loadstone._transforms.merging.methods.blends import Dots, blend
from loadstone._transforms.merging.parameters import Parameter

# These are mergekit's, so that its files give its results.
_SLERP_STRAIGHT, _NUSLERP_STRAIGHT = 0.9995, 1 - 1e-12  # the cosine past which the arc is a line
_LEAST_NORM = 1e-8
_LEAST_TOTAL = 1e-6


class _Arc(NamedTuple):
    t: float
    straight: float

    def __call__(self, dots: Dots) -> list[Any]:
        first, second = (np.maximum(np.sqrt(dots[i, i]), _LEAST_NORM) for i in (0, 1))
        cosine = np.clip(dots[0, 1] / (first * second), -1, 1)
        angle, is_line = np.arccos(cosine), np.abs(cosine) > self.straight
        return [
            np.where(is_line, share, np.sin(share * angle) / np.sin(angle))
            for share in (1 - self.t, self.t)
        ]


def _along(ends: list[Node], base: Node | None, arc: _Arc, axis: int | None, of: Operands) -> Node:
    if arc.t in (0, 1):
        return cast(ends[int(arc.t)], of.dtype)
    return blend(ends, base, arc, axis, of.dtype)


def _slerp(operands: Operands) -> Node:
    assert operands.base
    arc = _Arc(operands.values["t"], _SLERP_STRAIGHT)
    return _along([operands.base, operands.terms[0].node], None, arc, None, operands)


def _nuslerp(operands: Operands) -> Node:
    first, second = (term.values["weight"] for term in operands.terms)
    t = 0.5 if abs(first + second) < _LEAST_TOTAL else second / (first + second)
    axis = 0 if operands.values["nuslerp_row_wise"] else -1
    return _along(
        [term.node for term in operands.terms],
        operands.base,
        _Arc(t, _NUSLERP_STRAIGHT),
        None if operands.values["nuslerp_flatten"] else axis,
        operands,
    )


SLERP = Method("slerp", _slerp, {"t": Parameter()}, needs_base=True, most=1)
NUSLERP = Method(
    "nuslerp",
    _nuslerp,
    {
        "weight": Parameter(per_model=True),
        "nuslerp_flatten": Parameter(True),
        "nuslerp_row_wise": Parameter(False),
    },
    least=2,
    most=2,
)
