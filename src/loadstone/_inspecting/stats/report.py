"""What `stats` found."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone._reports import Report
from loadstone._text import counted

BINS = 12


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorStats:
    """The values of one tensor. A number is None if there is nothing to take it of.

    `min` to `norm` and the histogram are of the finite values; of their magnitudes, if complex.

    Attributes:
        dtype: The name of its dtype.
        shape: Its shape.
        min: The least value.
        max: The greatest value.
        mean: The mean.
        std: The standard deviation, of the population.
        norm: The L2 norm.
        zeros: How many values are zero.
        nan: How many are NaN.
        inf: How many are infinite.
        histogram: Counts in 12 bins of equal width, from `min` to `max`.
        unreadable: Why it has no values to read, as with a meta tensor.

    Example:
        >>> loadstone.stats("model/").tensors["lm_head.weight"].std
        0.02
    """

    dtype: str
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    zeros: int | None = None
    nan: int | None = None
    inf: int | None = None
    histogram: tuple[int, ...] = ()
    unreadable: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class StatsReport(Report):
    """What `stats` found.

    Attributes:
        source: The name of the source, or None for one in memory.
        tensors: The values of each tensor, in file order.

    Example:
        >>> loadstone.stats("model/").nonfinite
        ()
    """

    source: str | None
    tensors: dict[str, TensorStats]

    @property
    def nan(self) -> int:
        """How many values are NaN, in all tensors."""
        return sum(entry.nan or 0 for entry in self.tensors.values())

    @property
    def inf(self) -> int:
        """How many values are infinite, in all tensors."""
        return sum(entry.inf or 0 for entry in self.tensors.values())

    @property
    def nonfinite(self) -> tuple[str, ...]:
        """The tensors that hold a NaN or an infinity."""
        return tuple(name for name, entry in self.tensors.items() if entry.nan or entry.inf)

    def __repr__(self) -> str:
        tensors = counted(len(self.tensors), "tensor")
        return f"<StatsReport: {tensors}, {self.nan:,} NaN, {self.inf:,} Inf>"
