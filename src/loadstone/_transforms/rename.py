"""Renaming by regular expressions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from loadstone._errors import MismatchError, UsageError
from loadstone._models.model import Model
from loadstone._tensors.tensor import bare
from loadstone._text import quoted, some

Renames = Mapping[str, str] | Iterable[tuple[str | re.Pattern[str], str]]


def rename(model: Model, renames: Renames) -> Model:
    """The result is flat, with its plain values under their new names too."""
    if not renames:
        return model
    leaves = {name: bare(tensor) for name, tensor in model.tensors.items()} | model.extras
    names = _new_names(leaves, renames)
    changed = {new: (old,) for new, old in names.items() if new != old}
    if not changed:
        return model.noting("Renaming changed no name")
    flat = {new: leaves[old] for new, old in names.items()}
    return model.holding(flat, model.history.deriving(changed))


def _new_names(names: Iterable[str], renames: Renames) -> dict[str, str]:
    """From each new name to the old, with every (regex, replacement) pair applied in turn."""
    pairs = list(renames.items() if isinstance(renames, Mapping) else renames)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise UsageError("rename takes (regex, replacement) pairs, such as [(r'^module\\.', '')].")
    old = list(names)
    new = old
    for pattern, replacement in pairs:
        try:
            substitute = re.compile(pattern).sub
            new = [substitute(replacement, name) for name in new]
        except (re.error, IndexError) as error:
            raise UsageError(f"cannot rename {pattern!r} to {replacement!r}: {error}.") from error
    renamed = dict(zip(new, old, strict=True))
    if len(renamed) < len(old):
        name = next(name for name, was in zip(new, old, strict=True) if renamed[name] != was)
        clashing = [was for now, was in zip(new, old, strict=True) if now == name]
        raise MismatchError(
            f"renaming gives {some(clashing)} the same name, {quoted(name)}. Make the pattern "
            "more specific, or exclude all but one."
        )
    return renamed
