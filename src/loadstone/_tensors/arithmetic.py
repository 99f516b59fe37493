"""NumPy's rules of shape and dtype for a Tensor's operators and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Constant, Node
from loadstone._engine.passes import Kept
from loadstone._engine.sweep import read_all
from loadstone._engine.views import reshape
from loadstone._errors import MismatchError
from loadstone._frameworks import framework_of
from loadstone._numpy import np
from loadstone._tensors import products, reductions
from loadstone._tensors.expressions import (
    Builder,
    Step,
    rounded,
    unrounded,
    working_dtype,
)
from loadstone._tensors.indexing import integers, parse_axis
from loadstone._tensors.resident import Resident

Operand = Any
"""A node, or a number of Python's or NumPy's."""


class MisfitError(MismatchError, ValueError):
    """Tensors cannot be combined. NumPy raises ValueError for the same mistakes."""


def as_operand(value: Any) -> Operand | None:
    """None for what is neither a number nor an array.

    An array is copied, as the result must not follow later changes to it, unless it cannot change
    or is a map of a file.
    """
    if isinstance(value, np.generic):
        return value if value.dtype.name in DTYPES else None
    if isinstance(value, int | float | complex):
        return value
    if isinstance(value, list | tuple):
        value = np.asarray(value)
    framework = framework_of(value)
    if framework is None:
        return None
    node = Resident(value, framework)
    if isinstance(value, np.memmap) or not framework.mutable or _is_frozen(value):
        return node
    return Constant(read_all([(None, node)])[0], node.dtype)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable and 0 in value.strides


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise MisfitError(f"the shapes {listed} do not broadcast to one.") from None


def lined_up(node: Node, shape: Shape) -> Node:
    """An operand with the rank of the result that it is broadcast to."""
    node = reshape(node, (1,) * (len(shape) - len(node.shape)) + node.shape)
    return Kept(node) if node.nesting and node.shape != shape and 0 not in shape else node


def calculate(operation: str, *operands: Operand) -> Node:
    """The NumPy ufunc of that name, of operands of which at least one is a node."""
    shape = broadcast_shape([x.shape for x in operands if isinstance(x, Node)])
    builder, arguments = Builder(shape), []
    with np.errstate(all="ignore"):
        dtype = _result_dtype(operation, operands)
        working = working_dtype(dtype)
        for operand in operands:
            if not isinstance(operand, Node):
                arguments.append(builder.number(operand, working))
            elif (index := builder.inline(operand)) is not None:
                arguments.append(index)
            else:
                arguments.append(builder.load(lined_up(unrounded(operand), shape)))
    return builder.finish(Step(operation, tuple(arguments), working), dtype)


def _result_dtype(operation: str, operands: Sequence[Operand]) -> DType:
    """NumPy is asked, and so also refuses what it would, such as subtracting booleans."""
    samples = [np.empty(0, x.dtype.numpy) if isinstance(x, Node) else x for x in operands]
    name = getattr(np, operation)(*samples).dtype.name
    if name not in DTYPES:
        raise TypeError(f"cannot {operation} these operands: NumPy would give {name} values")
    return DTYPES[name]


def matmul(left: Operand, right: Operand) -> Node:
    if not all(isinstance(x, Node) and x.shape for x in (left, right)):
        raise MisfitError("@ takes operands with at least one axis. Use * for a number.")
    dtype = _result_dtype("multiply", (left, right))
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]  # a vector has none
    a = left.shape if rows else (1, *left.shape)
    b = right.shape if columns else (*right.shape, 1)
    if a[-1] != b[-2]:
        raise MisfitError(
            f"cannot multiply the shapes {left.shape} and {right.shape} as matrices, since "
            f"{a[-1]} is not {b[-2]}. One of them may need transposing."
        )
    batch = broadcast_shape([a[:-2], b[:-2]])
    factors = [
        reshape(unrounded(node), (1,) * (len(batch) + 2 - len(shape)) + shape)
        for node, shape in ((left, a), (right, b))
    ]
    product = products.matmul(factors[0], factors[1], working_dtype(dtype))
    return rounded(reshape(product, (*batch, *rows, *columns)), dtype)


def reduce(node: Node, kind: reductions.Kind, axis: Any, keepdims: bool) -> Node:
    rank = len(node.shape)
    try:
        axes = range(rank) if axis is None else [parse_axis(a, rank) for a in integers([axis])]
    except ValueError as error:
        raise MisfitError(f"{error}.") from None
    if len(set(axes)) < len(axes):
        raise MisfitError(f"the axes {axis} repeat. Name each once.")
    if kind in ("min", "max") and any(node.shape[a] == 0 for a in axes):
        raise MisfitError(f"a tensor of shape {node.shape} has no {kind} along an empty axis.")
    dtype = _reduced_dtype(node.dtype, kind)
    result = reductions.reduce(unrounded(node), kind, axes, working_dtype(dtype), reused=False)
    if not keepdims:
        result = reshape(result, tuple(n for a, n in enumerate(node.shape) if a not in axes))
    return rounded(result, dtype)


def _reduced_dtype(dtype: DType, kind: reductions.Kind) -> DType:
    if kind in ("min", "max") or dtype.kind == "f":
        return dtype
    if dtype.kind == "c":
        return DTYPES[f"float{4 * dtype.itemsize}"] if kind == "norm" else dtype
    if kind == "sum":
        return DTYPES["uint64" if dtype.kind == "u" else "int64"]
    return DTYPES["float64"]
