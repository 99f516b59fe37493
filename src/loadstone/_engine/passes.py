"""Tensors that need a pass over all of others before their first value: a norm, a threshold.

A `Pass` is a node like any other, so it can be an operand of an `Elementwise` node (give it the
same rank, with sizes of 1) or of another pass. The engine runs it once, on the job's threads,
after the passes that its operands wait for and before the pieces that use it. `run` is a
generator that asks for as many scans as it needs, and returns the values:

    class Cosine(Pass):
        __slots__ = ()

        def __init__(self, a, b):
            super().__init__((1,) * len(a.shape), FLOAT32, a, b)

        def run(self):
            def products(box, a, b):
                a, b = a.astype(np.float64), b.astype(np.float64)
                return np.array([(a * b).sum(), (a * a).sum(), (b * b).sum()])

            ab, aa, bb = yield from total(self.operands, products, np.zeros(3))
            return ab / np.sqrt(aa * bb)

Pieces are cut, and what is measured in them is added up, in an order that the number of threads
does not change. Keep BLAS (`np.dot`) out of a measure: its sums follow its own threads. As for any
node, `parameters` must hold whatever else the values depend on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, index_of, runs
from loadstone._engine.buffers import as_bytes, copy
from loadstone._engine.computed import Computed
from loadstone._engine.node import Constant, Node
from loadstone._engine.reader import Reader
from loadstone._engine.spool import Spool
from loadstone._engine.stored import Stored
from loadstone._numpy import Array, np
from loadstone._storage.base import Extent

T = TypeVar("T")

HELD = 4 << 20
"""The largest result of a pass that is held in memory."""


class Scan(NamedTuple):
    """One pass over nodes of one rank, which broadcast along their axes of size 1."""

    nodes: Sequence[Node]
    measure: Callable[..., Any]
    """Called from any thread with a box and each node's values there, which it must not change.

    The arrays have their carrier dtypes. Floating-point faults are ignored.
    """
    fold: Callable[[Box, Any], object] | None = None
    """Called with each box and what was measured in it, one at a time and in a fixed order."""
    writing: bool = False
    """Asks for boxes that also make long runs in C order."""


Scans = Generator[Scan, None, T]


def total(nodes: Sequence[Node], measure: Callable[..., Any], start: T) -> Scans[T]:
    """`start` plus what `measure` gives for each piece. An array is added to in place."""
    result: Any = start

    def add(box: Box, measured: Any) -> None:
        nonlocal result
        result += measured

    yield Scan(nodes, measure, add)
    found: T = result
    return found


def gather(node: Node) -> Scans[Array]:
    """All the values of a small node, such as another pass, in its carrier dtype."""
    array = np.empty(node.shape, node.dtype.carrier)
    yield Scan([node], lambda box, values: copy(array[index_of(box)], values))
    return array


class Pass(Computed):
    __slots__ = ("result",)

    lasting = True
    """Whether the result is kept for later jobs, if the tensors under it cannot change."""

    def __init__(self, shape: Shape, dtype: DType, *operands: Node) -> None:
        super().__init__(shape, dtype, *operands)
        self.waits, self.nesting = True, 0
        self.result: Node | None = None

    def run(self) -> Scans[Any]:
        """Scan the operands, or nodes made from them, and return values that fit the shape.

        They are in the carrier dtype or one that NumPy casts to it, or are a node.
        """
        raise NotImplementedError

    def weight(self) -> int:
        return self.dtype.itemsize

    def extent(self) -> Extent | None:
        return None

    def take(self, box: Box, reader: Reader) -> Array:
        return self._result(reader).take(box, reader)

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        self._result(reader).fill(box, out, reader)

    def _result(self, reader: Reader) -> Node:
        result: Node = self.result or reader.tracker.results[self]
        return result


class Kept(Pass):
    """The operand, worked out once a job, for where its pieces would be wanted many times over."""

    __slots__ = ()
    lasting = False

    def __init__(self, node: Node) -> None:
        super().__init__(node.shape, node.dtype, node)

    def run(self) -> Scans[Node]:
        shape, dtype = self.shape, self.dtype
        if self.nbytes <= HELD:
            return Constant((yield from gather(self.operands[0])), dtype)
        spool = Spool(self.nbytes)

        def write(box: Box, values: Array) -> None:
            if not values.flags.c_contiguous:
                values, given = np.empty(values.shape, values.dtype), values
                copy(values, given)
            spool.write_runs(runs(shape, box, dtype.itemsize)[0], as_bytes(values))

        yield Scan(self.operands, write, writing=True)
        return Stored(spool, 0, dtype, shape, byteorder=sys.byteorder)
