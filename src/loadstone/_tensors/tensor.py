"""The public Tensor."""

from __future__ import annotations

from typing import Any, Self

from loadstone._dtypes import DType, as_dtype
from loadstone._engine import views
from loadstone._engine.node import Node
from loadstone._engine.sweep import read_all
from loadstone._frameworks import get_framework
from loadstone._numpy import Array, np
from loadstone._tensors.casts import cast
from loadstone._tensors.handover import hand_over
from loadstone._tensors.indexing import integers, parse_axis, parse_index, parse_shape


class Tensor:
    """A tensor that has not been read. Indexing, transposing, reshaping and casting stay lazy.

    Tensors come from a `Checkpoint`; the constructor is not public.
    """

    __slots__ = ("_attributes", "_encoding", "_name", "_node", "_stays_numpy")

    def __init__(self, node: Node, encoding: str | None = None) -> None:
        self._node, self._encoding = node, encoding
        self._name: str | None = None  # for messages: the first that naming gave it
        self._stays_numpy = False  # a NumPy array among a framework's tensors
        self._attributes: dict[str, Any] | None = None  # pickled with it, and holding tensors

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values that `read` gives."""
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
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
        return True

    def __getitem__(self, index: Any) -> Tensor:
        return derive(self, views.view(self._node, *parse_index(index, self.shape)))

    def __setitem__(self, index: Any, values: Any) -> None:
        """Write to the file, broadcasting and casting as NumPy does. It must be open to write."""
        self[index]._assign(values)

    def __iadd__(self, values: Any) -> Self:
        return self._assign(values, "add")

    def __isub__(self, values: Any) -> Self:
        return self._assign(values, "subtract")

    def __imul__(self, values: Any) -> Self:
        return self._assign(values, "multiply")

    def __itruediv__(self, values: Any) -> Self:
        return self._assign(values, "divide")

    def _assign(self, values: Any, operation: str | None = None) -> Self:
        from loadstone._tensors.assign import assign

        given = values._node if isinstance(values, Tensor) else values
        assign(self._name, self._node, given, operation)
        return self

    @property
    def T(self) -> Tensor:  # noqa: N802
        return self.transpose()

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes as NumPy does; with no arguments, reverse them."""
        if not axes or axes[0] is None:
            return derive(self, views.transpose(self._node, range(self.ndim)[::-1]))
        order = [parse_axis(axis, self.ndim) for axis in integers(axes)]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"the axes {integers(axes)} must name each of {self.ndim} axes once")
        return derive(self, views.transpose(self._node, order))

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in C order. One size may be -1."""
        return derive(self, views.reshape(self._node, parse_shape(integers(shape), self.shape)))

    def astype(self, dtype: Any) -> Tensor:
        """Cast, rounding as torch does. Reading warns if a finite value overflows a float."""
        return derive(self, cast(self._node, as_dtype(dtype)))

    def shard(self, rank: int, world: int, axis: int = 0) -> Tensor:
        """One of `world` parts, cut as `torch.chunk` does; the last ones may be empty."""
        if not 0 <= rank < world:
            raise ValueError(f"rank {rank} is outside a world of {world}")
        axis = parse_axis(axis, self.ndim)
        step = -(-self.shape[axis] // world)
        return self[(*[slice(None)] * axis, slice(rank * step, (rank + 1) * step))]

    def read(self, framework: str = "numpy", device: Any = None) -> Any:
        """A new, writable, C-contiguous array in native byte order, valid after closing."""
        adapter = get_framework(framework, device)
        return hand_over([(self._name, self._node)], [adapter], device=device, thorough=False)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy tensor has to be read, so it cannot be had without a copy")
        array: Array = self.read()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        from loadstone._frameworks.dlpack import export

        (array,) = read_all([(self._name, self._node)], thorough=False)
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


def derive(tensor: Tensor, node: Node) -> Tensor:
    """A tensor made from another, whose name and encoding it keeps."""
    if node is tensor._node:
        return tensor
    derived = Tensor(node, tensor._encoding)
    derived._name, derived._stays_numpy = tensor._name, tensor._stays_numpy
    return derived


def bare(tensor: Tensor) -> Tensor:
    """Without the tensors that it has as attributes, for where those have their own places."""
    return Tensor(tensor._node, tensor._encoding) if tensor._attributes else tensor
