"""What stands behind a Tensor: something that can fill a buffer with any box of itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import prod
from typing import TypeVar

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box, Shape, index_of, shape_of
from loadstone._engine.buffers import copy
from loadstone._engine.reader import Reader
from loadstone._errors import LoadstoneError
from loadstone._numpy import Array, np
from loadstone._storage.base import Extent

T = TypeVar("T")

PIECE = 8 << 20
"""The memory that one thread's piece of work may take, give or take half as much scratch."""


class Node:
    """Immutable, and picklable so that a tensor can go to another process."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: DType

    height = 0
    """The longest chain of computed nodes that ends in this one."""
    planned = False
    """Whether it says which boxes of its operands it needs: see `Computed.needs`."""
    waits = False
    """Whether it is a pass, or is computed from one."""
    nesting = 0
    """The longest chain of products and reductions since a pass. Each multiplies the work."""
    tangles = 0
    """The longest chain of reshapes across transposed axes. Each splits a box into several."""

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

    def rearranged(self, change: Callable[[Node], Node]) -> Node:
        """What a user gets for a change that only moves elements."""
        return change(self)

    def cropped(self, box: Box) -> Node | None:
        """A box with steps of 1 as a node with fewer inputs than a view has, if there is one."""
        return None

    def may_change(self) -> bool:
        """For a leaf: whether another job could find other values in it."""
        return False

    def leaves(self) -> Iterator[Node]:
        """The nodes at the bottom, each once."""
        return (node for node in walk([self], inputs_of) if not node.inputs())

    def problem(self) -> LoadstoneError | None:
        """Why there are no values to read, if there are none."""
        for node in self.inputs():
            if error := node.problem():
                return error
        return None


def inputs_of(node: Node) -> tuple[Node, ...]:
    return node.inputs()


def walk(roots: Iterable[T], below: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each node once, after all that are below it, without recursion."""
    seen: set[T] = set()
    path: list[T] = []
    rest = [iter(roots)]
    while rest:
        for node in rest[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                rest.append(iter(below(node)))
                break
        else:
            rest.pop()
            if path:
                yield path.pop()


class Constant(Node):
    """Values in memory that nothing else will change. The array has the carrier dtype."""

    __slots__ = ("array",)

    def __init__(self, array: Array, dtype: DType) -> None:
        self.shape, self.dtype, self.array = array.shape, dtype, array

    def take(self, box: Box, reader: Reader) -> Array:
        part: Array = self.array[index_of(box)]
        return part

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        copy(out, self.take(box, reader))


class Unreadable(Node):
    """A tensor that is listed, and raises when read."""

    __slots__ = ("_error",)

    def __init__(self, shape: Shape, dtype: DType, error: LoadstoneError) -> None:
        self.shape, self.dtype, self._error = shape, dtype, error

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        raise self.problem()

    def problem(self) -> LoadstoneError:
        return type(self._error)(self._error._file, self._error._cause)
