"""Running rules over a set of tensors, and finding everything that does not fit."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from loadstone._errors import MismatchError
from loadstone._tensors.tensor import Tensor
from loadstone._text import counted, quoted, some
from loadstone._transforms.recipes.lookup import RuleLookup
from loadstone._transforms.recipes.patterns import Captures
from loadstone._transforms.recipes.rule import Rule


class Traced(NamedTuple):
    """A tensor, the names that it was made from, and what was done to them."""

    tensor: Tensor
    sources: tuple[str, ...]
    steps: tuple[str, ...] = ()


class _Use(NamedTuple):
    """One application of a rule: the names found so far for each of its sources."""

    number: int
    rule: Rule
    captures: Captures
    names: list[list[str]]


def run(
    rules: Sequence[Rule], given: Mapping[str, Traced], label: str | None, spared: Collection[str]
) -> dict[str, Traced]:
    """The targets, in the order of their sources. One error tells of every fault.

    What comes from the original names in `spared` is never cast.
    """
    uses, untaken = _assign(rules, given)
    made: dict[str, Traced] = {}
    makers: dict[str, list[str]] = {}
    misfits: dict[str, list[str]] = {}
    for use in uses:
        names = [name for found in use.names for name in found]
        sources = tuple(dict.fromkeys(old for name in names for old in given[name].sources))
        try:
            targets = [pattern.spell(use.captures) for pattern in use.rule._targets]
            for target in targets:
                makers.setdefault(target, []).append(f"rule {use.number} from {_every(names)}")
            _require_complete(use)
            is_spared = any(old in spared for old in sources)
            results = use.rule._make([given[name].tensor for name in names], spared=is_spared)
        except MismatchError as error:
            misfits.setdefault(f"{str(error).rstrip('.')} (rule {use.number})", []).extend(names)
            continue
        earlier = dict.fromkeys(given[name].steps for name in names)
        for target, (tensor, steps) in zip(targets, results, strict=True):
            made[target] = Traced(tensor, sources, (*(s for e in earlier for s in e), *steps))
    faults = [f"For {_every(names)}: {fault}." for fault, names in misfits.items()]
    faults += [
        f"{quoted(target)} is made more than once: by {' and by '.join(by)}."
        for target, by in makers.items()
        if len(by) > 1
    ]
    if untaken:
        faults.append(
            f"No rule takes or drops {counted(len(untaken), 'name')}: {_every(untaken)}. Add "
            "rules for them, or leave them out with select or exclude."
        )
    if faults:
        raise MismatchError(label, f"the recipe does not fit these tensors. {' '.join(faults)}")
    return made


def _assign(rules: Sequence[Rule], given: Mapping[str, Traced]) -> tuple[list[_Use], list[str]]:
    """Give each name to the first rule that matches it. Also returns the names left over."""
    uses: dict[object, _Use] = {}
    lookup, untaken = RuleLookup(rules), []
    for name in given:
        found = lookup.first(name)
        if found is None:
            untaken.append(name)
            continue
        number, place, captures = found
        rule = rules[number - 1]
        if rule.concatenate is not None:
            key = number, frozenset(captures.items())
            if key not in uses:
                uses[key] = _Use(number, rule, captures, [[] for _ in rule._sources])
            uses[key].names[place].append(name)
        elif not rule.drop:
            uses[name] = _Use(number, rule, captures, [[name]])
    return list(uses.values()), untaken


def _require_complete(use: _Use) -> None:
    sources = zip(use.rule._sources, use.names, strict=False)
    if absent := [pattern.spell(use.captures) for pattern, names in sources if not names]:
        raise MismatchError(f"there is no {_every(absent)} to concatenate with")
    if any(len(names) > 1 for names in use.names):
        raise MismatchError("several names match one of the sources to concatenate")


def _every(names: Sequence[str]) -> str:
    return some(names, len(names))
