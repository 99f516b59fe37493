"""Weighted sums whose weights depend on the angles between the tensors."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from loadstone._codecs.floats import Typed, cast_into, to_float32, widen
from loadstone._codecs.sums import products
from loadstone._dtypes import DTYPES, DType
from loadstone._engine.boxes import Box, Shape, whole
from loadstone._engine.computed import Elementwise, broadcast_box
from loadstone._engine.evaluation import Request
from loadstone._engine.node import Node
from loadstone._engine.passes import Pass, Scans, total
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._tensors.casts import report_losses
from loadstone._tensors.reductions import reduce
from loadstone._transforms.cast import RoundedOnce
from loadstone._transforms.sums import add_up

_FLOAT64 = DTYPES["float64"]

Dots = dict[tuple[int, int], Any]
"""The dot product of vectors i and j, for i <= j: a number, or an array with one for each row."""


class Rule(Hashable, Protocol):
    def __call__(self, dots: Dots) -> list[Any]:
        """The weight of each vector."""


def blend(
    vectors: Sequence[Node], base: Node | None, rule: Rule, axis: int | None, dtype: DType
) -> Node:
    """`base + sum(weight * (vector - base))`, for the whole tensor or each line along an axis."""
    shape, origin = vectors[0].shape, [base] if base else []
    if axis is None or len(shape) < 2:
        return _Blend(vectors, origin, [_WholeDots(vectors, origin)], rule, dtype)
    pairs = itertools.combinations_with_replacement(vectors, 2)
    products = (_Product(shape, _FLOAT64, a, b, *origin) for a, b in pairs)
    dots = [reduce(product, "sum", [axis % len(shape)], _FLOAT64) for product in products]
    return _Blend(vectors, origin, dots, rule, dtype)


def _pairs(count: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(count), 2))


def _typed(values: Sequence[Array], nodes: Sequence[Node]) -> list[Typed]:
    return [Typed(array, node.dtype) for array, node in zip(values, nodes, strict=False)]


class _WholeDots(Pass):
    __slots__ = ("_count",)

    def __init__(self, vectors: Sequence[Node], origin: list[Node]) -> None:
        self._count = len(vectors)
        super().__init__((len(_pairs(self._count)),), _FLOAT64, *vectors, *origin)

    def run(self) -> Scans[Array]:
        count = self._count

        def measure(box: Box, *values: Array) -> Array:
            typed, dots = _typed(values, self.operands), {}
            for i, j in itertools.combinations(range(count), 2):
                dots[i, i], dots[i, j], dots[j, j] = products(typed[i], typed[j], *typed[count:])
            return np.array([dots[pair] for pair in _pairs(count)])

        return (yield from total(self.operands, measure, np.zeros(self.shape)))


class _Product(Elementwise):
    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        a, b, *origin = map(to_float32, _typed(values, self.operands))
        with np.errstate(all="ignore"):
            a, b = (a - origin[0], b - origin[0]) if origin else (a, b)
            np.multiply(a, b, out=out, dtype=np.float64)


class _Blend(RoundedOnce):
    __slots__ = ("_count", "_rule", "_terms")

    def __init__(
        self,
        vectors: Sequence[Node],
        origin: Sequence[Node],
        dots: Sequence[Node],
        rule: Rule,
        dtype: DType,
    ) -> None:
        super().__init__(vectors[0].shape, dtype, *vectors, *origin, *dots)
        self._count, self._terms, self._rule = len(vectors), len(vectors) + len(origin), rule

    def rounded_to(self, dtype: DType) -> _Blend:
        nodes, count, terms = self.operands, self._count, self._terms
        return _Blend(nodes[:count], nodes[count:terms], nodes[terms:], self._rule, dtype)

    def parameters(self) -> Hashable:
        return self._count, self._terms, type(self._rule), self._rule

    def order(self) -> Shape:
        return self.operands[0].order()

    @property
    def _is_whole(self) -> bool:
        return isinstance(self.operands[-1], _WholeDots)

    def shallow_weight(self) -> int:
        if not self._is_whole:
            return super().shallow_weight() + 2 * _FLOAT64.itemsize
        return super().shallow_weight() - _FLOAT64.itemsize

    def needs(self, box: Box) -> Sequence[Request]:
        terms, dots = self.operands[: self._terms], self.operands[self._terms :]
        boxes = [whole(n.shape) if self._is_whole else broadcast_box(box, n.shape) for n in dots]
        return [*((node, box) for node in terms), *zip(dots, boxes, strict=True)]

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        terms, result = _typed(values[: self._terms], self.operands), Typed(out, self.dtype)
        dots = values[-1] if self._is_whole else values[self._terms :]
        with np.errstate(all="ignore"):
            weights = self._rule(dict(zip(_pairs(self._count), dots, strict=True)))
            weights += [1 - sum(weights)] * (self._terms - self._count)  # the base's
            if self._is_whole:
                losses = add_up(result, terms, list(map(float, weights)))
            else:
                scaled = (
                    weight * widen(*term) for weight, term in zip(weights, terms, strict=True)
                )
                losses = cast_into(result, Typed(np.asarray(sum(scaled)), _FLOAT64))
        report_losses(reader, losses, self.dtype)
