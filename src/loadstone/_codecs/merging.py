"""Adding tensors up: weighted sums, and the task vectors of TIES and DARE.

All work is in float32, in the order written, and the result is rounded once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loadstone._codecs.floats import (
    Losses,
    Typed,
    kernel_writes,
    steps,
    store,
    to_float32,
    writable,
)
from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np

MAGNITUDE_BINS = 1 << 16


def weighted_sum(
    out: Typed, terms: Sequence[Typed], weights: Sequence[float], divisor: float = 1.0
) -> Losses:
    """Write `(weights[0] * terms[0] + weights[1] * terms[1] + ...) / divisor`.

    The terms have as many elements as `out`, which is C-contiguous and may be one of them.
    """
    out, terms = writable(out), [term.flat() for term in terms]
    if kernel_writes(out.dtype):
        pairs = tuple(zip(map(Typed.for_kernel, terms), weights, strict=True))
        return Losses(*native.weighted_sum(out.for_kernel(), pairs, divisor))
    losses = Losses()
    with np.errstate(all="ignore"):
        for span in steps(out.array.size):
            total = to_float32(terms[0].part(span)) * np.float32(weights[0])
            for term, weight in zip(terms[1:], weights[1:], strict=True):
                total += to_float32(term.part(span)) * np.float32(weight)
            total /= np.float32(divisor)
            losses = losses.plus(store(out.part(span), total))
    return losses


def count_magnitudes(
    counts: Array, values: Typed, base: Typed | None = None, prefix: int | None = None
) -> None:
    """Add to a histogram of the float32 bit patterns of `abs(values - base)`.

    Patterns sort as the magnitudes do, with NaN (0x7FC00000) last, so two passes find the k-th
    largest exactly.

    Args:
        counts: `MAGNITUDE_BINS` of int64.
        values: Any float dtype.
        base: As many values, or None for zeros.
        prefix: Without it, the high 16 bits are counted. With it, the low 16 bits of the
            patterns whose high 16 bits it is.
    """
    values, base = values.flat(), base and base.flat()
    if enabled():
        origin = base and base.for_kernel()
        native.count_magnitudes(
            counts, values.for_kernel(), origin, -1 if prefix is None else prefix
        )
        return
    with np.errstate(all="ignore"):
        for span in steps(values.array.size):
            delta = to_float32(values.part(span))
            sizes = np.abs(delta if base is None else delta - to_float32(base.part(span)))
            sizes[np.isnan(sizes)] = np.nan
            bits = sizes.view(np.uint32)
            bins = bits >> 16 if prefix is None else bits[bits >> 16 == prefix] & 0xFFFF
            counts += np.bincount(bins, minlength=MAGNITUDE_BINS)


class Task(NamedTuple):
    """A fine-tune, and how its difference from the base is trimmed and weighted."""

    values: Typed
    weight: float = 1.0
    threshold: float = 0.0
    """Differences of a smaller magnitude are dropped."""
    ties_end: int | None = None
    """From this flat index on, so are those that equal the threshold."""
    keep: Array | None = None
    """A boolean for each value. Where it is false the difference is dropped."""
    rescale: float = 1.0
    """Multiplies what is left, before the weight does."""


def add_tasks(
    out: Typed,
    base: Typed,
    tasks: Sequence[Task],
    *,
    elect: bool = False,
    normalize: bool = False,
    scale: float = 1.0,
) -> Losses:
    """Write `base + scale * sum(weight * trimmed(task - base))`.

    Args:
        out: C-contiguous, with as many elements as the base and each task.
        base: The model that the tasks were tuned from.
        tasks: At least one.
        elect: Add only the terms that have the sign of the sum of all, where 0 is positive.
        normalize: Divide by the weights of the terms that were added, unless those sum to 0.
        scale: Multiplies the sum.
    """
    out, base = writable(out), base.flat()
    tasks = [task._replace(values=task.values.flat()) for task in tasks]
    if kernel_writes(out.dtype):
        ends = out.for_kernel(), base.for_kernel()
        described = tuple(map(_for_kernel, tasks))
        return Losses(*native.add_tasks(*ends, described, elect, normalize, scale))
    losses = Losses()
    with np.errstate(all="ignore"):
        for span in steps(out.array.size):
            origin = to_float32(base.part(span))
            terms = [_term(task, span, origin) for task in tasks]
            total, divisor = np.zeros_like(origin), np.zeros_like(origin)
            positive = sum(terms) >= 0
            for task, term in zip(tasks, terms, strict=True):
                # A NaN agrees with either sign, so that it shows in the result.
                agrees = ~np.where(positive, term <= 0, term >= 0) if elect else True
                total += np.where(agrees, term, 0)
                divisor += np.where(agrees, np.float32(task.weight), 0)
            if normalize:
                total /= np.where(divisor == 0, 1, divisor)
            total *= np.float32(scale)
            losses = losses.plus(store(out.part(span), origin + total))
    return losses


def _for_kernel(task: Task) -> tuple[tuple[Array, int], float, float, int, Array | None, float]:
    ties_end = task.values.array.size if task.ties_end is None else task.ties_end
    keep = None if task.keep is None else np.ascontiguousarray(task.keep, np.bool_)
    return task.values.for_kernel(), task.weight, task.threshold, ties_end, keep, task.rescale


def _term(task: Task, span: slice, origin: Array) -> Array:
    delta: Array = to_float32(task.values.part(span)) - origin
    sizes, threshold = np.abs(delta), np.float32(task.threshold)
    dropped = sizes < threshold
    if task.ties_end is not None:
        late = slice(max(task.ties_end - span.start, 0), None)
        dropped[late] |= sizes[late] == threshold
    if task.keep is not None:
        dropped |= ~task.keep.reshape(-1)[span]
    delta[dropped] = 0
    delta *= np.float32(task.rescale)
    delta *= np.float32(task.weight)
    return delta
