"""The arithmetic of merging. It is done in float32, and rounded once."""

from __future__ import annotations

from math import prod

from loadstone._codecs.floats import Typed, cast_into, to_float32
from loadstone._dtypes import FLOAT32, DType
from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np
from loadstone._tensors.casts import report_losses
from loadstone._tensors.products import matmul
from loadstone._tensors.reductions import reduce
from loadstone._transforms.cast import RoundedOnce
from loadstone._transforms.sums import Sum


def product(up: Node, down: Node, shape: Shape, *, transposed: bool) -> Node:
    """`up @ down` in the base's shape. A convolution's kernel counts among the inputs."""
    up = views.reshape(up, up.shape[:2])
    down = views.reshape(down, (down.shape[0], prod(down.shape[1:])))
    if transposed:
        return matmul(views.transpose(down, (1, 0)), views.transpose(up, (1, 0)))
    return views.reshape(matmul(up, down), shape)


def plus(node: Node, term: Node, weight: float) -> Sum:
    """In float32, with a sum extended so that several adapters take one step."""
    if isinstance(node, Sum) and node.divisor == 1:
        return Sum([*node.operands, term], [*node.weights, weight], FLOAT32)
    return Sum([node, term], [1.0, weight], FLOAT32)


class Renormed(RoundedOnce):
    """DoRA: `values * magnitudes / norms`."""

    __slots__ = ()

    def rounded_to(self, dtype: DType) -> Renormed:
        return Renormed(self.shape, dtype, *self.operands)

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        weights, magnitudes, norms = (
            to_float32(Typed(array, node.dtype))
            for array, node in zip(values, self.operands, strict=True)
        )
        with np.errstate(all="ignore"):
            # A unit that is all zeros has no direction, and stays as it is.
            scaled = weights * np.where(norms == 0, 0, magnitudes / norms)
        report_losses(reader, cast_into(Typed(out, self.dtype), Typed(scaled, FLOAT32)), self.dtype)


def renormed(values: Node, direction: Node, magnitudes: Node, axis: int) -> Renormed:
    """Scale each unit along `axis` by its magnitude over its norm in `direction`."""
    others = tuple(other for other in range(len(values.shape)) if other != axis)
    norms = reduce(direction, "norm", others, FLOAT32)
    return Renormed(values.shape, FLOAT32, values, views.reshape(magnitudes, norms.shape), norms)
