"""Converting a checkpoint: open, transform, save, streaming."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from loadstone._dtypes import as_dtype
from loadstone._loading.open import open
from loadstone._models.checkpoint import model_of
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike
from loadstone._saving.documents import make_document, text_metadata
from loadstone._saving.like import require_like
from loadstone._saving.publish import Plan, WriteReport
from loadstone._saving.targets import PathLike, parse_target
from loadstone._transforms.rename import Renames
from loadstone._transforms.select import Globs
from loadstone._transforms.steps import Adapters, Steps
from loadstone._trees.plain import Notes

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from loadstone._transforms.recipes.recipe import RecipeLike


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
    dequantize: bool = False,
    lora: Adapters = None,
    layout: str | None = None,
) -> WriteReport:
    """Write a checkpoint in another format or shape, atomically and in fixed memory.

    In order: `select` takes what is under a prefix, the `include` and `exclude` globs filter
    names, the (regex, replacement) pairs of `rename` apply, then `recipe` (one or a list), and
    `dtype` casts the floating tensors of 16 bits or more. The result must have the names and
    shapes of the checkpoint `like`, if one is given. With an `executor`, each shard is written by
    a task of its own. An existing target is replaced.
    """
    place, notes = parse_target(target), Notes()
    steps = Steps(
        select=select,
        layout=layout,
        include=include,
        exclude=exclude,
        rename=rename,
        recipe=recipe,
        dtype=None if dtype is None else as_dtype(dtype),
    )
    if executor is not None:
        _require_executor(executor)
    with open(source, dequantize=dequantize, lora=lora) as whole:
        model = steps(model_of(whole))
        history = model.history
        for change, name in history.notes:
            notes.add(change, name)
        document = make_document(
            model, place.writer, notes, metadata=_metadata(model) or None, tied=tied
        )
        if like is not None:
            with open(like, limits=model.limits) as reference:
                require_like(document, reference, notes)
        plan = Plan(document, place, max_shard_size, notes)
        names = model.assets.names() if place.is_folder else []
        companions = {name: partial(model.assets.read, name) for name in names}
        if not dry_run:
            plan.write(
                executor=executor, progress=progress, companions=companions, release=whole.close
            )
        return replace(
            plan.report,
            left_out=_in_order(history.left_out, model_of(whole)),
            renamed={name: " + ".join(olds) for name, olds in history.sources.items()},
            operations=dict(history.operations),
            copied=tuple(companions),
            dry_run=dry_run,
        )


def _in_order(names: tuple[str, ...], source: Model) -> tuple[str, ...]:
    if not names:
        return ()
    places = {name: place for place, name in enumerate([*source.tensors, *source.extras])}
    return tuple(sorted(names, key=lambda name: places.get(name, -1)))


def _require_executor(executor: object) -> None:
    is_client = hasattr(executor, "get_executor")
    if is_client or not hasattr(executor, "submit"):
        hint = ". Pass client.get_executor()" if is_client else ""
        raise TypeError(
            f"an executor is a concurrent.futures.Executor, not {type(executor).__name__}{hint}"
        )


def _metadata(model: Model) -> dict[str, str]:
    metadata = text_metadata(model)
    from_torch = any(module.startswith("torch") for module, _ in model.origin.imports)
    if from_torch or model.format.startswith("torch"):
        metadata.setdefault("format", "pt")  # transformers and diffusers look for it
    return metadata
