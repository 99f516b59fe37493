"""NumPy's rules for basic indexes, axes and shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._engine.views import Axes


def parse_index(index: Any, shape: Shape) -> tuple[tuple[range, ...], Axes]:
    """What a basic index picks from each axis, and the axes of the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    given = sum(part is not None for part in parts) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if given > len(shape):
        raise IndexError(f"too many indices: {given} for a tensor with {len(shape)} axes")
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(shape) - given)
    picks: list[range] = []
    axes: list[int | None] = []
    for part in parts:
        axis = len(picks)
        if part is None:
            axes.append(None)
        elif isinstance(part, slice):
            pick = range(shape[axis])[part]
            picks.append(
                pick if len(pick) > 1 else range(pick[0], pick[0] + 1) if pick else range(0)
            )
            axes.append(axis)
        else:
            number = _integer(part)
            if not -shape[axis] <= number < shape[axis]:
                raise IndexError(f"index {number} is outside axis {axis}, of size {shape[axis]}")
            picks.append(range(number % shape[axis], number % shape[axis] + 1))
    return tuple(picks), tuple(axes)


def _integer(part: Any) -> int:
    if not isinstance(part, bool):
        try:
            return operator.index(part)
        except TypeError:
            pass
    raise IndexError(
        f"a lazy tensor takes integers, slices, None and ..., not {type(part).__name__}. "
        "Call .read() first for other indexes."
    )


def integers(arguments: Sequence[Any]) -> Shape:
    """Arguments given either one by one or as a single sequence."""
    if len(arguments) == 1 and hasattr(arguments[0], "__iter__"):
        arguments = arguments[0]
    return tuple(map(operator.index, arguments))


def parse_axis(axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"axis {axis} is outside a tensor with {ndim} axes")
    return operator.index(axis) % ndim


def parse_shape(wanted: Shape, old: Shape) -> Shape:
    """The shape with its -1 worked out."""
    shape, known = wanted, prod(size for size in wanted if size != -1)
    if wanted.count(-1) == 1 and known > 0:
        shape = tuple(prod(old) // known if size == -1 else size for size in wanted)
    if prod(shape) != prod(old) or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape a tensor of shape {old} into {wanted}")
    return shape
