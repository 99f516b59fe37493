"""Filtering, renaming, recipes and casting, by name."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loadstone._dtypes import DType
from loadstone._errors import MismatchError, MissingNameError, UsageError
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import Tensor, bare, dtype_of
from loadstone._text import quoted, some
from loadstone._trees.checkpoint import Checkpoint
from loadstone._trees.plain import Notes

if TYPE_CHECKING:
    from loadstone._transforms.recipes.recipe import Recipe

Globs = str | Iterable[str]
Renames = Mapping[str, str] | Iterable[tuple[str | re.Pattern[str], str]]


def cast_floats(tensor: Tensor, dtype: DType | None) -> Tensor:
    """What `dtype=` does to one tensor."""
    if dtype is None:
        return tensor
    if dtype.kind != "f":
        raise UsageError(
            f"casting weights to {dtype.name} would destroy them. Name a floating dtype, such as "
            "bfloat16, or use Tensor.astype."
        )
    return tensor.astype(dtype) if is_wide_float(dtype_of(tensor)) else tensor


def as_globs(globs: Globs | None) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def matcher(globs: list[str]) -> Callable[[str], bool]:
    """Whether any glob matches a name. A name with brackets in it also matches itself."""
    pattern = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    literal = set(globs)
    return lambda name: name in literal or pattern.match(name) is not None


def require_matches(checkpoint: Checkpoint, globs: list[str]) -> None:
    for glob in globs:
        matches = matcher([glob])
        if not any(map(matches, checkpoint)) and not any(map(matches, checkpoint.extras)):
            wider = f"*{glob.strip('*')}*"
            hint = (
                f" Did you mean {quoted(wider)}?" if any(map(matcher([wider]), checkpoint)) else ""
            )
            raise MissingNameError(
                checkpoint._origin.label,
                f"no name matches {quoted(glob)}.{hint} {checkpoint._overview()}",
            )


def new_names(names: Iterable[str], renames: Renames) -> dict[str, str]:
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


@dataclass(frozen=True)
class Reworked:
    """A checkpoint on its way through `convert`, and where its names came from."""

    checkpoint: Checkpoint
    keep: Callable[[str], bool] | None
    """Which of its names are wanted; None for all."""
    sources: dict[str, tuple[str, ...]] | None = None
    """From each name to the original ones behind it; None while no name has changed."""
    operations: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def renamed(self, renames: Renames, notes: Notes) -> Reworked:
        leaves = {**self._tensors(), **self.checkpoint.extras}
        names = new_names(filter(self.keep, leaves) if self.keep else leaves, renames)
        if all(new == old for new, old in names.items()):
            notes.add("Renaming changed no name")
            return self
        flat = {new: leaves[old] for new, old in names.items()}
        sources: dict[str, tuple[str, ...]] = {new: (old,) for new, old in names.items()}
        return Reworked(self.checkpoint._holding(flat), None, sources)

    def through(self, recipes: Sequence[Recipe]) -> Reworked:
        """A recipe maps tensors, so the plain values stay behind."""
        from loadstone._transforms.recipes.recipe import trace

        made, earlier = trace(recipes, self._tensors()), self.sources or {}
        if not made:
            raise MismatchError(
                self.checkpoint._origin.label,
                f"the recipe leaves nothing to write. {self.checkpoint._overview()}",
            )
        sources = {
            name: tuple(first for old in traced.sources for first in earlier.get(old, (old,)))
            for name, traced in made.items()
        }
        flat = {name: traced.tensor for name, traced in made.items()}
        operations = {name: traced.steps for name, traced in made.items() if traced.steps}
        return Reworked(self.checkpoint._holding(flat), None, sources, operations)

    def _tensors(self) -> dict[str, Tensor]:
        """Those wanted, less the tensors that are their attributes and have names of their own."""
        return {
            name: bare(tensor)
            for name, tensor in self.checkpoint.items()
            if not self.keep or self.keep(name)
        }

    def survivors(self) -> Callable[[str], bool] | None:
        """Which of the original names reach the target; None if all do."""
        if self.sources is None:
            return self.keep
        return {old for olds in self.sources.values() for old in olds}.__contains__

    def changed_names(self) -> dict[str, str]:
        sources = self.sources or {}
        return {new: " + ".join(olds) for new, olds in sources.items() if olds != (new,)}
