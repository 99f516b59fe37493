"""How the tensors of a run changed from step to step."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loadstone._errors import DamagedError, FormatError, MissingNameError, UsageError
from loadstone._inspecting.diff.report import relative
from loadstone._inspecting.diff.tensors import compare_tensors
from loadstone._inspecting.history.report import HistoryReport, StepSummary, TensorHistory
from loadstone._inspecting.history.steps import StepSource, find_steps
from loadstone._inspecting.layers import is_training_state
from loadstone._inspecting.sources import open_inspected
from loadstone._inspecting.stats import summarize_tensors
from loadstone._inspecting.stats.report import TensorStats
from loadstone._models.model import Model
from loadstone._models.subtrees import subtree
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._transforms.cast import never_cast
from loadstone._transforms.select import Globs, as_globs, matcher, require_matches

# These hold infinities from the start: masks, observers' ranges, the best score so far.
_STARTS_INFINITE = re.compile(r"mask|(attn|attention)\.bias$|(min|max)_val|best|kth_value")


class _Reading(NamedTuple):
    summary: StepSummary
    tensors: Mapping[str, Tensor] = {}
    stats: Mapping[str, TensorStats] = {}
    updates: Mapping[str, float | None] = {}


def history(
    run: str | os.PathLike[str] | Sequence[Any],
    pattern: Globs | None = None,
    *,
    select: str | None = None,
    first_nonfinite: bool = False,
    progress: bool = False,
) -> HistoryReport:
    """Follow the norms of a run's tensors, and the size of their updates, in fixed memory.

    Args:
        run: A folder of steps from a Checkpointer, transformers' Trainer, Lightning, DeepSpeed or
            Orbax. Or a list of anything that `open` takes, which are numbered from 0.
        pattern: A glob, or several. Only the tensors whose names match are read.
        select: Take what is under this prefix in each step, and remove the prefix.
        first_nonfinite: Stop at the first step that has gone bad.
        progress: Show a progress bar on a terminal.

    Returns:
        The figures of each step and each tensor. A damaged step is listed as unreadable.

    Raises:
        FormatError: The folder holds no steps.
        DamagedError: No step can be read.
        MismatchError: A glob or the prefix matches nothing.

    Example:
        >>> loadstone.history("run/", first_nonfinite=True).first_nonfinite.nonfinite
        ('model.layers.7.mlp.down_proj.weight',)
    """
    steps = find_steps(run)
    if not steps:
        raise UsageError("the list of steps is empty. Name a run's folder, or its steps.")
    summaries: list[StepSummary] = []
    norms: list[dict[str, float | None]] = []
    updates: list[Mapping[str, float | None]] = []
    errors: list[Exception] = []
    before: _Reading | None = None
    with contextlib.ExitStack() as earlier:
        for step in steps:
            with contextlib.ExitStack() as files:
                try:
                    model = files.enter_context(contextlib.closing(open_inspected(step.source)))
                    tensors = _chosen(subtree(model, select or ""), as_globs(pattern))
                    reading = before = _read(step, tensors, before, progress)
                    earlier.close()
                    earlier.push(files.pop_all())
                except (DamagedError, FormatError) as error:
                    errors.append(error)
                    reading = _Reading(
                        StepSummary(step=step.number, source=step.label, unreadable=str(error))
                    )
            summaries.append(reading.summary)
            norms.append({name: entry.norm for name, entry in reading.stats.items()})
            updates.append(reading.updates)
            if first_nonfinite and reading.summary.nonfinite:
                break
    if before is None:
        raise errors[0]
    return HistoryReport(
        run=os.path.dirname(steps[0].label) if isinstance(run, str | os.PathLike) else None,
        steps=tuple(summaries),
        tensors={
            name: TensorHistory(
                norms=tuple(own.get(name) for own in norms),
                updates=tuple(own.get(name) for own in updates),
            )
            for name in dict.fromkeys(name for own in norms for name in own)
        },
    )


def _chosen(model: Model, globs: list[str]) -> dict[str, Tensor]:
    require_matches(model, globs)
    matches = matcher(globs or ["*"])
    tensors = {n: t for n, t in model.tensors.items() if dtype_of(t).kind in "fc" and matches(n)}
    if not tensors:
        raise MissingNameError(model.label, f"no floating tensor is chosen. {model.overview()}")
    return tensors


def _read(
    step: StepSource, tensors: dict[str, Tensor], before: _Reading | None, progress: bool
) -> _Reading:
    stats = summarize_tensors(tensors, progress, histograms=False)
    old = before.tensors if before else {}
    pairs = {name: (old[name], tensor) for name, tensor in tensors.items() if name in old}
    changes = compare_tensors(pairs, progress=progress)
    counters = never_cast(tensors)
    distinct = {node_of(tensor).identity(): name for name, tensor in reversed(tensors.items())}
    weights = [n for n in distinct.values() if n not in counters and not is_training_state(n)]
    weights = weights or list(distinct.values())
    moved = [changes[name] for name in weights if name in changes and changes[name].l2 is not None]
    update = math.hypot(*(change.l2 or 0 for change in moved)) if moved else None
    earlier_norm = math.hypot(*(change.norm_a or 0 for change in moved))
    summary = StepSummary(
        step=step.number,
        source=step.label,
        norm=math.hypot(*(stats[name].norm or 0 for name in weights)),
        update=update,
        relative_update=None if update is None else relative(update, earlier_norm),
        nonfinite=tuple(name for name, entry in stats.items() if _is_bad(name, entry, before)),
    )
    return _Reading(summary, tensors, stats, {name: change.l2 for name, change in changes.items()})


def _is_bad(name: str, entry: TensorStats, before: _Reading | None) -> bool:
    if entry.nan or not entry.inf:
        return bool(entry.nan)
    if before is None or name not in before.stats:
        return not _STARTS_INFINITE.search(name)
    return name in before.summary.nonfinite or entry.inf > (before.stats[name].inf or 0)
