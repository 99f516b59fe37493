"""Arithmetic on shapes and on boxes, which are one rising range for each axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from operator import mul
from typing import Any

Shape = tuple[int, ...]
Box = tuple[range, ...]

_GRID = 512


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def as_slice(span: range) -> slice:
    if not span:
        return slice(0, 0)
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def index_of(box: Box) -> tuple[Any, ...]:
    """The NumPy index of a box. The ellipsis keeps a rank-0 result a view."""
    return (*map(as_slice, box), ...)


def c_strides(shape: Sequence[int], itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def offsets(start: int, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The offset of every element, in C order."""
    found = [start]
    for size, stride in zip(shape, strides, strict=True):
        found = [first + index * stride for first in found for index in range(size)]
    return found


def merge_near(
    shape: Shape, strides: Sequence[int], itemsize: int, gap: int
) -> tuple[int, int, bool]:
    """Join inner axes into one run of bytes while no more than `gap` lie between their elements.

    The strides fall from axis to axis. Gives the number of outer axes that are left, the length
    of the run, and whether the elements fill it.
    """
    split, run, dense = len(shape), itemsize, True
    while split and strides[split - 1] - run <= gap:
        split -= 1
        dense = dense and strides[split] == run
        run += (shape[split] - 1) * strides[split]
    return split, run, dense


def runs(shape: Shape, box: Box, itemsize: int) -> tuple[list[int], int]:
    """Where a box with steps of 1 lies in a C-order array: the offsets, and the bytes at each."""
    strides, split = c_strides(shape, itemsize), len(shape)
    while split and len(box[split - 1]) == shape[split - 1]:
        split -= 1
    start = sum(span.start * stride for span, stride in zip(box, strides, strict=True))
    if not split:
        return [start], prod(shape) * itemsize
    outer = split - 1
    return offsets(start, shape_of(box[:outer]), strides[:outer]), len(box[outer]) * strides[outer]


def cut(shape: Shape, room: int, order: Shape, run: int, *, aligned: bool = False) -> Iterator[Box]:
    """Cover a shape with boxes of at most `room` elements.

    A box is first stretched along `order` (the axes from slowest to fastest in the source) until
    it can be read `run` elements at a time, then in C order so that it can be written in long
    runs too. Cutting a transposed tensor in one order alone would make the other side quadratic.
    `aligned` boxes start at multiples of a power of two, as the tiles of a matrix product do.
    """
    tile = [1] * len(shape)

    def stretch(axes: Sequence[int], wanted: int) -> None:
        for axis in reversed(axes):
            most = room // (prod(tile) // tile[axis])
            tile[axis] = max(tile[axis], min(shape[axis], wanted, most))
            if tile[axis] < shape[axis]:
                return
            wanted = -(-wanted // shape[axis])

    stretch(order, run)
    stretch(range(len(shape)), room)
    stretch(order, room)
    for axis, size in enumerate(tile):
        if aligned and size < shape[axis]:
            tile[axis] -= size % min(_GRID, 1 << size.bit_length() - 1)
    places = [order.index(axis) for axis in range(len(shape))]
    for corner in itertools.product(*(range(0, shape[axis], tile[axis]) for axis in order)):
        yield tuple(
            range(corner[place], min(corner[place] + step, size))
            for place, step, size in zip(places, tile, shape, strict=True)
        )


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold, in order, the elements start to stop of a C-order array."""
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    while start < stop:
        row, skip = divmod(start, inner)
        rows = 0 if skip else (stop - start) // inner
        if rows:
            yield (range(row, row + rows), *whole(shape[1:]))
            start += rows * inner
        else:
            end = min(inner, skip + stop - start)
            for box in flat_boxes(shape[1:], skip, end):
                yield (range(row, row + 1), *box)
            start += end - skip


def finest(old: Shape, new: Shape) -> Shape | None:
    """The shape that splitting axes gives from both shapes, if there is one. It has no 1s."""
    sizes = {1, *itertools.accumulate(old, mul), *itertools.accumulate(new, mul)}
    steps = [divmod(after, before) for before, after in itertools.pairwise(sorted(sizes))]
    return None if any(rest for _, rest in steps) else tuple(size for size, _ in steps)


def matching_axes(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pair the shortest runs of axes that hold the same elements before and after a reshape."""
    groups: list[tuple[range, range]] = []
    i = j = 0
    while i < len(old) or j < len(new):
        first_i, first_j = i, j
        if i < len(old) and old[i] == 1:
            i += 1
        elif j < len(new) and new[j] == 1:
            j += 1
        else:
            left, right, i, j = old[i], new[j], i + 1, j + 1
            while left != right:
                if left < right:
                    left, i = left * old[i], i + 1
                else:
                    right, j = right * new[j], j + 1
        groups.append((range(first_i, i), range(first_j, j)))
    return groups
