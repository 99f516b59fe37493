"""Converting a checkpoint: open, assemble, transform, plan, commit."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loadstone._collector import no_collections
from loadstone._dtypes import as_dtype
from loadstone._errors import UsageError
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike, open_model
from loadstone._saving.like import require_like
from loadstone._saving.planning import Options, Planner
from loadstone._saving.report import WriteReport
from loadstone._saving.targets import GGUF, Target, TargetLike, parse_target
from loadstone._sizes import parse_size
from loadstone._transforms.rename import Renames
from loadstone._transforms.select import Globs
from loadstone._transforms.steps import Adapters, Steps, effective_weights

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from loadstone._transforms.recipes.recipe import RecipeLike


def convert(
    source: SourceLike,
    target: TargetLike,
    *,
    dequantize: bool = False,
    lora: Adapters = None,
    select: str | None = None,
    layout: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    rename: Renames = (),
    recipe: RecipeLike = None,
    dtype: Any = None,
    quantize: str | None = None,
    like: SourceLike | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    tied: str = "once",
    executor: Executor | None = None,
    overwrite: bool = True,
    dry_run: bool = False,
    progress: bool = False,
) -> WriteReport:
    """Write a model in another format or shape, in one pass, atomically and in fixed memory.

    The arguments from `dequantize` to `quantize` apply in the order below.

    Args:
        source: Anything that `open` takes.
        target: As for `save`. A model folder's config and tokenizer go along to a folder.
        dequantize: Turn each quantised group into one ordinary weight.
        lora: An adapter to merge, or a list of adapters or (adapter, scale) pairs.
        select: Take what is under this prefix, and remove the prefix.
        layout: "transformers" gives a GGUF, Meta or Megatron model that library's names and config.
        include: Keep only the names that match one of these globs, or lie under one.
        exclude: Leave out the names that do.
        rename: (regex, replacement) pairs, each applied to every name.
        recipe: A `Recipe`, a built-in's name or a TOML file, or a list of them.
        dtype: Cast the floating weights. Quantised groups, counters and integers stay as they are.
        quantize: For GGUF: "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M" or "Q6_K".
        like: A checkpoint whose names and shapes the result must have.
        format: As for `save`.
        max_shard_size: As for `save`.
        tied: As for `save`.
        executor: Has each shard written by a task of its own.
        overwrite: Whether files that are there may be replaced.
        dry_run: Report, and write nothing.
        progress: Show a bar, if standard error is a terminal.

    Returns:
        What was written, and what changed on the way.

    Raises:
        MismatchError: The steps do not fit the model, or the format cannot hold the result.
        DamagedError: The source fails a checksum. The target is as it was.
        SourceError: Reading or writing failed. The target is as it was.

    Example:
        >>> loadstone.convert("last.ckpt", "model/", select="state_dict", dtype="bf16")
    """
    place = parse_target(target, format)
    _check_executor(executor, place)
    wanted = None if dtype is None else as_dtype(dtype)
    transform = Steps(
        select=select,
        layout=layout,
        include=include,
        exclude=exclude,
        rename=rename,
        recipe=recipe,
        dtype=None if place.suffix == GGUF else wanted,
    )
    size = None if max_shard_size is None else parse_size(max_shard_size)
    planner = Planner(
        place, Options(max_shard_size=size, tied=tied, dtype=wanted, quantize=quantize)
    )

    with contextlib.ExitStack() as files:
        with no_collections():
            stored = files.enter_context(contextlib.closing(open_model(source)))
            whole = effective_weights(stored, dequantize=dequantize, lora=lora)
            files.callback(whole.close)
            model = transform(whole)
            if like is not None:
                model = require_like(model, like)
            report = planner.add(model)
        if not overwrite and not dry_run:
            planner.plan.require_new()
        if not dry_run:
            planner.plan.write(executor=executor, progress=progress, release=files.close)
    return replace(report, left_out=_in_order(report.left_out, stored), dry_run=dry_run)


def _in_order(names: tuple[str, ...], source: Model) -> tuple[str, ...]:
    if not names:
        return ()
    places = {name: place for place, name in enumerate([*source.tensors, *source.extras])}
    return tuple(sorted(names, key=lambda name: places.get(name, -1)))


def _check_executor(executor: object, target: Target) -> None:
    if executor is None:
        return
    is_client = hasattr(executor, "get_executor")
    if is_client or not hasattr(executor, "submit"):
        hint = ". Pass client.get_executor()" if is_client else ""
        raise TypeError(
            f"an executor is a concurrent.futures.Executor, not {type(executor).__name__}{hint}"
        )
    if not target.is_local:
        raise UsageError(
            target.label,
            "workers need a folder that they all see. Name one, or use no executor.",
        )
