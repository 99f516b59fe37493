"""Putting saved state back into live objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from loadstone._errors import LoadstoneError, MismatchError, warn
from loadstone._loading.open import open
from loadstone._models.opening import SourceLike
from loadstone._text import counted, some
from loadstone._training.restoring.findings import Findings
from loadstone._training.restoring.saved import Saved
from loadstone._training.restoring.walk import Walk
from loadstone._transforms.recipes.recipe import RecipeLike, apply_recipes

_MOST_PROBLEMS = 8


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    """What `restore` put back, and what it did not."""

    restored: tuple[str, ...]
    """The tensors and plain values that were put back."""
    missing: tuple[str, ...]
    """Those that the source lacks. They are as they were."""
    unexpected: tuple[str, ...]
    """The source's tensors that have no place."""
    ignored: tuple[str, ...]
    """The source's plain values that have no place. These are never an error."""
    cast: dict[str, str]
    """From each tensor that took the dtype of its place to the dtype that it was saved in."""


def restore(
    obj: Any, source: SourceLike, *, strict: bool = True, recipe: RecipeLike = None
) -> RestoreReport:
    """Fill models, optimizers, generators and the containers that hold them, in place.

    All names, shapes and dtypes are checked before anything changes. With `strict`, a missing or
    unexpected name is an error. Of a DTensor, only this rank's part is read.
    """
    with open(source) as checkpoint:
        saved = Saved(checkpoint, None if recipe is None else apply_recipes(recipe, checkpoint))
        walk = Walk(saved)
        finish = walk.plan(obj)
        found = walk.findings
        report = RestoreReport(
            restored=tuple(dict.fromkeys(found.restored)),
            missing=tuple(found.missing),
            unexpected=saved.unused_tensors(),
            ignored=saved.unused_values(),
            cast=found.cast,
        )
        _check(found, report, strict, saved.label)
        try:
            walk.tensors.read()
        except LoadstoneError as error:
            if not walk.tensors.changed:
                raise
            cause = f"{error._cause} The state is now partly overwritten; restore it again."
            raise type(error)(error._file, cause) from error
        finish()
        return report


def _check(found: Findings, report: RestoreReport, strict: bool, label: str | None) -> None:
    problems = found.problems + found.conflicts * strict
    sentences = problems[:_MOST_PROBLEMS]
    if len(problems) > _MOST_PROBLEMS:
        sentences.append(f"So it is with {counted(len(problems) - _MOST_PROBLEMS, 'other name')}.")
    if problems:
        sentences.append("Build the state as it was when it was saved, or pass a recipe.")
    if strict and (report.missing or report.unexpected):
        sentences += [
            f"{what}: {some(names)}."
            for what, names in (("Missing", report.missing), ("Unexpected", report.unexpected))
            if names
        ]
        sentences.append(_remedy(report))
    if sentences:
        raise MismatchError(
            label, f"it does not fit, so nothing was changed. {' '.join(sentences)}"
        )
    for conflict in found.conflicts:
        warn(f"{conflict} The first was restored.")


def _remedy(report: RestoreReport) -> str:
    for wanted in report.missing[:1]:
        for name in report.unexpected:
            if name.endswith(f".{wanted}"):
                prefix = name.removesuffix(f".{wanted}")
                return f"To restore one part, pass loadstone.open(source).subtree({prefix!r})."
    return "Pass strict=False to restore the names that match, or a recipe to rename the others."
