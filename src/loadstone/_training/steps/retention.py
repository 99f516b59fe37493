"""Which steps stay. This only decides: it reads and removes nothing itself."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loadstone._errors import UsageError
from loadstone._training.steps.health import Health


@dataclass(frozen=True)
class Retention:
    keep: int | None
    keep_every: int | None = None
    keep_best: int | None = None
    mode: str = "min"

    def __post_init__(self) -> None:
        meanings = {"keep": "to keep every step", "keep_every": "for none", "keep_best": "for none"}
        for name, meaning in meanings.items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or operator.index(value) < 1):
                raise UsageError(f"{name} is at least 1, or None {meaning}, not {value!r}.")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is 'min' or 'max', not {self.mode!r}.")

    def expired(self, metrics: Mapping[int, float | None], newest: int) -> set[int]:
        """The steps that no rule keeps, counting back from the one just written.

        Later steps, as after going back to an earlier one, stay and take no place.
        """
        if self.keep is None:
            return set()
        steps = sorted(step for step in metrics if step <= newest)
        expired = set(steps[: -self.keep])
        if self.keep_every:
            expired = {step for step in expired if step % self.keep_every}
        sign = 1 if self.mode == "min" else -1
        # Of equal metrics, the step that reached it first stays.
        ranked = sorted(
            (sign * metric, step)
            for step in steps
            if (metric := metrics[step]) is not None and not math.isnan(metric)
        )
        return expired - {step for _, step in ranked[: self.keep_best or 0]}


def last_finite(
    newest: Health,
    earlier: list[int],
    health: Callable[[int], Health | None],
    is_whole: Callable[[int], bool],
) -> set[int]:
    """Of the earlier steps, those that a run which diverged can go back to.

    That is the last one that is all finite. Some states never are, as with a mask of -inf, so it is
    also the last one in which each tensor was better than it is now. `health` is None for damage.
    """
    kept: set[int] = set()
    flaws = {name: flaw for name, flaw in newest.items() if flaw}
    if not flaws:
        return kept
    for step in sorted(earlier, reverse=True):
        if (found := health(step)) is None:
            continue
        better = {name: found[name] for name in flaws if found.get(name, flaws[name]) < flaws[name]}
        is_finite = not any(found.values())
        if (better or is_finite) and is_whole(step):
            kept.add(step)
            flaws |= better
            if is_finite:
                break
    return kept
