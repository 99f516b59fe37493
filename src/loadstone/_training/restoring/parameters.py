"""Which saved parameter of a torch optimizer each live one is."""

from __future__ import annotations

from typing import Any

from loadstone._text import quoted
from loadstone._training.restoring.walk import Walk
from loadstone._trees.naming import join

Groups = list[list[Any]]
Pairing = list[tuple[int, list[Any]]]
"""For each live group: the number of the saved one, and the saved key of each of its parameters."""


def pair_parameters(
    walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None
) -> Pairing | None:
    """By name where both sides have the same names, and otherwise by position, as torch does."""
    at, entries = join(path, "param_groups"), walk.saved.entries
    keys = [list(entries(f"{at}.{number}.params").values()) for number in entries(at)]
    keys = keys or [packed["params"] for packed in template["param_groups"]]
    names = [list(entries(f"{at}.{number}.param_names").values()) for number in entries(at)]
    # torch.distributed.checkpoint has names as its keys.
    theirs = _bare(names if list(map(len, names)) == list(map(len, keys)) else keys)
    ours = _bare(
        [
            group.get("param_names") or [walk.parameter_names.get(id(p)) for p in group["params"]]
            for group in optimizer.param_groups
        ]
    )
    if ours and theirs and ours != theirs:
        if pairing := _by_name(ours, theirs, keys):
            walk.reordered.add(id(optimizer))
            return pairing
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != list(map(len, keys)):
        walk.problem(
            path,
            f"its groups have {sizes} parameters here, but {list(map(len, keys))} in the "
            "checkpoint.",
        )
        return None
    if ours and theirs and (moved := _moved(ours, theirs)):
        walk.problem(
            path,
            f"it has other parameters than the saved one, and {quoted(moved)} in another place, so "
            "their state cannot be matched.",
        )
        return None
    return list(enumerate(keys))


def _bare(groups: Groups) -> Groups | None:
    """The names without what wrappers add to them, or None if they are not all names."""
    from loadstone._frameworks.torch_modules import without_wrappers

    if not all(isinstance(name, str) for group in groups for name in group):
        return None
    return [list(map(without_wrappers, group)) for group in groups]


def _by_name(ours: Groups, theirs: Groups, keys: Groups) -> Pairing | None:
    if len(ours) != len(theirs) or any(len(set(group)) < len(group) for group in theirs):
        return None
    tables = [dict(zip(*pair, strict=True)) for pair in zip(theirs, keys, strict=True)]
    # Groups may have changed places, and two models may give their parameters the same names.
    free, numbers = dict(enumerate(map(sorted, theirs))), []
    for group in ours:
        number = next((n for n, names in free.items() if names == sorted(group)), None)
        if number is None:
            break
        numbers.append(number)
        del free[number]
    else:
        return [(n, [tables[n][name] for name in g]) for n, g in zip(numbers, ours, strict=True)]
    # Or parameters may have changed groups.
    merged = {name: key for table in tables for name, key in table.items()}
    if len(merged) < sum(map(len, theirs)) or sorted(merged) != sorted(n for g in ours for n in g):
        return None
    return [(number, [merged[name] for name in group]) for number, group in enumerate(ours)]


def _moved(ours: Groups, theirs: Groups) -> str | None:
    """A name that both sides have, in different positions."""
    here, there = ([name for group in side for name in group] for side in (ours, theirs))
    known = set(there)
    return next((a for a, b in zip(here, there, strict=True) if a != b and a in known), None)
