"""The operators and reductions of a Tensor."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self

from loadstone._engine.node import Node
from loadstone._numpy import np

if TYPE_CHECKING:
    from loadstone._tensors.reductions import Kind

Axis = int | Sequence[int] | None

_OPERATORS = ("add", "subtract", "multiply", "divide", "matmul")


class Operators:
    """What does the work is imported on first use, which keeps short commands quick."""

    __slots__ = ("_node",)
    _node: Node

    def _result(self, node: Node) -> Any:
        """A tensor of its own, with neither this one's name nor its encoding."""
        raise NotImplementedError

    def _calculate(self, operation: str, *values: Any) -> Self:
        from loadstone._tensors.arithmetic import as_operand, calculate, matmul

        operands = [v._node if isinstance(v, Operators) else as_operand(v) for v in values]
        if any(operand is None for operand in operands):
            return NotImplemented  # type: ignore[no-any-return]
        node = matmul(*operands) if operation == "matmul" else calculate(operation, *operands)
        result: Self = self._result(node)
        return result

    def __add__(self, other: Any) -> Self:
        return self._calculate("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self._calculate("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self._calculate("subtract", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._calculate("subtract", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._calculate("multiply", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._calculate("multiply", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._calculate("divide", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._calculate("divide", other, self)

    def __matmul__(self, other: Any) -> Self:
        return self._calculate("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._calculate("matmul", other, self)

    def __neg__(self) -> Self:
        return self._calculate("negative", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._calculate("absolute", self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` arrives here, and stays lazy. NumPy's other calls read the tensor."""
        reflected = isinstance(inputs[0], np.ndarray | np.generic) and inputs[-1] is self
        if reflected and method == "__call__" and ufunc.__name__ in _OPERATORS and not options:
            return self._calculate(ufunc.__name__, *inputs)
        if any(isinstance(out, Operators) for out in options.get("out", ())) or (
            method == "at" and isinstance(inputs[0], Operators)
        ):
            return NotImplemented

        def read(value: Any) -> Any:
            return np.asarray(value) if isinstance(value, Operators) else value

        return getattr(ufunc, method)(
            *map(read, inputs), **{k: read(v) for k, v in options.items()}
        )

    def __float__(self) -> float:
        return float(self._only_value())

    def __int__(self) -> int:
        return int(self._only_value())

    def _only_value(self) -> Any:
        if prod(self._node.shape) != 1:
            raise TypeError(f"a tensor of shape {self._node.shape} is not one number")
        return np.asarray(self).reshape(())[()]

    def _reduce(self, kind: Kind, axis: Axis, keepdims: bool, options: dict[str, Any]) -> Self:
        from loadstone._tensors.arithmetic import reduce

        result: Self
        if "out" in options:  # NumPy's functions always pass it, and give arrays
            result = getattr(np.asarray(self), kind)(axis=axis, keepdims=keepdims, **options)
        elif options:
            raise TypeError(f"{kind} takes axis and keepdims, not {', '.join(options)}")
        else:
            result = self._result(reduce(self._node, kind, axis, keepdims))
        return result

    def sum(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Self:
        """Add the values up, lazily. Floats are summed in float64.

        Args:
            axis: An axis or several. All of them by default.
            keepdims: Keep those axes, with a size of 1.
            **options: What `numpy.sum` passes on. That reads the tensor, and gives an array.

        Returns:
            A lazy tensor, of 64-bit integers for integers and booleans.

        Raises:
            MismatchError: An axis is outside the tensor, or repeats.

        Example:
            >>> float((w * w).sum())
        """
        return self._reduce("sum", axis, keepdims, options)

    def mean(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Self:
        """The average, lazily. Floats are summed in float64.

        Args:
            axis: An axis or several. All of them by default.
            keepdims: Keep those axes, with a size of 1.
            **options: What `numpy.mean` passes on. That reads the tensor, and gives an array.

        Returns:
            A lazy tensor, of float64 for integers and booleans.

        Raises:
            MismatchError: An axis is outside the tensor, or repeats.

        Example:
            >>> centered = w - w.mean(axis=1, keepdims=True)
        """
        return self._reduce("mean", axis, keepdims, options)

    def min(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Self:
        """The least value, lazily. It is NaN if any is.

        Args:
            axis: An axis or several. All of them by default.
            keepdims: Keep those axes, with a size of 1.
            **options: What `numpy.min` passes on. That reads the tensor, and gives an array.

        Returns:
            A lazy tensor of the same dtype.

        Raises:
            MismatchError: An axis is outside the tensor, repeats, or is empty.

        Example:
            >>> shifted = w - w.min()
        """
        return self._reduce("min", axis, keepdims, options)

    def max(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Self:
        """The greatest value, lazily. It is NaN if any is.

        Args:
            axis: An axis or several. All of them by default.
            keepdims: Keep those axes, with a size of 1.
            **options: What `numpy.max` passes on. That reads the tensor, and gives an array.

        Returns:
            A lazy tensor of the same dtype.

        Raises:
            MismatchError: An axis is outside the tensor, repeats, or is empty.

        Example:
            >>> scaled = w / abs(w).max()
        """
        return self._reduce("max", axis, keepdims, options)

    def norm(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """The Euclidean norm, lazily: the root of the sum of squares, which is taken in float64.

        Args:
            axis: An axis or several. All of them by default.
            keepdims: Keep those axes, with a size of 1.

        Returns:
            A lazy tensor of real floats, which are float64 for integers and booleans.

        Raises:
            MismatchError: An axis is outside the tensor, or repeats.

        Example:
            >>> unit_rows = w / w.norm(axis=1, keepdims=True)
        """
        return self._reduce("norm", axis, keepdims, {})
