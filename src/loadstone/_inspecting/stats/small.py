"""Summarising many small tensors, each in one call of a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

from loadstone._codecs.floats import KERNEL_TYPES, Typed
from loadstone._codecs.sums import count_bins, summarize
from loadstone._engine.node import Node
from loadstone._engine.reader import ChecksumTracker, Reader
from loadstone._engine.small import batches, read_small, small_extent
from loadstone._inspecting.stats.report import BINS, TensorStats
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor, node_of


def summarize_small(tensors: Mapping[str, Tensor]) -> dict[str, TensorStats]:
    """Those that a kernel can take straight from their bytes."""
    found, reader = {}, Reader(ChecksumTracker())
    for names in batches(list(tensors)):
        nodes = ((name, node_of(tensors[name])) for name in names)
        wanted = [
            (name, n, at)
            for name, n in nodes
            if n.dtype in KERNEL_TYPES and (at := small_extent(n))
        ]
        for (name, node, _), data in zip(wanted, read_small(wanted, reader), strict=True):
            if entry := _entry(node, Typed.of_bytes(data, node.dtype)):
                found[name] = entry
    reader.tracker.finish()
    return found


def _entry(node: Node, values: Typed) -> TensorStats | None:
    nan, inf, zeros, least, most, total, squares = summarize(values)
    if not (count := values.array.size - nan - inf):
        return None
    mean = min(max(total / count, least), most)
    about_mean = summarize(values, mean)  # in which nothing cancels
    bins = np.zeros(BINS, np.int64)
    if least < most:
        count_bins(bins, values, least, most)
    else:
        bins[BINS // 2] = count
    return TensorStats(
        dtype=node.dtype.name,
        shape=node.shape,
        min=least,
        max=most,
        mean=mean,
        std=math.sqrt(about_mean.squares / count),
        norm=math.sqrt(squares),
        zeros=zeros,
        nan=nan,
        inf=inf,
        histogram=tuple(bins.tolist()),
    )
