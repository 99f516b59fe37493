"""Finding the first rule that matches a name, without trying each of thousands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loadstone._transforms.recipes.patterns import Captures, Pattern
from loadstone._transforms.recipes.rule import Rule


class Match(NamedTuple):
    number: int
    """The rule's, from 1."""
    place: int
    """Which of its sources matched."""
    captures: Captures


_Source = tuple[int, int, Pattern]


class RuleLookup:
    """Each source pattern is filed under a piece of text that all its matches contain."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        sources = [
            (number, place, pattern)
            for number, rule in enumerate(rules, 1)
            for place, pattern in enumerate(rule._sources)
        ]
        self._exact: dict[str, _Source] = {}
        self._by_length: dict[int, dict[str, list[_Source]]] = {}
        uses = Counter(text for *_, pattern in sources if pattern.names for text in pattern.texts)
        for source in sources:
            pattern = source[2]
            if pattern.names:
                key = min(pattern.texts, key=lambda text: (uses[text], -len(text)), default="")
                self._by_length.setdefault(len(key), {}).setdefault(key, []).append(source)
            else:
                self._exact.setdefault(pattern.spell({}), source)

    def first(self, name: str, before: int | None = None) -> Match | None:
        """With `before`, among the rules of a lower number."""
        for number, place, pattern in sorted(self._candidates(name), key=lambda source: source[:2]):
            if before is not None and number >= before:
                break
            if (captures := pattern.match(name)) is not None:
                return Match(number, place, captures)
        return None

    def _candidates(self, name: str) -> Iterator[_Source]:
        if name in self._exact:
            yield self._exact[name]
        for length, filed in self._by_length.items():
            starts = range(len(name) - length + 1)
            if len(filed) <= len(starts):
                keys = {key for key in filed if key in name}
            else:
                keys = filed.keys() & (name[start : start + length] for start in starts)
            for key in keys:
                yield from filed[key]
