"""The public Tensor."""

from __future__ import annotations

from typing import Any, Self

from loadstone._dtypes import DType, as_dtype
from loadstone._engine import views
from loadstone._engine.node import Node
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import read_all
from loadstone._frameworks import get_framework
from loadstone._numpy import Array, np
from loadstone._tensors.casts import cast
from loadstone._tensors.handover import hand_over
from loadstone._tensors.indexing import integers, parse_axis, parse_index, parse_shape
from loadstone._tensors.operators import Operators

_MOST_EXTRA = 16  # times a tensor's size: the largest record that is read to check it


class Tensor(Operators):
    """A tensor that has not been read.

    Indexing, transposing, reshaping, casting, `+ - * / @`, `abs` and the reductions stay lazy, and
    follow NumPy's rules. Tensors come from a `Checkpoint`; the constructor is not public.

    Example:
        >>> mean = (a["w"] + b["w"]) / 2
        >>> mean[:2].read()
    """

    __slots__ = ("_attributes", "_encoding", "_name", "_sliced", "_stays_numpy")

    def __init__(self, node: Node, encoding: str | None = None) -> None:
        self._node, self._encoding = node, encoding
        self._name: str | None = None  # for messages: the first that naming gave it
        self._stays_numpy = False  # a NumPy array among a framework's tensors
        self._attributes: dict[str, Any] | None = None  # pickled with it, and holding tensors
        self._sliced = False  # the user asked for a part, so reading it reads no more

    def _result(self, node: Node) -> Tensor:
        return Tensor(node)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values that `read` gives."""
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._node.shape)

    @property
    def nbytes(self) -> int:
        """The size of the array that `read` gives."""
        return self._node.nbytes

    @property
    def encoding(self) -> str | None:
        """How the file holds the values if not plainly, such as "qint8" or "sparse-coo"."""
        return self._encoding

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """True, but for a single number that was worked out, as in `if abs(a - b).max():`."""
        from_pass = self._node.waits and not self._node.shape
        return bool(self._only_value()) if from_pass else True

    def __getitem__(self, index: Any) -> Tensor:
        node = self._node
        part: Node | None = node.rows(index) if type(node) is Stored else None
        if part is None:
            picks, axes = parse_index(index, node.shape)
            part = node.rearranged(lambda node: views.view(node, picks, axes))
        if part is node:
            return self
        derived = Tensor(part, self._encoding)
        derived._name, derived._stays_numpy, derived._sliced = self._name, self._stays_numpy, True
        return derived

    def __setitem__(self, index: Any, values: Any) -> None:
        """Write to the file, broadcasting and casting as NumPy does. It must be open to write."""
        self[index]._assign(values)

    def __iadd__(self, values: Any) -> Self:
        return self._update("add", values)

    def __isub__(self, values: Any) -> Self:
        return self._update("subtract", values)

    def __imul__(self, values: Any) -> Self:
        return self._update("multiply", values)

    def __itruediv__(self, values: Any) -> Self:
        return self._update("divide", values)

    def _update(self, operation: str, values: Any) -> Self:
        """Write to the file, or for a tensor that has no place in one, give `self + values`."""
        from loadstone._tensors.assign import has_no_place

        if has_no_place(self._node):
            return self._calculate(operation, self, values)
        return self._assign(values, operation)

    def _assign(self, values: Any, operation: str | None = None) -> Self:
        from loadstone._tensors.assign import assign

        given = values._node if isinstance(values, Tensor) else values
        assign(self._name, self._node, given, operation)
        return self

    @property
    def T(self) -> Tensor:  # noqa: N802
        """With its axes reversed, lazily."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes as NumPy does.

        Args:
            *axes: Their new order. With none, they are reversed.

        Returns:
            A lazy tensor.

        Raises:
            ValueError: The order does not name each axis once.
        """
        order = list(range(self.ndim))[::-1]
        if axes and axes[0] is not None:
            order = [parse_axis(axis, self.ndim) for axis in integers(axes)]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"the axes {integers(axes)} must name each of {self.ndim} axes once")
        return derive(self, self._node.rearranged(lambda node: views.transpose(node, order)))

    def reshape(self, *shape: Any) -> Tensor:
        """Give the same elements, in C order, another shape.

        Args:
            *shape: The new sizes, of which one may be -1.

        Returns:
            A lazy tensor.

        Raises:
            ValueError: The shape has another number of elements.
        """
        sizes = parse_shape(integers(shape), self.shape)
        return derive(self, self._node.rearranged(lambda node: views.reshape(node, sizes)))

    def astype(self, dtype: Any) -> Tensor:
        """Cast, rounding as torch does. Reading warns if values overflow, or many become zero.

        Args:
            dtype: A name such as "bf16", or a dtype of NumPy or of a framework.

        Returns:
            A lazy tensor.

        Raises:
            ValueError: The dtype is not known.
        """
        return derive(self, cast(self._node, as_dtype(dtype)))

    def shard(self, rank: int, world: int, axis: int = 0) -> Tensor:
        """Take one of several parts, cut as `torch.chunk` does.

        Args:
            rank: Which part, from 0.
            world: How many there are.
            axis: The axis that is cut.

        Returns:
            A lazy tensor. The last parts may be empty.

        Raises:
            ValueError: The rank or the axis is out of range.
        """
        if not 0 <= rank < world:
            raise ValueError(f"rank {rank} is outside a world of {world}")
        axis = parse_axis(axis, self.ndim)
        step = -(-self.shape[axis] // world)
        return self[(*[slice(None)] * axis, slice(rank * step, (rank + 1) * step))]

    def read(self, framework: str = "numpy", device: Any = None) -> Any:
        """Read the values.

        Args:
            framework: "numpy", "torch", "jax", "tinygrad" or "paddle".
            device: Where the array goes, as that framework names it.

        Returns:
            A new, writable, C-contiguous array in native byte order, valid after closing.

        Raises:
            DamagedError: The file is cut short, or fails a checksum.
            FormatError: The tensor has no values that can be read, as a meta tensor has none.
            MismatchError: The framework lacks the dtype.
            SourceError: Reading fails, or the file has changed.
        """
        node = self._node
        if framework == "numpy" and device is None and type(node) is Stored:
            array = node.read_at_once() if self._sliced or node.source is node.source.root else None
            if array is not None:
                return array
        adapter = get_framework(framework, device)
        tensors = [(self._name, node)]
        return hand_over(tensors, [adapter], device=device, thorough=self._fills_record())[0]

    def _fills_record(self) -> bool:
        """Whether it is so much of a checksummed record that the rest is worth reading."""
        node = self._node
        guard = node.source.guard() if isinstance(node, Stored) and not self._sliced else None
        return guard is not None and guard.size <= _MOST_EXTRA * node.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy tensor has to be read, so it cannot be had without a copy")
        array: Array = self.read()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        from loadstone._frameworks.dlpack import export

        (array,) = read_all([(self._name, self._node)], thorough=self._fills_record())
        return export(array, self._node.dtype, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    def __repr__(self) -> str:
        encoding = f", encoding={self._encoding!r}" if self._encoding else ""
        return f"Tensor(shape={self.shape}, dtype={self._node.dtype.name}{encoding})"


# What the other layers may know of a tensor, beyond its public members.


def node_of(tensor: Tensor) -> Node:
    """What the engine reads."""
    return tensor._node


def dtype_of(tensor: Tensor) -> DType:
    """Unlike `Tensor.dtype`, this imports neither NumPy nor ml_dtypes."""
    return tensor._node.dtype


def name_of(tensor: Tensor) -> str | None:
    """What messages call it."""
    return tensor._name


def set_name(tensor: Tensor, name: str | None) -> None:
    tensor._name = name


def stays_numpy(tensor: Tensor) -> bool:
    """Whether it was a NumPy array among a framework's tensors, and so loads as one."""
    return tensor._stays_numpy


def set_stays_numpy(tensor: Tensor, stays: bool = True) -> None:
    tensor._stays_numpy = stays


def attributes_of(tensor: Tensor) -> dict[str, Any] | None:
    """The attributes that it was pickled with, if any of them hold tensors."""
    return tensor._attributes


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor._attributes = attributes


def set_node(tensor: Tensor, node: Node) -> None:
    """For a reader that learns what a tensor is after placing it in a tree."""
    tensor._node = node


def derive(tensor: Tensor, node: Node) -> Tensor:
    """A tensor made from another, whose name and encoding it keeps."""
    if node is tensor._node:
        return tensor
    derived = Tensor(node, tensor._encoding)
    derived._name, derived._stays_numpy = tensor._name, tensor._stays_numpy
    derived._sliced = tensor._sliced
    return derived


def bare(tensor: Tensor) -> Tensor:
    """Without the tensors that it has as attributes, for where those have their own places."""
    return Tensor(tensor._node, tensor._encoding) if tensor._attributes else tensor
