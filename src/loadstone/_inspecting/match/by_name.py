"""Pairing tensors by their shapes, their names and their order, where values cannot tell."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._inspecting.layers import natural_order
from loadstone._inspecting.match.arrangements import Arrangement, arrangements
from loadstone._inspecting.match.names import NUMBER, likeness, role
from loadstone._inspecting.match.pairs import Pair
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted

_ORDER_WORTH = 0.05  # beside the likeness of names
_MARGIN = 0.06  # by which a choice must beat its rivals, which order alone cannot
_NEAR = 200  # families on either side of one, in order, that it is held against
# The orders in which frameworks keep the axes of a convolution's kernel.
_CONVOLUTIONS = ((2, 1, 0), (3, 2, 0, 1), (2, 3, 1, 0), (4, 3, 0, 1, 2), (2, 3, 4, 1, 0))


class _Family(NamedTuple):
    """Tensors of one shape whose names differ only in the number of their layer."""

    names: list[str]
    title: str
    shape: Shape


class NameMatcher:
    def __init__(
        self,
        source: Mapping[str, Tensor],
        reference: Mapping[str, Tensor],
        hints: Mapping[str, str],
    ) -> None:
        """`hints` are more telling names for some of the source's tensors."""
        self._source, self._reference, self._hints = source, reference, hints

    def pairs(self, sources: Sequence[str], targets: Sequence[str]) -> Iterator[Pair]:
        """Layers are paired whole where both sides have as many, and the rest one by one."""
        for in_families in (True, False):
            taken: tuple[set[str], set[str]] = set(), set()
            ours = _classes(sources, self._source, self._hints, in_families)
            theirs = _classes(targets, self._reference, {}, in_families)
            for key in [key for key in theirs if key in ours]:
                for source, target, doubt in _assign(ours[key], theirs[key]):
                    option = _options(source.shape, target.shape)[0]
                    for name, new in zip(source.names, target.names, strict=True):
                        yield Pair((name,), (new,), option, by_value=False, doubt=doubt)
                    taken[0].update(source.names)
                    taken[1].update(target.names)
            sources = [name for name in sources if name not in taken[0]]
            targets = [name for name in targets if name not in taken[1]]

    def choose_layouts(self, pairs: Sequence[Pair]) -> None:
        """Where shapes allow several layouts, follow the matrices whose shapes or values do not."""
        votes = Counter(
            not pair.arrangement.keeps_order
            for pair in pairs
            if len(pair.arrangement.parts) == 2 and not self._is_embedding(pair)
            if pair.by_value or len(_options(pair.arrangement.before, pair.arrangement.after)) == 1
        )
        for pair in pairs:
            options = _options(pair.arrangement.before, pair.arrangement.after)
            if pair.by_value or len(options) == 1:
                continue
            (source,), (target,) = pair.sources, pair.targets
            transposes = votes[True] > votes[False] if votes else "kernel" in source + target
            if source in self._hints:  # it is the second factor of a product
                transposes = "kernel" not in target
            if transposes and not self._is_embedding(pair):
                pair.arrangement = next(option for option in options if not option.keeps_order)
            is_usual = pair.arrangement.permutation() in _CONVOLUTIONS and not self._is_square(pair)
            is_same = source == target and votes[False] and not votes[True]
            is_kernel = len(pair.arrangement.parts) > 2 and pair.arrangement.permutation()
            if not (is_usual or is_same or (is_kernel and not transposes and votes)):
                taken = "is" if pair.arrangement.keeps_order else "is not"
                what = (
                    "square, so it may be transposed"
                    if self._is_square(pair)
                    else "of a shape that fits in several ways"
                )
                pair.doubt = pair.doubt or f"{quoted(source)} is {what}; it {taken} taken as it is"

    def _is_embedding(self, pair: Pair) -> bool:
        name = pair.targets[0].lower()
        return (
            any(word in name for word in ("embed", "wte", "wpe"))
            and "kernel" not in pair.sources[0]
        )

    def _is_square(self, pair: Pair) -> bool:
        return len(pair.arrangement.before) == 2 == len(pair.arrangement.after)


def _options(before: Shape, after: Shape) -> list[Arrangement]:
    """The arrangements that move or merge whole axes, likeliest first."""
    shorter, longer = sorted(([n for n in shape if n != 1] for shape in (before, after)), key=len)

    def is_plausible(option: Arrangement) -> bool:
        if option.keeps_order:
            first, second = (set(itertools.accumulate(s, int.__mul__)) for s in (shorter, longer))
            return first <= second
        return len(option.parts) == len(longer)

    def rank(option: Arrangement) -> tuple[bool, bool, bool]:
        order, count = option.order, len(option.order)
        is_rotation = all((order[0] + step) % count == axis for step, axis in enumerate(order))
        return not option.keeps_order, option.permutation() not in _CONVOLUTIONS, not is_rotation

    return sorted(filter(is_plausible, arrangements(before, after)), key=rank)


def _classes(
    names: Sequence[str], tensors: Mapping[str, Tensor], hints: Mapping[str, str], in_families: bool
) -> dict[tuple[int, int], list[_Family]]:
    """The families, in file order, by the size of their tensors and how many they have."""
    alike: dict[tuple[str, Shape], list[str]] = {}
    for name in names:
        title = hints.get(name, name)
        alike.setdefault(
            (NUMBER.sub("#", title) if in_families else name, tensors[name].shape), []
        ).append(name)
    classes: dict[tuple[int, int], list[_Family]] = {}
    for (_, shape), members in alike.items():
        for title, own in _by_layer({name: hints.get(name, name) for name in members}).items():
            classes.setdefault((prod(shape), len(own)), []).append(_Family(own, title, shape))
    return classes


def _by_layer(titles: dict[str, str]) -> dict[str, list[str]]:
    """The number that takes the most values is the layer's. The others stay in the title."""
    split = {name: NUMBER.split(title) for name, title in titles.items()}
    columns = list(zip(*split.values(), strict=False))
    layer = max(range(1, len(columns), 2), key=lambda at: len(set(columns[at])), default=None)
    families: dict[str, list[str]] = {}
    for name in sorted(titles, key=lambda name: natural_order(titles[name])):
        parts = ["#" if at == layer and len(titles) > 1 else p for at, p in enumerate(split[name])]
        families.setdefault("".join(parts), []).append(name)
    return families


def _assign(
    sources: list[_Family], targets: list[_Family]
) -> Iterator[tuple[_Family, _Family, str | None]]:
    """Best first. A choice is in doubt if one that was still open was nearly as good."""
    scores: dict[tuple[int, int], float] = {}
    by_title = {family.title: number for number, family in enumerate(sources)}
    for t, target in enumerate(targets):
        middle = t * len(sources) // len(targets)
        near = range(max(0, middle - _NEAR), min(len(sources), middle + _NEAR))
        for s in [by_title[target.title]] if target.title in by_title else near:
            source = sources[s]
            roles = {role(source.title), role(target.title)} - {None}
            if len(roles) < 2 and _options(source.shape, target.shape):
                apart = abs((s + 0.5) / len(sources) - (t + 0.5) / len(targets))
                scores[s, t] = likeness(source.title, target.title) - _ORDER_WORTH * apart
    of_source: dict[int, list[int]] = {}
    of_target: dict[int, list[int]] = {}
    for s, t in scores:
        of_source.setdefault(s, []).append(t)
        of_target.setdefault(t, []).append(s)
    guessed: dict[int, str] = {}  # targets that a guess has left with less choice
    taken: tuple[set[int], set[int]] = set(), set()
    for (s, t), score in sorted(scores.items(), key=lambda item: -item[1]):
        if s in taken[0] or t in taken[1]:
            continue
        taken[0].add(s)
        taken[1].add(t)
        least = score - _MARGIN
        rivals = [sources[o] for o in of_target[t] if o not in taken[0] and scores[o, t] > least]
        others = [o for o in of_source[s] if o not in taken[1] and scores[s, o] > least]
        doubt = guessed.get(t)
        if rivals:
            doubt = f"{quoted(rivals[0].names[0])} fits as well, so order decided"
        elif others:
            doubt = (
                f"its source fits {quoted(targets[others[0]].names[0])} as well, so order decided"
            )
        guessed |= dict.fromkeys(
            others, f"{quoted(sources[s].names[0])} fits as well, so order decided"
        )
        yield sources[s], targets[t], doubt
