"""A group is one thing: its members are dropped, renamed and moved together or not at all."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from loadstone._errors import MismatchError
from loadstone._models.model import Model
from loadstone._models.quantization.groups import Group
from loadstone._text import quoted, some


def descendants(before: Model, after: Model) -> dict[str, list[str]]:
    """From each name of `before` to the names in `after` that were made from it."""
    history = after.history
    made: dict[str, list[str]] = {}
    for name in after.tensors:
        for source in history.sources_of(name):
            selected = history.prefix + source
            made.setdefault(selected if selected in before.tensors else source, []).append(name)
    return made


def require_whole(groups: Sequence[Group], made: dict[str, list[str]], after: Model) -> None:
    """Refuse a model in which only some members of a group were dropped, renamed or moved."""
    for group in groups:
        if fault := _fault(list(group.members.values()), made, after):
            raise MismatchError(
                after.label,
                f"{fault}, but they are all parts of the quantised weight {quoted(group.name)}. "
                "Treat every part alike, or dequantise (--dequantize) to work on it as one tensor.",
            )


def _fault(members: list[str], made: dict[str, list[str]], after: Model) -> str | None:
    kept = [name for name in members if name in made]
    if not kept:
        return None
    if gone := [name for name in members if name not in made]:
        return f"this would keep {some(kept)} and leave out {some(gone)}"
    steps = {name: _kinds_of_step(made[name][0], after) for name in members}
    if len(set(steps.values())) > 1:
        moved = max(members, key=lambda name: len(steps[name]))
        others = [name for name in members if steps[name] != steps[moved]]
        return f"this would {' and '.join(steps[moved])} {quoted(moved)} and not {some(others)}"
    renamed = [made[name][0] for name in members]
    if renamed == members or _go_together(members, renamed):
        return None
    return f"this would rename {some(members)} to {some(renamed)}, which no longer go together"


def _kinds_of_step(name: str, model: Model) -> tuple[str, ...]:
    return tuple(step.partition(" ")[0] for step in model.history.operations.get(name, ()))


def _go_together(old: list[str], new: list[str]) -> bool:
    """Whether the names still differ as they did, or one module has a new name for each."""
    if _differences(old) == _differences(new):
        return True
    modules = {name.rpartition(".")[0] for name in new}
    pairs = zip(old, new, strict=True)
    return len(modules) == 1 and all(_leaf(was) != _leaf(now) for was, now in pairs)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _differences(names: list[str]) -> list[str]:
    """What follows the start that the names share, whatever separates their parts."""
    plain = [re.sub(r"[./_-]", "", name).lower() for name in names]
    shared = len(os.path.commonprefix(plain))  # noqa: RUF071 (they are not paths)
    return [name[shared:] for name in plain]
