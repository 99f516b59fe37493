"""Summarising the values of tensors, in fixed memory."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

from loadstone._codecs.floats import Typed
from loadstone._collector import no_collections
from loadstone._engine.boxes import Box, shape_of
from loadstone._engine.reader import Reader
from loadstone._engine.scratch import Scratch
from loadstone._engine.sweep import sweep
from loadstone._errors import MissingNameError
from loadstone._inspecting.numbers import fits_float32, steps
from loadstone._inspecting.sources import open_inspected
from loadstone._inspecting.stats.floats import summarize_small
from loadstone._inspecting.stats.report import StatsReport, TensorStats
from loadstone._inspecting.stats.summary import Summary
from loadstone._numpy import np
from loadstone._progress import progress_bar
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import some
from loadstone._transforms.select import Globs, as_globs, matcher, require_matches

_FEWEST_COUNTED = 1 << 17  # values, for counting their bit patterns to pay


def stats(
    source: Any, pattern: Globs | None = None, *, dequantize: bool = False, progress: bool = False
) -> StatsReport:
    """Summarise the values of each tensor, in fixed memory.

    Args:
        source: Anything that `open` takes, or a live model or state as `save` takes it.
        pattern: A glob, or several. Only the tensors whose names match are read.
        dequantize: Read each quantised group as the one weight that it stands for.
        progress: Show a progress bar on a terminal.

    Returns:
        For each tensor its range, mean, deviation, norm and histogram, and its zeros, NaNs and
        infinities.

    Raises:
        MismatchError: A glob matches no tensor.
        DamagedError: A checksum does not hold.

    Example:
        >>> loadstone.stats("model/", "*.mlp.*")
        <StatsReport: 66 tensors, 0 NaN, 0 Inf>
    """
    with contextlib.closing(open_inspected(source, dequantize)) as model:
        tensors = model.tensors
        if globs := as_globs(pattern):
            require_matches(model, globs)
            matches = matcher(globs)
            tensors = {name: tensor for name, tensor in tensors.items() if matches(name)}
            if not tensors:
                raise MissingNameError(
                    model.label,
                    f"only plain values match {some(globs)}. `loadstone show` prints those.",
                )
        return StatsReport(source=model.label, tensors=summarize_tensors(tensors, progress))


def summarize_tensors(
    tensors: Mapping[str, Tensor], progress: bool, *, histograms: bool = True
) -> dict[str, TensorStats]:
    """Without `histograms`, no tensor is read twice, and some have none."""
    with no_collections():
        found = summarize_small(tensors)
    summaries: dict[Hashable, Summary] = {}  # tied tensors are read once
    summary_of = {}
    for name in [name for name in tensors if name not in found]:
        node = node_of(tensors[name])
        if (key := node.identity()) not in summaries:
            summaries[key] = Summary(name, node)
        summary_of[name] = summaries[key]
    work = [summary for summary in summaries.values() if not summary.node.problem()]
    for label in ("Summing", "Binning") if histograms else ("Summing",):
        _sweep(work, label, progress)
        work = [summary for summary in work if summary.finite and not summary.bins]
    return {name: found.get(name) or summary_of[name].result() for name in tensors}


def _sweep(work: list[Summary], label: str, progress: bool) -> None:
    """The bins depend on the least and greatest values, so a tensor may need a second sweep."""
    summed = [summary.finite > 0 for summary in work]
    scratch = Scratch()

    def visit(index: int, box: Box, reader: Reader) -> None:
        summary = work[index]
        node = summary.node
        whole = shape_of(box) == node.shape
        if node.dtype.itemsize <= 2 and (not whole or prod(node.shape) > _FEWEST_COUNTED):
            summary.count_patterns(scratch.take(node, box, reader))
            return
        values = node.take(box, reader)
        with np.errstate(all="ignore"):
            is_native = fits_float32(node.dtype)
            if not summed[index] and is_native:
                summary.add_floats(Typed(values, node.dtype))
            elif not summed[index]:
                for part in steps(values, node.dtype):
                    summary.add(part)
            if not (summed[index] or whole):
                return
            if is_native and summary.least < summary.most:
                summary.bin_floats(Typed(values, node.dtype))
            else:
                for part in steps(values, node.dtype):
                    summary.bin(part)

    with progress_bar(progress, label, sum(summary.node.nbytes for summary in work)) as advance:
        sweep([(summary.name, summary.node) for summary in work], visit, advance=advance)
