"""Summarising floats that the kernels can take whole, with no need to import NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping

from loadstone._codecs.floats import KERNEL_TYPES
from loadstone._codecs.patterns import PatternCounts
from loadstone._codecs.sums import FloatBytes
from loadstone._engine.node import Node
from loadstone._engine.reader import ChecksumTracker, Reader
from loadstone._engine.small import batches, read_small, small_extent
from loadstone._inspecting.stats.report import BINS, TensorStats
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
            found[name] = describe(node, FloatBytes(data, node.dtype))
    reader.tracker.finish()
    return found


def describe(node: Node, values: FloatBytes | PatternCounts) -> TensorStats:
    nan, inf, zeros, least, most, total, squares = values.summarize()
    if not (count := values.size - nan - inf):
        return TensorStats(dtype=node.dtype.name, shape=node.shape, zeros=0, nan=nan, inf=inf)
    mean = min(max(total / count, least), most)
    about_mean = values.summarize(mean)  # in which nothing cancels
    if least < most:
        bins = values.histogram(BINS, least, most)
    else:
        bins = [count if place == BINS // 2 else 0 for place in range(BINS)]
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
        histogram=tuple(bins),
    )
