"""Lazy tensors made from several others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from loadstone._errors import UsageError
from loadstone._frameworks import framework_of
from loadstone._tensors.applied import Applied
from loadstone._tensors.arithmetic import MisfitError, broadcast_shape, lined_up
from loadstone._tensors.indexing import parse_axis
from loadstone._tensors.resident import Resident
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import join


def concatenate(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have, lazily.

    Args:
        tensors: Lazy tensors or arrays, of one dtype.
        axis: The only axis in which their shapes may differ.

    Returns:
        A lazy tensor.

    Raises:
        MismatchError: The dtypes or the other axes differ.
        UsageError: There is no tensor.

    Example:
        >>> qkv = loadstone.concatenate([model["q"], model["k"], model["v"]])
    """
    parts = _operands(tensors, "concatenate")
    first = node_of(parts[0])
    axis = _axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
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
    encoding = next((part.encoding for part in parts if part.encoding), None)
    return Tensor(join([node_of(part) for part in parts], axis), encoding)


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along a new axis, lazily.

    Args:
        tensors: Lazy tensors or arrays, of one shape and dtype.
        axis: The place of the new axis in the result.

    Returns:
        A lazy tensor.

    Raises:
        MismatchError: The dtypes or shapes differ.
        UsageError: There is no tensor.

    Example:
        >>> experts = loadstone.stack([model[f"experts.{n}.w"] for n in range(8)])
    """
    parts = _operands(tensors, "stack")
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise MisfitError(f"cannot stack the shapes {shape} and {part.shape}. They must agree.")
    axis = _axis(axis, len(shape) + 1)
    return concatenate([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def apply(fn: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """An elementwise function of tensors, which broadcast as in NumPy, lazily.

    The result is what `fn` gives for the whole arrays, or an error. Variables that it closes over
    keep the values that they have now.

    Args:
        fn: Gets the same piece of each tensor as a NumPy array, and returns an array of that
            shape. It is called here on zeros, to learn the dtype. When the result is read, it is
            called from any thread, on the pieces and on samples that test it.
        *tensors: Lazy tensors or arrays.

    Returns:
        A lazy tensor.

    Raises:
        MismatchError: The shapes do not broadcast. Also, here or on reading: a value that `fn`
            gives depends on other values, on its place, on the shape, or on changing state.

    Example:
        >>> clipped = loadstone.apply(lambda x: np.clip(x, -1, 1), model["w"])
    """
    if not callable(fn):
        raise TypeError(f"apply takes a function first, not {type(fn).__name__}")
    nodes = [node_of(tensor) for tensor in _operands(tensors, "apply a function to")]
    shape = broadcast_shape([node.shape for node in nodes])
    return Tensor(Applied(shape, fn, [lined_up(node, shape) for node in nodes]))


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
