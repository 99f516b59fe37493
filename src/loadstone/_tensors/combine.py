"""Lazy tensors made from several others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._errors import MismatchError, UsageError
from loadstone._frameworks import framework_of
from loadstone._numpy import Array, np
from loadstone._tensors.indexing import parse_axis
from loadstone._tensors.resident import Resident
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile, Tiled

_TEMPORARIES = 16  # bytes for each element that a function is taken to use on the way


class MisfitError(MismatchError, ValueError):
    """Tensors cannot be combined. NumPy raises ValueError for the same mistakes."""


def concatenate(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one dtype along an axis that they have, lazily."""
    parts = _operands(tensors, "concatenate")
    first = node_of(parts[0])
    axis = _axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    tiles: list[Tile] = []
    size = 0
    for node in (node_of(part) for part in parts):
        if node.dtype is not first.dtype:
            raise MisfitError(
                f"cannot join {first.dtype} and {node.dtype} tensors. Cast them to one dtype first."
            )
        if len(node.shape) != len(first.shape) or node.shape != (*before, node.shape[axis], *after):
            raise MisfitError(
                f"cannot join the shapes {first.shape} and {node.shape} along axis {axis}. They "
                "must agree in every other axis."
            )
        # Taking over the tiles keeps a tensor that grows in a loop one level deep.
        inner = node.tiles if isinstance(node, Tiled) else [((0,) * len(node.shape), node)]
        tiles += [((*at[:axis], at[axis] + size, *at[axis + 1 :]), tile) for at, tile in inner]
        size += node.shape[axis]
    encoding = next((part.encoding for part in parts if part.encoding), None)
    return Tensor(Tiled((*before, size, *after), first.dtype, tiles), encoding)


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape and dtype along a new axis, lazily."""
    parts = _operands(tensors, "stack")
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise MisfitError(f"cannot stack the shapes {shape} and {part.shape}. They must agree.")
    axis = _axis(axis, len(shape) + 1)
    return concatenate([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def apply(fn: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """An elementwise function of tensors, which broadcast as in NumPy, lazily.

    `fn` gets the same piece of each as a NumPy array, and returns an array of that shape. It is
    called here on one zero of each, to learn the dtype, and then from any thread when the result
    is read. Each value that it gives must depend only on the values at the same place.
    """
    if not callable(fn):
        raise TypeError(f"apply takes a function first, not {type(fn).__name__}")
    nodes = [node_of(tensor) for tensor in _operands(tensors, "apply a function to")]
    shape = _broadcast([node.shape for node in nodes])
    one = (1,) * len(shape)
    with np.errstate(all="ignore"):
        sample = _call(fn, [np.zeros(one, node.dtype.numpy) for node in nodes])
    if sample.dtype.name not in DTYPES:
        raise MisfitError(f"the function gives {sample.dtype} values. Have it return numbers.")
    nodes = [views.reshape(node, (*one[len(node.shape) :], *node.shape)) for node in nodes]
    return Tensor(_Applied(shape, DTYPES[sample.dtype.name], fn, nodes))


def _operands(values: Iterable[Any], verb: str) -> list[Tensor]:
    tensors = []
    for value in values:
        if not isinstance(value, Tensor):
            framework = framework_of(value)
            if framework is None:
                raise TypeError(f"can {verb} only tensors and arrays, not {type(value).__name__}")
            value = Tensor(Resident(value, framework), framework.encoding(value))
        tensors.append(value)
    if not tensors:
        raise UsageError(f"there is no tensor to {verb}. Give at least one.")
    return tensors


def _axis(axis: int, ndim: int) -> int:
    try:
        return parse_axis(axis, ndim)
    except ValueError as error:
        raise MisfitError(f"{error}.") from None


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise MisfitError(f"the shapes {listed} do not broadcast to one.") from None


def _call(fn: Callable[..., Any], pieces: Sequence[Array]) -> Array:
    shape = pieces[0].shape
    result = np.asarray(fn(*pieces))
    if result.shape != shape:
        raise MisfitError(
            f"the function turned a piece of shape {shape} into {result.shape}. It has to give "
            "one value for each that it gets."
        )
    return result


class _Applied(Elementwise):
    __slots__ = ("_fn",)

    def __init__(
        self, shape: Shape, dtype: DType, fn: Callable[..., Any], operands: Sequence[Node]
    ) -> None:
        super().__init__(shape, dtype, *operands)
        self._fn = fn

    def weight(self) -> int:
        spread = sum(node.dtype.itemsize for node in self.operands if node.shape != self.shape)
        return super().weight() + spread + _TEMPORARIES

    def parameters(self) -> Hashable:
        fn = self._fn
        if not isinstance(fn, FunctionType):
            return id(fn)
        # A lambda in a comprehension is a new object each time round, and must still keep ties.
        bound = (*(fn.__closure__ or ()), *(fn.__defaults__ or ()))
        parts = (fn.__code__, fn.__globals__, *bound, *(fn.__kwdefaults__ or {}).values())
        return tuple(map(id, parts))

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        pieces = []
        for node, value in zip(self.operands, values, strict=True):
            if value.shape != out.shape or not value.flags.owndata:  # fn may work in place
                value = np.broadcast_to(value, out.shape).copy()
            pieces.append(value.view(node.dtype.numpy))

        def complain(fault: str, _: int) -> None:
            reader.warn(f"met a floating-point fault in the applied function: {fault}.")

        with np.errstate(all="call", under="ignore", call=complain):
            result = _call(self._fn, pieces)
        if result.dtype.name != self.dtype.name:
            raise MisfitError(
                f"the function gave {self.dtype} values at first, and then {result.dtype}. End it "
                "with astype."
            )
        out.view(self.dtype.numpy)[...] = result
