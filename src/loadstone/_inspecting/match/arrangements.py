"""The ways in which the elements of one shape can be moved into another."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from loadstone._engine.boxes import Shape, c_strides, finest
from loadstone._numpy import Array, np
from loadstone._tensors.tensor import Tensor

_MOST_AXES = 5  # that are tried in every order
_LARGEST_HEAD = 512
_FUSED = 3  # query, key and value


class Arrangement(NamedTuple):
    """Split the axes of `before` into `parts`, put those in `order`, and merge them to `after`."""

    before: Shape
    parts: Shape
    order: Shape
    after: Shape

    @property
    def keeps_order(self) -> bool:
        return self.order == tuple(sorted(self.order))

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.parts).transpose(self.order).reshape(self.after)

    def inverse(self) -> Arrangement:
        moved = tuple(self.parts[axis] for axis in self.order)
        order = tuple(sorted(range(len(moved)), key=self.order.__getitem__))
        return Arrangement(self.after, moved, order, self.before)

    def origins(self, indexes: Array) -> Array:
        """Where the elements at these flat indexes of the result come from."""
        if self.keeps_order:
            return indexes
        strides = c_strides(self.parts, 1)
        places = np.unravel_index(indexes, [self.parts[axis] for axis in self.order])
        found: Array = sum(
            place * strides[axis] for place, axis in zip(places, self.order, strict=True)
        )  # type: ignore[assignment]
        return found

    def permutation(self) -> Shape | None:
        """The order of the axes, if that is all that changes."""
        own = [axis for axis, size in enumerate(self.before) if size > 1]
        if sorted(self.before) != sorted(self.after) or len(own) != len(self.parts):
            return None
        moved, ones = iter(self.order), iter(a for a, size in enumerate(self.before) if size == 1)
        axes = tuple(own[next(moved)] if size > 1 else next(ones) for size in self.after)
        return axes if tuple(self.before[axis] for axis in axes) == self.after else None

    def keys(self) -> dict[str, Any]:
        """As a rule says it."""
        if self.keeps_order and self.before == self.after:
            return {}
        if (axes := self.permutation()) is not None and not self.keeps_order:
            return {"transpose": True if axes == (1, 0) else axes}
        if self.keeps_order:
            return {"reshape": self.after}
        letters = string.ascii_lowercase
        sized = [f"{letter}={size}" for letter, size in zip(letters, self.parts, strict=False)]
        numbers = range(len(self.parts))
        left = [
            [letters[g[0]], *(sized[n] for n in g[1:])] if g else []
            for g in self._groups(self.before, numbers)
        ]
        right = [[letters[n] for n in group] for group in self._groups(self.after, self.order)]
        return {"reshape": f"{_side(left)} -> {_side(right)}"}

    def _groups(self, shape: Shape, order: Sequence[int]) -> Iterator[list[int]]:
        rest = iter(order)
        for size in shape:
            group: list[int] = []
            while prod(self.parts[number] for number in group) < size:
                group.append(next(rest))
            yield group


def _side(groups: list[list[str]]) -> str:
    return " ".join(f"({' '.join(g)})" if g[1:] else g[0] if g else "1" for g in groups)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(maxsize=4096)
def arrangements(before: Shape, after: Shape) -> tuple[Arrangement, ...]:
    """A reshape, and then each transpose with a reshape before or after it."""
    if prod(before) != prod(after):
        return ()
    parts = _squeezed(before)
    found = [Arrangement(before, parts, tuple(range(len(parts))), after)]
    if prod(before):
        found += _transposes(before, after)
        found += [each.inverse() for each in _transposes(after, before)]
    probes = np.random.default_rng(0).integers(max(1, prod(after)), size=32)
    distinct: dict[bytes, Arrangement] = {}
    for each in found:
        distinct.setdefault(each.origins(probes).tobytes(), each)
    return tuple(distinct.values())


def _transposes(before: Shape, after: Shape) -> Iterator[Arrangement]:
    sizes = _squeezed(before)
    for axes in itertools.permutations(range(len(sizes))) if len(sizes) <= _MOST_AXES else ():
        fine = finest(tuple(sizes[axis] for axis in axes), after)
        if fine is None:
            continue
        splits: dict[int, list[int]] = {axis: [] for axis in axes}  # the places of each axis' parts
        places = iter(range(len(fine)))
        for axis in axes:
            while prod(fine[place] for place in splits[axis]) < sizes[axis]:
                splits[axis].append(next(places))
        original = [place for axis in sorted(axes) for place in splits[axis]]
        order = tuple(original.index(place) for place in range(len(fine)))
        yield Arrangement(before, tuple(fine[place] for place in original), order, after)


@functools.lru_cache(maxsize=1024)
def interleavings(before: Shape, after: Shape) -> tuple[Arrangement, ...]:
    """What attention does within one axis: rotary pairs as halves, and QKV grouped by head."""
    sizes = _squeezed(before)
    layouts = [a.order for a in arrangements(before, after) if a.permutation() is not None]
    found = []
    for layout, axis in itertools.product(layouts if len(sizes) <= 2 else (), range(len(sizes))):
        for factors, shuffle in _shuffles(sizes[axis]):
            parts = (*sizes[:axis], *factors, *sizes[axis + 1 :])
            own = [
                [axis + n for n in shuffle] if a == axis else [a + 2 * (a > axis)] for a in layout
            ]
            found.append(Arrangement(before, parts, tuple(itertools.chain(*own)), after))
    return tuple(found)


def _shuffles(size: int) -> Iterator[tuple[Shape, Shape]]:
    for head in range(2, min(size // 2, _LARGEST_HEAD) + 1):
        if size % head == 0 and head % 2 == 0 and head > 2:
            yield (size // head, head // 2, 2), (0, 2, 1)
            yield (size // head, 2, head // 2), (0, 2, 1)
        if size % (_FUSED * head) == 0 and (heads := size // (_FUSED * head)) > 1:
            yield (heads, _FUSED, head), (1, 0, 2)
            yield (_FUSED, heads, head), (1, 0, 2)
