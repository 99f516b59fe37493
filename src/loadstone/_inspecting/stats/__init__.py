"""Summarising the values of tensors, in fixed memory."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Hashable, Mapping
from fractions import Fraction
from typing import Any

from loadstone._engine.boxes import Box, shape_of
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import sweep
from loadstone._errors import MissingNameError
from loadstone._inspecting.numbers import dot, doubles, exact, exponent, scaled, square_root, steps
from loadstone._inspecting.sources import open_inspected
from loadstone._inspecting.stats.report import BINS, StatsReport, TensorStats
from loadstone._numpy import Array, np
from loadstone._progress import progress_bar
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import some
from loadstone._transforms.select import Globs, as_globs, matcher, require_matches

_COUNTED = 1 << 18  # values at a time: np.bincount widens each to 8 bytes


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
        return StatsReport(source=model.label, tensors=_summarize(tensors, progress))


def _summarize(tensors: Mapping[str, Tensor], progress: bool) -> dict[str, TensorStats]:
    summaries: dict[Hashable, _Summary] = {}  # tied tensors are read once
    summary_of = {}
    for name, tensor in tensors.items():
        key = node_of(tensor).identity()
        if key not in summaries:
            summaries[key] = _Summary(name, node_of(tensor))
        summary_of[name] = summaries[key]
    work = [summary for summary in summaries.values() if not summary.node.problem()]
    for label in ("Summing", "Binning"):
        _sweep(work, label, progress)
        work = [summary for summary in work if summary.finite and not summary.bins]
    return {name: summary.result() for name, summary in summary_of.items()}


def _sweep(work: list[_Summary], label: str, progress: bool) -> None:
    """The bins depend on the least and greatest values, so a tensor may need a second sweep."""
    summed = [summary.finite > 0 for summary in work]

    def visit(index: int, box: Box, reader: Reader) -> None:
        summary = work[index]
        values, node = summary.node.take(box, reader), summary.node
        whole = shape_of(box) == node.shape
        with np.errstate(all="ignore"):
            if node.dtype.itemsize <= 2 and (not whole or values.size > _COUNTED // 2):
                summary.count_patterns(values)
                return
            if not summed[index]:
                for part in steps(values, node.dtype):
                    summary.add(part)
            if summed[index] or whole:
                for part in steps(values, node.dtype):
                    summary.bin(part)

    with progress_bar(progress, label, sum(summary.node.nbytes for summary in work)) as advance:
        sweep([(summary.name, summary.node) for summary in work], visit, advance=advance)


class _Summary:
    """Takes the pieces of one tensor from any thread, and gives the same result in any order."""

    _lock = threading.Lock()

    def __init__(self, name: str, node: Node) -> None:
        self.name, self.node = name, node
        self.finite = self.zeros = self.nan = self.inf = 0
        self.least, self.most = math.inf, -math.inf
        self.total = self.squares = Fraction()
        self.bins: list[int] = []
        self._patterns: Array | int = 0
        self._counted = 0

    def count_patterns(self, values: Array) -> None:
        """Narrow values have few bit patterns. Counting those is quick, and takes one sweep."""
        dtype = self.node.dtype
        bits, size = values.reshape(-1).view(f"u{dtype.itemsize}"), 256**dtype.itemsize
        counts = np.zeros(size, np.int64)
        for at in range(0, bits.size, _COUNTED):
            counts += np.bincount(bits[at : at + _COUNTED], minlength=size)
        with self._lock:
            self._patterns = counts = counts + self._patterns
            self._counted += bits.size
            if self._counted < math.prod(self.node.shape):
                return
            self._patterns = 0
        (seen,) = counts.nonzero()
        (distinct,) = steps(seen.astype(bits.dtype).view(dtype.carrier), dtype)
        self.add(distinct, counts[seen])
        self.bin(distinct, counts[seen])

    def add(self, values: Array, counts: Array | None = None) -> None:
        """`counts` says how often each value occurs, if not once."""
        values = _real(values)
        least, most, nan, inf = values.min().item(), values.max().item(), 0, 0
        if not math.isfinite(least) or not math.isfinite(most):
            nan, inf = _count(np.isnan(values), counts), _count(np.isinf(values), counts)
            values, counts = _finite(values, counts)
            least = values.min(initial=math.inf).item()
            most = values.max(initial=-math.inf).item()
        count = values.size if counts is None else int(counts.sum())
        zeros, total, squares = _count(values == 0, counts), Fraction(), Fraction()
        if count:
            total, squares = _moments(values, counts, count, exponent(max(most, -least)))
        with self._lock:
            # Adding 0 turns -0.0 into 0.0. Which of the two min() gives would depend on the order.
            self.least, self.most = min(self.least, least + 0), max(self.most, most + 0)
            self.total, self.squares = self.total + total, self.squares + squares
            self.finite, self.zeros = self.finite + count, self.zeros + zeros
            self.nan, self.inf = self.nan + nan, self.inf + inf

    def bin(self, values: Array, counts: Array | None = None) -> None:
        """Call it once every value has been added."""
        values = _real(values)
        if self.nan or self.inf:
            values, counts = _finite(values, counts)
        if not values.size:
            return
        if self.least == self.most:
            places = np.full(values.size, BINS // 2)
        else:
            power = exponent(max(self.most, -self.least))
            least, most = (Fraction(end) * exact(1, -power) for end in (self.least, self.most))
            near, rest = doubles(values)
            above = scaled(near, power) - float(least)
            if rest is not None:
                above += rest
            above += float(Fraction(float(least)) - least)
            above *= BINS
            above /= float(most - least)
            places = above.astype(np.intp)
        *found, top = np.bincount(places, counts, BINS + 1).tolist()
        found[-1] += top  # the greatest value belongs to the last bin
        with self._lock:
            self.bins = [int(a + b) for a, b in zip(found, self.bins or [0] * BINS, strict=True)]

    def result(self) -> TensorStats:
        dtype, shape = self.node.dtype.name, self.node.shape
        if 0 not in shape and (problem := self.node.problem()):
            return TensorStats(dtype=dtype, shape=shape, unreadable=problem._cause)
        if not self.finite:
            return TensorStats(dtype=dtype, shape=shape, zeros=0, nan=self.nan, inf=self.inf)
        mean = self.total / self.finite
        return TensorStats(
            dtype=dtype,
            shape=shape,
            min=self.least,
            max=self.most,
            mean=float(min(max(mean, Fraction(self.least)), Fraction(self.most))),
            std=square_root(max(self.squares / self.finite - mean**2, Fraction())),
            norm=square_root(max(self.squares, Fraction())),
            zeros=self.zeros,
            nan=self.nan,
            inf=self.inf,
            histogram=tuple(self.bins),
        )


def _real(values: Array) -> Array:
    if values.dtype.kind == "c":
        magnitudes: Array = np.abs(values.astype(np.complex128, copy=False))
        magnitudes[np.isnan(values)] = np.nan  # the magnitude of inf + NaN j is infinite
        return magnitudes
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _finite(values: Array, counts: Array | None) -> tuple[Array, Array | None]:
    keep = np.isfinite(values)
    return values[keep], None if counts is None else counts[keep]


def _count(where: Array, counts: Array | None) -> int:
    return int(np.count_nonzero(where) if counts is None else counts[where].sum())


def _moments(
    values: Array, counts: Array | None, count: int, power: int
) -> tuple[Fraction, Fraction]:
    """The sum, and the sum of squares. They are taken about the mean, where little cancels."""
    near, rest = doubles(values)
    near = scaled(near, power)
    rough = (float(near.sum()) if counts is None else dot(near, counts)) / count
    spread = near - rough
    if rest is not None:
        spread += rest
    weighted = spread if counts is None else spread * counts
    centre, residue = exact(rough, power), exact(float(weighted.sum()), power)
    total = count * centre + residue
    return total, exact(dot(weighted, spread), 2 * power) + centre * (total + residue)
