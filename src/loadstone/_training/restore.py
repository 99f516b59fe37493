"""Putting saved state back into live objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from loadstone._errors import LoadstoneError, MismatchError, warn
from loadstone._filesets.sharded.names import FORMAT as RANKS_FORMAT
from loadstone._loading.open import open
from loadstone._models.checkpoint import Checkpoint
from loadstone._models.opening import SourceLike
from loadstone._reports import Report
from loadstone._text import counted, quoted, some
from loadstone._training.restoring.dispatch import DispatchingWalk
from loadstone._training.restoring.exclusions import Exclusions
from loadstone._training.restoring.findings import Findings, Later
from loadstone._training.restoring.quantized import dequantized_for
from loadstone._training.restoring.saved import Saved
from loadstone._training.restoring.walk import Walk
from loadstone._transforms.recipes.recipe import RecipeLike, apply_recipes
from loadstone._transforms.select import Globs, as_globs
from loadstone._trees.filling import filling

_MOST_PROBLEMS = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class RestoreReport(Report):
    """What `restore` put back, and what it did not.

    Example:
        >>> loadstone.restore({"w": np.zeros(2)}, {"w": np.ones(2)}).restored
        ('w',)
    """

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
    excluded: tuple[str, ...] = ()
    """What `exclude` left as it was."""


def restore(
    obj: Any,
    source: SourceLike,
    *,
    strict: bool = True,
    recipe: RecipeLike = None,
    exclude: Globs = (),
) -> RestoreReport:
    """Fill models, optimizers, generators and the containers that hold them, in place.

    All names, shapes and dtypes are checked before anything changes. A quantised weight is
    dequantised, unless the state holds its packed tensors. Of a DTensor, only this rank's part is
    read.

    Args:
        obj: The live state: anything that `save` takes, and that can be changed in place.
        source: Anything that `open` takes.
        strict: Whether a missing or unexpected name is an error.
        recipe: Renames and reshapes the source's tensors first.
        exclude: Globs of names to leave as they are, such as a new head. They are neither missing
            nor unexpected.

    Returns:
        The names that were restored, and those that were not.

    Raises:
        MismatchError: The source does not fit the state. Nothing has changed.
        DamagedError: A checksum failed. The message says if the state is partly overwritten.

    Example:
        >>> state = {"body": np.zeros(2), "head": np.zeros(5)}
        >>> saved = {"body": np.ones(2), "head": np.ones(3)}
        >>> loadstone.restore(state, saved, exclude="head").restored
        ('body',)
    """
    with open(source) as checkpoint:
        return Restoration(obj, checkpoint, strict, recipe, exclude).apply()


class _Planned(NamedTuple):
    walk: Walk
    finish: Later


class Restoration:
    """A restore that is planned, and known to fit. Nothing changes before `apply`."""

    def __init__(
        self, obj: Any, checkpoint: Checkpoint, strict: bool, recipe: RecipeLike, exclude: Globs
    ) -> None:
        self._walk, self._finish = _plan_for_target(obj, checkpoint, recipe, as_globs(exclude))
        found, saved = self._walk.findings, self._walk.saved
        self.rounded = found.rounded
        """The tensors that lose precision."""
        self._report = RestoreReport(
            restored=tuple(dict.fromkeys(found.restored)),
            missing=tuple(found.missing),
            unexpected=(*saved.unused_tensors(), *found.unexpected),
            ignored=saved.unused_values(),
            cast=found.cast,
            excluded=tuple(dict.fromkeys(found.excluded)),
        )
        _check(found, self._report, strict, saved.label)

    def check(self) -> None:
        """Raise DamagedError if `apply` would."""
        self._walk.tensors.check()

    def apply(self) -> RestoreReport:
        walk = self._walk
        _warn(walk, self._report)
        with filling(walk.objects):
            try:
                walk.tensors.read(has_small_records=walk.saved.format == RANKS_FORMAT)
            except LoadstoneError as error:
                if not walk.tensors.changed:
                    raise
                cause = f"{error._cause} The state is now partly overwritten; restore it again."
                raise type(error)(error._file, cause) from error
            self._finish()
        return self._report


def _plan_for_target(
    obj: Any, checkpoint: Checkpoint, recipe: RecipeLike, exclude: list[str]
) -> _Planned:
    """With the tensors as they are stored, unless the state has no place for a weight's scales."""

    def plan(source: Checkpoint) -> _Planned:
        saved = Saved(source, None if recipe is None else apply_recipes(recipe, source))
        walk = DispatchingWalk(saved, Exclusions(exclude))
        return _Planned(walk, walk.plan(obj))

    try:
        stored = plan(checkpoint)
    except MismatchError:  # as from a recipe that was written for whole weights
        if (plain := dequantized_for(checkpoint, None)) is None:
            raise
        return plan(plain)
    walk = stored.walk
    if not (walk.findings.problems or walk.findings.missing or walk.saved.unused_tensors()):
        return stored
    plain = dequantized_for(checkpoint, walk if recipe is None else None)
    return stored if plain is None else plan(plain)


def _check(found: Findings, report: RestoreReport, strict: bool, label: str | None) -> None:
    problems = found.problems + found.conflicts * strict
    sentences = problems[:_MOST_PROBLEMS]
    if len(problems) > _MOST_PROBLEMS:
        sentences.append(f"So it is with {counted(len(problems) - _MOST_PROBLEMS, 'other name')}.")
    if problems:
        sentences.append(
            "Build the state as it was when it was saved, pass a recipe, or name what is new in "
            "exclude=."
        )
    if strict and (report.missing or report.unexpected):
        sentences += [
            f"{what}: {some(names)}."
            for what, names in (("Missing", report.missing), ("Unexpected", report.unexpected))
            if names
        ]
        sentences.append(_remedy(found, report))
    if sentences:
        raise MismatchError(
            label, f"it does not fit, so nothing was changed. {' '.join(sentences)}"
        )


def _remedy(found: Findings, report: RestoreReport) -> str:
    for wanted in report.missing[:1]:
        for name in report.unexpected:
            if name.endswith(f".{wanted}"):
                prefix = name.removesuffix(f".{wanted}")
                return f"To restore one part, pass loadstone.open(source).subtree({prefix!r})."
            if wanted.endswith(f".{name}"):
                prefix = wanted.removesuffix(f".{name}")
                return f"Its names lack the prefix {quoted(prefix)}. Restore that part alone."
    if found.missing_tensors or (report.missing and report.unexpected):
        return (
            "The missing ones would stay untrained. If they have other names in the checkpoint, "
            "pass a recipe. If they are new, name them in exclude=."
        )
    return "Pass strict=False to restore the names that match, or a recipe to rename the others."


def _warn(walk: Walk, report: RestoreReport) -> None:
    found, restored = walk.findings, set(report.restored)
    for conflict in found.conflicts:
        warn(f"{conflict} The first was restored.")
    if idle := walk.exclusions.idle():
        warn(f"These exclusions matched nothing: {some(idle)}.")
    if found.missing_tensors and report.unexpected and restored.isdisjoint(walk.saved.tensors):
        warn(f"No tensor was restored, as no name matches. {_remedy(found, report)}")
    by_rank = walk.saved.by_rank
    if by_rank and by_rank.saved_ranks != by_rank.ranks:
        prefixes = tuple(f"{name}." for name in restored)
        if names := [n for n in walk.saved.names_by_rank if f"{n}.".startswith(prefixes)]:
            warn(
                f"{some(names)} differed between the {by_rank.saved_ranks} ranks that saved them, "
                "so on another number of ranks the run will not go on exactly as it would have."
            )
    if unwritten := [name for name in found.unwritten if name not in restored]:
        warn(
            f"The buffers {some(unwritten)} are not restored from the checkpoint, and the model "
            "seems to come from the meta device through to_empty(), which leaves them "
            "uninitialised. Compute them again before you run it."
        )
