"""What `history` found."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone._reports import Report
from loadstone._text import counted


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSummary:
    """One step of a run. Its norms are of the weights, without the optimizer's state and counters.

    Attributes:
        step: Its number.
        source: Its file or folder.
        norm: The L2 norm of all finite values together.
        update: The L2 norm of their change since the step before, or None for the first.
        relative_update: `update` over the norm of the step before.
        nonfinite: The tensors of any kind that hold a NaN, or an infinity that is not a mask's.
        unreadable: Why the step could not be read, or None. The numbers are then None.

    Example:
        >>> loadstone.history("run/").steps[-1].relative_update
        0.0021
    """

    step: int
    source: str
    norm: float | None = None
    update: float | None = None
    relative_update: float | None = None
    nonfinite: tuple[str, ...] = ()
    unreadable: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorHistory:
    """One floating tensor over a run, with a value for each step, or None where it has none.

    Attributes:
        norms: The L2 norm of its finite values.
        updates: The L2 norm of its change since the step before. It is infinite where a NaN or an
            infinity came or went.

    Example:
        >>> loadstone.history("run/").tensors["lm_head.weight"].norms
        (41.2, 41.9, 43.0)
    """

    norms: tuple[float | None, ...]
    updates: tuple[float | None, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class HistoryReport(Report):
    """What `history` found.

    Attributes:
        run: The run's folder, or None if its steps were listed.
        steps: Each step, earliest first.
        tensors: Each floating tensor, over those steps.

    Example:
        >>> loadstone.history("run/").first_nonfinite.step
        4000
    """

    run: str | None
    steps: tuple[StepSummary, ...]
    tensors: dict[str, TensorHistory]

    @property
    def first_nonfinite(self) -> StepSummary | None:
        """The step at which the run went bad, or None if it did not."""
        return next((step for step in self.steps if step.nonfinite), None)

    def __repr__(self) -> str:
        bad = self.first_nonfinite
        health = f"not finite from step {bad.step}" if bad else "finite"
        sizes = f"{counted(len(self.steps), 'step')}, {counted(len(self.tensors), 'tensor')}"
        return f"<HistoryReport: {sizes}, {health}>"
