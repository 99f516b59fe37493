"""Folding pairs of names into a few rules with patterns."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from loadstone._errors import MismatchError
from loadstone._inspecting.match.names import NUMBER
from loadstone._inspecting.match.pairs import Pair
from loadstone._tensors.tensor import Tensor
from loadstone._transforms.recipes.lookup import RuleLookup
from loadstone._transforms.recipes.rule import Rule

_FIELDS = "nmijk"
_SEPARATOR = re.compile(r"(?<=[./])")
_WORD = re.compile(r"(\{[^{}]*\}|[A-Za-z]+)")


class _Draft(NamedTuple):
    """A rule, with all its patterns in a row: the sources, the targets, then the ties."""

    patterns: tuple[str, ...]
    form: tuple[Any, ...]
    """How many sources and targets there are, and the operations."""
    members: list[tuple[str, ...]]
    """The names of each pair that it stands for, in the same order."""

    def rule(self) -> Rule:
        sources, targets, keys = self.form
        parts = (
            self.patterns[:sources],
            self.patterns[sources:][:targets],
            self.patterns[sources + targets :],
        )
        source, target, tie = (part[0] if len(part) == 1 else part for part in parts)
        operations: dict[str, Any] = dict(keys) | ({"tie": tie} if tie else {})
        return Rule(source, target, **operations)

    def one_by_one(self) -> list[_Draft]:
        return [_literal(names, self.form) for names in self.members]


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _literal(names: tuple[str, ...], form: tuple[Any, ...]) -> _Draft:
    return _Draft(tuple(map(_escaped, names)), form, [names])


def fold(
    pairs: Sequence[Pair], dropped: Sequence[str], reference: Mapping[str, Tensor]
) -> list[Rule]:
    """Rules that do exactly what the pairs say, and drop the other names."""
    groups: dict[Hashable, list[_Draft]] = {}
    for pair in pairs:
        names = (*pair.sources, *pair.targets, *pair.ties)
        form = len(pair.sources), len(pair.targets), tuple(pair.keys(reference).items())
        key = tuple(NUMBER.sub("#", name) for name in names), form
        groups.setdefault(key, []).append(_literal(names, form))
    drafts = [draft for group in groups.values() for draft in _by_numbers(group)]
    drafts = _by_words(_by_prefixes(drafts))
    drops = _drops(dropped, [name for pair in pairs for name in pair.sources])
    while True:
        drafts.sort(key=_generality)
        rules = [*drops, *(draft.rule() for draft in drafts)]
        lookup = RuleLookup(rules)
        # A pattern that takes another rule's name gives way, until each does only its own work.
        culprits = {
            at
            for own, draft in enumerate(drafts)
            for at in _conflicts(own, draft, lookup, rules, len(drops))
        }
        culprits = {at for at in culprits if len(drafts[at].members) > 1}
        if not culprits:
            return rules
        drafts = [
            one
            for at, d in enumerate(drafts)
            for one in (d.one_by_one() if at in culprits else [d])
        ]


def _generality(draft: _Draft) -> tuple[bool, bool, int]:
    is_star = draft.patterns[0].endswith("*")
    return is_star, len(draft.members) > 1, -len(draft.patterns[0]) * is_star


def _conflicts(
    own: int, draft: _Draft, lookup: RuleLookup, rules: list[Rule], skip: int
) -> Iterator[int]:
    count = draft.form[0]
    for names in draft.members:
        for name in names[:count]:
            found = lookup.first(name)
            if found is None:
                yield own
            elif (taker := found.number - 1 - skip) != own:
                yield max(taker, 0)
            else:
                try:
                    spelt = tuple(p.spell(found.captures) for p in rules[own + skip]._targets)
                except MismatchError:
                    spelt = ()
                if spelt != names[count:]:
                    yield own


def _by_numbers(group: list[_Draft]) -> Iterator[_Draft]:
    """Names that differ only in numbers, each of which follows one in the first source."""
    if len(group) == 1:
        yield from group
        return
    split = [[NUMBER.split(pattern) for pattern in draft.patterns] for draft in group]
    patterns, leaders = [], dict[tuple[int, ...], tuple[str, int]]()
    for place, parts in enumerate(split[0]):
        parts = parts.copy()
        for at in range(1, len(parts), 2):
            column = [int(names[place][at]) for names in split]
            steps = tuple(number - column[0] for number in column)
            if not any(steps):
                continue
            if steps not in leaders and (place or len(leaders) == len(_FIELDS)):
                for value in dict.fromkeys(column):
                    yield from _by_numbers(
                        [d for d, n in zip(group, column, strict=True) if n == value]
                    )
                return
            field, start = leaders.setdefault(
                steps, (_FIELDS[len(leaders) % len(_FIELDS)], column[0])
            )
            parts[at] = f"{{{field}{column[0] - start:+}}}".replace("+0}", "}")
        patterns.append("".join(parts))
    yield _Draft(tuple(patterns), group[0].form, [draft.members[0] for draft in group])


def _by_prefixes(drafts: list[_Draft]) -> list[_Draft]:
    """Plain renamings that change only how a name starts."""
    groups: dict[Hashable, list[_Draft]] = {}
    for draft in drafts:
        key: Hashable = id(draft)
        if len(draft.patterns) == 2:
            source, target = (_SEPARATOR.split(pattern) for pattern in draft.patterns)
            common = sum(itertools.takewhile(bool, map(operator.eq, source[::-1], target[::-1])))
            starts = ("".join(parts[: len(parts) - common]) + "*" for parts in (source, target))
            key = (*starts, draft.form) if common and {*dict(draft.form[2])} <= {"dtype"} else key
        groups.setdefault(key, []).append(draft)
    folded = []
    for key, own in groups.items():
        if isinstance(key, tuple) and len(own) > 1:
            folded.append(
                _Draft(key[:2], key[2], [names for draft in own for names in draft.members])
            )
        else:
            folded += own
    return folded


def _by_words(drafts: list[_Draft]) -> list[_Draft]:
    """Rules that differ in one word, which the source and the target share."""
    groups: dict[Hashable, dict[str, int]] = {}
    for number, draft in enumerate(drafts):
        if len(draft.patterns) == 2 and "{{" not in "".join(draft.patterns):
            source, target = (_WORD.split(pattern) for pattern in draft.patterns)
            for word in source[1::2]:
                if word.isalpha() and source.count(word) == target.count(word) == 1:
                    around = (
                        "".join("\0" if p == word else p for p in parts)
                        for parts in (source, target)
                    )
                    groups.setdefault((*around, draft.form), {})[word] = number
    folded: dict[int, _Draft | None] = {}
    for key, words in sorted(groups.items(), key=lambda item: -len(item[1])):
        if len(words := {word: n for word, n in words.items() if n not in folded}) > 1:
            assert isinstance(key, tuple)
            patterns = (
                key[0].replace("\0", f"{{part:{'|'.join(words)}}}"),
                key[1].replace("\0", "{part}"),
            )
            members = [names for number in words.values() for names in drafts[number].members]
            folded |= dict.fromkeys(words.values())
            folded[min(words.values())] = _Draft(patterns, key[2], members)
    return list(filter(None, (folded.get(number, draft) for number, draft in enumerate(drafts))))


def _drops(dropped: Sequence[str], kept: Collection[str]) -> list[Rule]:
    """For each name, the widest of a few patterns that takes nothing which is kept."""
    needed = {pattern for name in kept for pattern in _widenings(name)}
    takes: dict[str, list[str]] = {}
    for name in dropped:
        takes.setdefault(
            next((p for p in _widenings(name) if p not in needed), _escaped(name)), []
        ).append(name)
    patterns = [pattern if names[1:] else _escaped(names[0]) for pattern, names in takes.items()]
    return [Rule(patterns[0] if len(patterns) == 1 else patterns, drop=True)] if patterns else []


def _widenings(name: str) -> Iterator[str]:
    parts = _SEPARATOR.split(_escaped(name))
    for count in range(1, min(len(parts), 4)):
        yield "".join(parts[:count]) + "*"
        if count == 1:
            yield f"*{parts[-2][-1]}{parts[-1]}"
    fields = iter(range(len(name)))
    yield NUMBER.sub(lambda _: f"{{n{next(fields)}+0}}", _escaped(name))
