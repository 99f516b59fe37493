"""Pairing tensors that hold the same values, perhaps moved, cast, fused or split."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterator
from math import prod

from loadstone._engine.boxes import Shape, c_strides
from loadstone._inspecting.layers import is_training_state
from loadstone._inspecting.match.arrangements import Arrangement, arrangements, interleavings
from loadstone._inspecting.match.pairs import Pair
from loadstone._inspecting.match.samples import Rounding, Sampler, Tolerance, probes
from loadstone._numpy import Array, np
from loadstone._tensors.tensor import dtype_of

_MOST_RIVALS = 32  # tensors with the same corners that are sampled; with more, names decide
_MOST_PARTS = 64
_FIRST_PROBES = 3  # rule out nearly every wrong guess, at the cost of as many reads
_PARENT = re.compile(r"(.*[./])([^./]+)")


class Side:
    """One checkpoint's tensors, filed by their corners."""

    def __init__(self, sampler: Sampler, rounding: Rounding) -> None:
        self.sampler, self.tensors, names = sampler, sampler.tensors, sampler.names
        corners = np.array([sampler.corners[name] for name in names]).reshape(-1, 2)
        self.keys = dict(zip(names, rounding.keys(corners), strict=True))
        self.first_keys = dict(zip(names, rounding.keys(corners[:, :1]), strict=True))
        self.constant = set(filter(sampler.is_constant, names))
        self.by_corners: dict[Hashable, list[str]] = {}
        self.by_first: dict[Hashable, list[str]] = {}
        for name in names:
            for key in self.keys[name]:
                self.by_corners.setdefault((self.size(name), key), []).append(name)
            for key in self.first_keys[name] if name not in self.constant else ():
                self.by_first.setdefault(key, []).append(name)

    def size(self, name: str) -> int:
        return prod(self.tensors[name].shape)

    def like(self, other: Side, name: str) -> list[str]:
        """Those with the size and the corners of another side's tensor, or too many of them."""
        lists = (self.by_corners.get((other.size(name), key), ()) for key in other.keys[name])
        return list(dict.fromkeys(n for own in lists for n in own[: _MOST_RIVALS + 1]))

    def starting(self, keys: Collection[Hashable], free: Collection[str]) -> list[str]:
        names = dict.fromkeys(n for key in keys for n in self.by_first.get(key, ()) if n in free)
        return list(names)


class ValueMatcher:
    def __init__(self, source: Sampler, reference: Sampler) -> None:
        tensors = [*source.tensors.values(), *reference.tensors.values()]
        self._rounding = Rounding(set(map(dtype_of, tensors)))
        self.source, self.reference = Side(source, self._rounding), Side(reference, self._rounding)

    def closest(self, target: str) -> list[Pair]:
        """The sources whose samples fit best. Several, if they cannot be told apart by those."""
        rivals = self.source.like(self.reference, target)
        if target in self.reference.constant or len(rivals) > _MOST_RIVALS:
            return []
        shape, found = self.reference.tensors[target].shape, {}
        for name in rivals:
            before = self.source.tensors[name].shape
            fits = self._fits(
                self.source, name, arrangements(before, shape), self.reference, target
            )
            fits = fits or self._fits(
                self.source, name, interleavings(before, shape), self.reference, target
            )
            if fits:
                best, *others = sorted(fits, key=fits.__getitem__)
                found[name] = fits[best], Pair((name,), (target,), best, others=others)
        least = min((error for error, _ in found.values()), default=0)
        closest = [pair for error, pair in found.values() if error == least]
        return [pair for pair in closest if not is_training_state(pair.sources[0])] or closest

    def _fits(
        self,
        side: Side,
        name: str,
        options: Collection[Arrangement],
        other: Side,
        part: str,
        start: tuple[int, int] = (0, 0),
    ) -> dict[Arrangement, float]:
        """The error of each way to arrange `name` with `part` at an (axis, offset) in it."""
        tolerance = Tolerance.between(dtype_of(side.tensors[name]), dtype_of(other.tensors[part]))
        indexes, shape = probes(other.size(part)), other.tensors[part].shape
        few = indexes[len(indexes) // 2 :][:_FIRST_PROBES]
        errors = dict.fromkeys(options, 0.0)
        for chosen in (few, indexes):
            values = other.sampler.at(part, chosen) if errors else chosen
            for option in list(errors):
                origins = option.origins(_within(chosen, shape, option.after, *start))
                if (error := tolerance.error(side.sampler.at(name, origins), values)) is None:
                    del errors[option]
                else:
                    errors[option] = error
        return errors

    def fused(self, sources: set[str], targets: set[str]) -> Iterator[Pair]:
        """Takes the names that it uses out of both sets."""
        for whole, wholes, parts, free in (
            (self.source, sources, self.reference, targets),
            (self.reference, targets, self.source, sources),
        ):
            for name in [n for n in whole.sampler.names if n in wholes and n not in whole.constant]:
                if found := self._parts_of(whole, name, parts, free):
                    for own, names, arrangement, axis in [
                        (name, *found),
                        *_siblings(whole, wholes, name, parts, free, found[0]),
                    ]:
                        wholes.discard(own)
                        free.difference_update(names)
                        if whole is self.source:
                            yield Pair((own,), names, arrangement, axis)
                        else:
                            yield Pair(names, (own,), arrangement.inverse(), axis)

    def _parts_of(
        self, whole: Side, name: str, parts: Side, free: set[str]
    ) -> tuple[tuple[str, ...], Arrangement, int] | None:
        size, before = whole.size(name), whole.tensors[name].shape
        for first in parts.starting(whole.first_keys[name], free)[:_MOST_RIVALS]:
            shape = parts.tensors[first].shape
            for axis, length in enumerate(shape):
                total, rest = divmod(size * length, parts.size(first))
                if rest or total <= length:
                    continue
                joined = (*shape[:axis], total, *shape[axis + 1 :])
                options = [*arrangements(before, joined), *interleavings(before, joined)]
                for option in self._fits(whole, name, options, parts, first):
                    if found := self._following(whole, name, option, axis, parts, free, first):
                        return found, option, axis
        return None

    def _following(
        self,
        whole: Side,
        name: str,
        option: Arrangement,
        axis: int,
        parts: Side,
        free: set[str],
        first: str,
    ) -> tuple[str, ...] | None:
        """The parts that fill the rest of the axis, each found by the value that it starts with."""
        names, reached, joined = [first], parts.tensors[first].shape[axis], option.after
        while reached < joined[axis] and len(names) < _MOST_PARTS:
            start = option.origins(np.array([reached * c_strides(joined, 1)[axis]]))
            (keys,) = self._rounding.keys(whole.sampler.at(name, start).reshape(1, 1))
            for part in parts.starting(keys, free):
                shape = parts.tensors[part].shape
                is_slice = _others(shape, axis) == _others(joined, axis) and len(shape) == len(
                    joined
                )
                if part not in names and is_slice and reached + shape[axis] <= joined[axis]:
                    if self._fits(whole, name, [option], parts, part, (axis, reached)):
                        break
            else:
                return None
            names.append(part)
            reached += shape[axis]
        return tuple(names) if reached == joined[axis] else None


def _others(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _within(indexes: Array, part: Shape, whole: Shape, axis: int, offset: int) -> Array:
    """Flat indexes of a part, as those of the whole that it lies in."""
    if part == whole:
        return indexes
    places = list(np.unravel_index(indexes, part))
    places[axis] += offset
    found: Array = np.ravel_multi_index(places, whole)
    return found


def _siblings(
    whole: Side, wholes: set[str], name: str, parts: Side, free: set[str], names: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...], Arrangement, int]]:
    """The biases beside fused weights, where they are all zeros and so show nothing themselves."""
    parents = [_PARENT.fullmatch(each) for each in (name, *names)]
    if not all(parents):
        return
    own, *others = (found[1] + "bias" for found in filter(None, parents))
    if own in wholes and own in whole.constant and free.issuperset(others):
        shapes = [parts.tensors[other].shape for other in others]
        options = arrangements(whole.tensors[own].shape, (sum(map(prod, shapes)),))
        if options and len(set(others)) == len(others) and all(len(s) == 1 for s in shapes):
            yield own, tuple(others), options[0], 0
