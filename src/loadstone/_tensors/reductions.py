"""Sums, means, extremes and norms of a node along any of its axes, such as DoRA's row norms.

`reduce(node, "norm", axes=(1,), dtype=FLOAT32)` has the node's rank, with sizes of 1 along `axes`,
so it can be an operand of an `Elementwise` node beside the node itself. Floats are summed in
float64, in an order that the number of threads does not change.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from loadstone._codecs.floats import widen
from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, index_of
from loadstone._engine.computed import Computed, broadcast_box
from loadstone._engine.evaluation import SHALLOW
from loadstone._engine.node import Node
from loadstone._engine.passes import Kept, Pass, Scan, Scans
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np

Kind = Literal["sum", "mean", "min", "max", "norm"]

_SMALL = 1 << 18  # elements: a larger result is not held, but worked out a piece at a time
_FEW = 16  # terms that are quicker to add one by one than to move to the last axis


def reduce(
    node: Node, kind: Kind, axes: Sequence[int], dtype: DType, *, reused: bool = True
) -> Node:
    """The result is computed once a job, or once for good if it is small.

    Args:
        node: Of any dtype. For "min" and "max", it is not empty along `axes`.
        kind: "norm" is the Euclidean one.
        axes: Distinct and not negative.
        dtype: Of the result. NumPy must have it.
        reused: False if each element of the result will be asked for only once. A large one then
            needs no temporary file.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(node.shape))
    reducer = _Reducer(kind, tuple(sorted(axes)), node.shape, node.dtype, dtype)
    if prod(shape) <= _SMALL:
        return _Held(shape, reducer, node)
    if node.nesting > 1 or (node.nesting and node.height > SHALLOW):
        node = Kept(node)  # or a chain of these would recurse
    streamed = _Streamed(shape, reducer, node)
    return Kept(streamed) if reused else streamed


class _Reducer(NamedTuple):
    kind: Kind
    axes: Shape
    shape: Shape
    given: DType
    dtype: DType

    @property
    def terms_each(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def function(self) -> np.ufunc:
        return {"min": np.minimum, "max": np.maximum}.get(self.kind, np.add)

    @property
    def accumulator(self) -> np.dtype[Any]:
        if self.kind in ("min", "max") or self.dtype.kind in "biu":
            return self.dtype.carrier
        return np.dtype(np.complex128 if self.dtype.kind == "c" else np.float64)

    def terms(self, values: Array) -> Array:
        values = widen(values.reshape(values.shape or 1), self.given).reshape(values.shape)
        if self.kind != "norm":
            return values
        squares: Array = np.square(values.real, dtype=np.float64)
        if values.dtype.kind == "c":
            squares += np.square(values.imag, dtype=np.float64)
        return squares

    def partial(self, values: Array) -> Array:
        found: Array = self.function.reduce(
            self.terms(values), self.axes, self.accumulator, keepdims=True
        )
        return found

    def finish(self, totals: Array) -> Array:
        if self.kind == "mean":
            return totals / self.terms_each
        return np.sqrt(totals) if self.kind == "norm" else totals


class _Held(Pass):
    __slots__ = ("_reducer",)

    def __init__(self, shape: Shape, reducer: _Reducer, node: Node) -> None:
        super().__init__(shape, reducer.dtype, node)
        self._reducer = reducer

    def parameters(self) -> Hashable:
        return self._reducer

    def run(self) -> Scans[Array]:
        reducer = self._reducer
        totals = np.zeros(self.shape, reducer.accumulator)

        def fold(box: Box, partial: Array) -> None:
            part = totals[index_of(broadcast_box(box, self.shape))]
            if any(box[axis].start for axis in reducer.axes):
                reducer.function(part, partial, out=part)
            else:  # boxes come in rising order along every axis
                part[...] = partial

        yield Scan(self.operands, lambda box, values: reducer.partial(values), fold)
        return reducer.finish(totals)


class _Streamed(Computed):
    """There are many results, so each has few terms: a piece reads all of them."""

    __slots__ = ("_reducer",)

    def __init__(self, shape: Shape, reducer: _Reducer, node: Node) -> None:
        super().__init__(shape, reducer.dtype, node)
        self._reducer = reducer
        self.nesting += 1

    def parameters(self) -> Hashable:
        return self._reducer

    def weight(self) -> int:
        wide = self._reducer.accumulator.itemsize
        return 2 * wide + self._reducer.terms_each * (self.operands[0].weight() + wide)

    def order(self) -> Shape:
        return self.operands[0].order()

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        reducer, node = self._reducer, self.operands[0]
        axes = reducer.axes
        wanted = tuple(range(node.shape[a]) if a in axes else span for a, span in enumerate(box))
        with np.errstate(all="ignore"):
            terms = reducer.terms(node.take(wanted, reader))
            terms = np.moveaxis(terms, axes, range(-len(axes), 0))
            kept = terms.shape[: terms.ndim - len(axes)]
            # NumPy's order of summing follows the layout, which must not depend on the box.
            if 0 < reducer.terms_each <= _FEW:
                first, *others = np.ndindex(terms.shape[len(kept) :])
                totals = terms[(..., *first)].astype(reducer.accumulator)
                for other in others:
                    reducer.function(totals, terms[(..., *other)], out=totals, casting="unsafe")
            else:
                rows = np.ascontiguousarray(terms, reducer.accumulator)
                totals = reducer.function.reduce(rows.reshape(*kept, reducer.terms_each), -1)
            out[...] = np.reshape(reducer.finish(totals), out.shape)
