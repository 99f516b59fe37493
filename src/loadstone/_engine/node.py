"""What stands behind a Tensor: something that can fill a buffer with any box of itself."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import prod

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, shape_of
from loadstone._engine.reader import Reader
from loadstone._errors import LoadstoneError
from loadstone._numpy import Array, np
from loadstone._storage.base import Extent

PIECE = 8 << 20
"""The memory that one thread's piece of work may take, give or take half as much scratch."""


class Node:
    """Immutable, and picklable so that a tensor can go to another process."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: DType

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        """Write a non-empty box into `out`: that shape, the carrier dtype, any strides."""
        raise NotImplementedError

    def take(self, box: Box, reader: Reader) -> Array:
        """A box as an array of the carrier dtype, which the caller must not change."""
        out = np.empty(shape_of(box), self.dtype.carrier)
        if out.size:
            self.fill(box, out, reader)
        return out

    def inputs(self) -> tuple[Node, ...]:
        return ()

    def order(self) -> Shape:
        """The axes from slowest to fastest in the source, so that pieces can follow it."""
        return tuple(range(len(self.shape)))

    def weight(self) -> int:
        """The bytes of memory that making one element takes, inputs included."""
        return self.dtype.itemsize + sum(node.weight() for node in self.inputs())

    def extent(self) -> Extent | None:
        """Where the bytes are, if in one place, so that small neighbours can share a read."""
        inputs = self.inputs()
        return inputs[0].extent() if len(inputs) == 1 else None

    def identity(self) -> Hashable:
        """Equal for the very same tensor."""
        return id(self)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def leaves(self) -> Iterator[Node]:
        """The nodes at the bottom."""
        inputs = self.inputs()
        if not inputs:
            yield self
        for node in inputs:
            yield from node.leaves()

    def problem(self) -> LoadstoneError | None:
        """Why there are no values to read, if there are none."""
        for node in self.inputs():
            if error := node.problem():
                return error
        return None


class Unreadable(Node):
    """A tensor that is listed, and raises when read."""

    __slots__ = ("_error",)

    def __init__(self, shape: Shape, dtype: DType, error: LoadstoneError) -> None:
        self.shape, self.dtype, self._error = shape, dtype, error

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        raise self.problem()

    def problem(self) -> LoadstoneError:
        return type(self._error)(self._error._file, self._error._cause)
