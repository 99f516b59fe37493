"""Converting a checkpoint: open, transform, save, streaming."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from loadstone._dtypes import as_dtype
from loadstone._errors import MissingNameError
from loadstone._loading.open import SourceLike, open
from loadstone._models.assets import companion_names
from loadstone._saving.documents import make_document, text_metadata
from loadstone._saving.like import require_like
from loadstone._saving.publish import Plan, WriteReport
from loadstone._saving.targets import PathLike, Target, parse_target
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._transforms.names import (
    Globs,
    Renames,
    Reworked,
    as_globs,
    cast_floats,
    matcher,
    require_matches,
)
from loadstone._trees.checkpoint import Checkpoint
from loadstone._trees.plain import Notes

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from loadstone._transforms.recipes.recipe import Recipe, RecipeLike


def convert(
    source: SourceLike,
    target: PathLike,
    *,
    select: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    rename: Renames = (),
    recipe: RecipeLike = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    tied: str = "once",
    executor: Executor | None = None,
    dry_run: bool = False,
    progress: bool = False,
    like: SourceLike | None = None,
) -> WriteReport:
    """Write a checkpoint in another format or shape, atomically and in fixed memory.

    In order: `select` takes what is under a prefix, the `include` and `exclude` globs filter
    names, the (regex, replacement) pairs of `rename` apply, then `recipe` (one or a list), and
    `dtype` casts the floating tensors of 16 bits or more. The result must have the names and
    shapes of the checkpoint `like`, if one is given. With an `executor`, each shard is written by
    a task of its own. An existing target is replaced.
    """
    place, notes = parse_target(target), Notes()
    wanted = None if dtype is None else as_dtype(dtype)
    recipes = _recipes(recipe)
    if executor is not None:
        _require_executor(executor)
    with open(source) as whole:
        part = whole.subtree(select) if select else whole
        keep = _filter(part, as_globs(include), as_globs(exclude), notes)
        result = Reworked(part, keep)
        if rename:
            result = result.renamed(rename, notes)
        if recipes:
            result = result.through(recipes)
        metadata = _metadata(whole)
        for link in recipes:
            metadata |= link.metadata
        document = make_document(
            result.checkpoint,
            place.writer,
            notes,
            keep=result.keep,
            change=partial(cast_floats, dtype=wanted),
            metadata=metadata or None,
            tied=tied,
        )
        if like is not None:
            with open(like, limits=whole._origin.limits) as reference:
                require_like(document, reference, notes)
        plan = Plan(document, place, max_shard_size, notes)
        companions = to_copy(whole._origin.folder, place)
        if not dry_run:
            plan.write(
                executor=executor, progress=progress, companions=companions, release=whole.close
            )
        return replace(
            plan.report,
            left_out=_left_out(whole, part, select, result.survivors()),
            renamed=result.changed_names(),
            operations=result.operations,
            copied=tuple(companions),
            dry_run=dry_run,
        )


def _recipes(recipe: RecipeLike) -> list[Recipe]:
    if recipe is None or recipe == ():
        return []
    from loadstone._transforms.recipes.recipe import (
        as_recipes,  # late, so that other work starts quickly
    )

    return as_recipes(recipe)


def _require_executor(executor: object) -> None:
    is_client = hasattr(executor, "get_executor")
    if is_client or not hasattr(executor, "submit"):
        hint = ". Pass client.get_executor()" if is_client else ""
        raise TypeError(
            f"an executor is a concurrent.futures.Executor, not {type(executor).__name__}{hint}"
        )


def _filter(
    checkpoint: Checkpoint, include: list[str], exclude: list[str], notes: Notes
) -> Callable[[str], bool] | None:
    if not include and not exclude:
        return None
    require_matches(checkpoint, include)
    names = [*checkpoint, *checkpoint.extras]
    for glob in exclude:
        if not any(map(matcher([glob]), names)):
            notes.add("These exclusions matched nothing", glob)
    included, excluded = matcher(include or ["*"]), matcher(exclude)

    def keep(name: str) -> bool:
        return included(name) and not excluded(name)

    if names and not any(map(keep, names)):
        raise MissingNameError(
            checkpoint._origin.label,
            f"the exclusions leave nothing to write. {checkpoint._overview()}",
        )
    return keep


def _left_out(
    whole: Checkpoint, part: Checkpoint, select: str | None, keep: Callable[[str], bool] | None
) -> tuple[str, ...]:
    """The source's names, of tensors and of plain values, that do not reach the target."""
    if part is whole and keep is None:
        return ()
    kept = {name for name in [*part, *part.extras] if keep is None or keep(name)}
    if select:
        joints = ("",) if select.endswith((".", "/")) else (".", "/")
        kept = {select + joint + name for name in kept for joint in joints} | {select}
    return tuple(name for name in [*whole, *whole.extras] if name not in kept)


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    metadata = text_metadata(checkpoint)
    from_torch = any(module.startswith("torch") for module, _ in checkpoint._origin.imports)
    if from_torch or checkpoint.format.startswith("torch"):
        metadata.setdefault("format", "pt")  # transformers and diffusers look for it
    return metadata


def to_copy(folder: Folder | None, target: Target) -> dict[str, Callable[[], bytes]]:
    """Those that go along to the target, each with a way to read it."""
    if folder is None or not target.is_folder:
        return {}
    if isinstance(folder, LocalFolder) and os.path.isdir(target.folder):
        if os.path.samefile(folder.label, target.folder):
            return {}

    def content(name: str) -> bytes:
        with contextlib.closing(folder.open(name)) as file:
            return file.read_all()

    return {name: partial(content, name) for name in companion_names(folder)}
