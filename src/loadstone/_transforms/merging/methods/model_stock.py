"""Model Stock: from the base toward the mean of the fine-tunes, as far as those agree."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from loadstone._engine.node import Node
from loadstone._numpy import np
from loadstone._transforms.merging.methods.base import Method, Operands
from loadstone._transforms.merging.methods.blends import Dots, blend
from loadstone._transforms.merging.parameters import Parameter

_LEAST_DIVISOR = 1e-6  # mergekit's


class _Stock(NamedTuple):
    models: int

    def __call__(self, dots: Dots) -> list[Any]:
        cosines = [
            np.clip(
                dots[i, j] / np.maximum(np.sqrt(dots[i, i] * dots[j, j]), _LEAST_DIVISOR), -1, 1
            )
            for i, j in itertools.combinations(range(self.models), 2)
        ]
        cosine = sum(cosines) / len(cosines)
        divisor = 1 + (self.models - 1) * cosine
        return [np.where(np.abs(divisor) < _LEAST_DIVISOR, 0, cosine / divisor)] * self.models


def _model_stock(operands: Operands) -> Node:
    vectors = [term.node for term in operands.terms]
    axis = -1 if operands.values["filter_wise"] else None
    return blend(vectors, operands.base, _Stock(len(vectors)), axis, operands.dtype)


MODEL_STOCK = Method(
    "model_stock", _model_stock, {"filter_wise": Parameter(False)}, needs_base=True, least=2
)
