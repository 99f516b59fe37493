"""A weighted sum of tensors. It is done in float32, and rounded once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from loadstone._codecs.floats import Losses, Typed, cast_into, widen
from loadstone._codecs.merging import weighted_sum
from loadstone._dtypes import DTYPES, DType
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._tensors.casts import report_losses
from loadstone._transforms.cast import RoundedOnce

_FLOAT64 = DTYPES["float64"]


def add_up(
    out: Typed, terms: Sequence[Typed], weights: Sequence[float], divisor: float = 1
) -> Losses:
    if all(term.dtype is not _FLOAT64 for term in terms):
        return weighted_sum(out, terms, weights, divisor)
    with np.errstate(all="ignore"):  # the kernel would round float64
        scaled = (np.float64(w) * widen(*term) for term, w in zip(terms, weights, strict=True))
        return cast_into(out, Typed(np.asarray(sum(scaled) / divisor), _FLOAT64))


class Sum(RoundedOnce):
    __slots__ = ("divisor", "weights")

    def __init__(
        self, terms: Sequence[Node], weights: Sequence[float], dtype: DType, divisor: float = 1
    ) -> None:
        super().__init__(terms[0].shape, dtype, *terms)
        self.weights, self.divisor = tuple(weights), divisor

    def rounded_to(self, dtype: DType) -> Sum:
        return Sum(self.operands, self.weights, dtype, self.divisor)

    def parameters(self) -> Hashable:
        return self.weights, self.divisor

    def order(self) -> Shape:
        return self.operands[0].order()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        terms = [Typed(array, n.dtype) for array, n in zip(values, self.operands, strict=True)]
        losses = add_up(Typed(out, self.dtype), terms, self.weights, self.divisor)
        report_losses(reader, losses, self.dtype)
