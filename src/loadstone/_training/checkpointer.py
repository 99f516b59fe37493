"""The steps of a training run, written in the background."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from loadstone._errors import DamagedError, LoadstoneError, MissingFileError, UsageError, warn
from loadstone._frameworks.jobs import Job, current_job
from loadstone._models.checkpoint import Checkpoint
from loadstone._saving.sharded.exchange import introduce
from loadstone._saving.targets import PathLike
from loadstone._text import some
from loadstone._training.restore import Restoration
from loadstone._training.state import is_sharded
from loadstone._training.steps.background import Background
from loadstone._training.steps.headers import Header, Kind
from loadstone._training.steps.ledger import Ledger
from loadstone._training.steps.ranks import agreeing
from loadstone._training.steps.retention import Retention
from loadstone._training.steps.store import Steps
from loadstone._training.steps.writer import StepWriter
from loadstone._transforms.select import Globs
from loadstone._trees.filling import filling
from loadstone._trees.live import Stateless


class Checkpointer(Stateless):
    """Keeps the steps of a training run in a folder, as safetensors files with checksums.

    One job saves to a folder at a time, from any thread or signal handler. If the state is sharded,
    every rank makes the same calls. From its first `save` on, a Checkpointer holds memory for one
    copy of what it writes. Whatever the arguments, it keeps the last step that was finite, and
    removes no file that a Checkpointer did not write.

    Args:
        folder: Where the steps are: a path, or a URL in an object store. The first save makes it.
        keep: How many of the last steps stay. None keeps every step.
        keep_every: Steps whose number is a multiple of this stay too.
        keep_best: So do this many steps with the best `metric`.
        mode: "min" if a lower metric is better, or "max".

    Raises:
        UsageError: A count is below 1, or the mode is unknown.

    Example:
        >>> checkpointer = loadstone.Checkpointer("run", keep=2, keep_best=1)
        >>> state = {"weights": np.zeros(4)}
        >>> for step in range((checkpointer.restore(state) or 0) + 1, 5):
        ...     checkpointer.save(step, state, metric=step / 10)
        >>> checkpointer.steps
        [1, 3, 4]
    """

    def __init__(
        self,
        folder: PathLike,
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        mode: str = "min",
    ) -> None:
        self._retention = Retention(keep, keep_every, keep_best, mode)
        self._store = Steps(folder)
        self._ledger = Ledger(self._store, self._retention)
        self._background = Background()
        self._writer = StepWriter(self._ledger)
        self._warned = False
        self._highest: int | None = None
        """A step that no step in the folder was above, when it was saved."""
        if job := current_job():
            introduce(job)
        _backgrounds.add(self._background)
        weakref.finalize(self, self._background.abandon)

    def save(self, step: int, state: Any, metric: SupportsFloat | None = None) -> None:
        """Copy the state and return, while the copy is written. Waits for the previous write.

        Args:
            step: The step's number, from 0 up. A step of the same number is replaced.
            state: Anything that `loadstone.save` takes.
            metric: What `keep_best` ranks this step by. It is stored with the step.

        Raises:
            MismatchError: Something in the state cannot be stored.
            UsageError: The state is being restored, or the step or the metric is not a number.
            SourceError: The previous write failed. This step has then not been saved either.

        Example:
            >>> checkpointer.save(100, {"model": model, "optimizer": optimizer}, metric=loss)
        """
        step, score = _step_number(step), _score(metric)
        with self._background.turn():
            self._background.start(self._writer.prepare(step, state, score, self._background.wait))
            self._warn_of_later(step)

    def wait(self) -> None:
        """Return once every step that was saved is durable.

        Raises:
            SourceError: A write failed. The earlier steps are whole.

        Example:
            >>> checkpointer.wait()
        """
        with self._background.turn():
            self._background.wait()

    @property
    def steps(self) -> list[int]:
        """The steps in the folder from lowest to highest, once a pending write has ended.

        Files that no Checkpointer wrote, and steps that are known to be damaged, are not listed.
        """
        with self._background.turn():
            self._background.wait()
            return self._listed()

    def restore(
        self, state: Any, step: int | None = None, *, strict: bool = True, exclude: Globs = ()
    ) -> int | None:
        """Fill the state from a step, once all that will be read of it has been checked.

        Args:
            state: As for `loadstone.restore`.
            step: The step to take. By default the highest that is whole, with a warning for each
                damaged one above it.
            strict: Whether a missing or unexpected name is an error.
            exclude: Globs of names to leave as they are.

        Returns:
            The step, or None if the folder has no steps.

        Raises:
            DamagedError: The step that was asked for is damaged, or every step is.
            FormatError: The step is from a newer loadstone.
            LimitError: The step is past a limit.
            MismatchError: The step does not fit the state.
            MissingFileError: There is no such step.

        Example:
            >>> start = checkpointer.restore({"model": model, "optimizer": optimizer}) or 0
        """
        parts = state.values() if isinstance(state, Mapping) else ()
        job = current_job()
        team = job if job and is_sharded(state) else None
        with self._background.turn(), filling([state, *parts]):
            self._background.wait()
            errors: list[LoadstoneError] = []
            plan = functools.partial(
                Restoration, state, strict=strict, recipe=None, exclude=exclude
            )
            for number, header in self._candidates(step).items():
                with contextlib.ExitStack() as files:
                    try:
                        restoration = self._checked(
                            plan, number, team if header.is_folder else None, files
                        )
                    except DamagedError as error:
                        self._ledger.damaged.add(number)
                        if step is not None:
                            raise
                        errors.append(error)
                        warn(f"Step {number} is damaged, and was passed over. {error}")
                        continue
                    self._ledger.damaged.discard(number)
                    restoration.apply()
                if restoration.rounded:
                    warn(
                        f"Step {number} holds {some(restoration.rounded)} with more precision than "
                        "the state does. They were rounded, so the run will not go on exactly as "
                        "it would have."
                    )
                return number
            if errors:
                raise DamagedError(
                    self._store.label,
                    "every step in it is damaged, so nothing was restored. Copy a step there "
                    f"again, or move them away to start over. {errors[0]}",
                ) from errors[0]
            return None

    def _checked(
        self,
        plan: Callable[[Checkpoint], Restoration],
        step: int,
        team: Job | None,
        files: contextlib.ExitStack,
    ) -> Restoration:
        """Ranks that share a step out check their own parts, and agree. Others check all of it."""
        if team is None:
            return plan(files.enter_context(self._store.open(step)))
        with agreeing(team, self._store.label, step):
            restoration = plan(files.enter_context(self._store.open(step, checked=False)))
            restoration.check()
        return restoration

    def _candidates(self, step: int | None) -> dict[int, Header]:
        headers = self._store.headers()
        if step is None:
            # Beside steps of our own a foreign file is only in the way. Alone, it may be the run.
            own = [number for number, header in headers.items() if header.kind is not Kind.FOREIGN]
            for number in headers.keys() - own:
                if own and number > max(own):
                    warn(f"Step {number} was passed over. {headers[number].error}")
            return {number: headers[number] for number in sorted(own or headers, reverse=True)}
        if (step := _step_number(step)) not in headers:
            there = some([str(number) for number in reversed(self._listed())]) or "none"
            raise MissingFileError(self._store.label, f"it has no step {step}. It has {there}.")
        return {step: headers[step]}

    def _listed(self) -> list[int]:
        return sorted(
            step
            for step, header in self._store.headers().items()
            if header.kind in (Kind.SEALED, Kind.UNREADABLE) and step not in self._ledger.damaged
        )

    def _warn_of_later(self, step: int) -> None:
        if self._warned or (self._highest is not None and step >= self._highest):
            self._highest = step
            return
        with contextlib.suppress(LoadstoneError):  # the write will tell what is wrong
            self._highest = max([step, *self._listed()])
            if self._highest > step:
                self._warned = True
                warn(
                    f"{self._store.label} already has step {self._highest}, which restore will "
                    f"take before step {step}. If the later steps are from an abandoned run, "
                    "remove them."
                )

    def __repr__(self) -> str:
        return f"Checkpointer({self._store.label!r}, keep={self._retention.keep})"


def _step_number(step: Any) -> int:
    if isinstance(step, bool) or operator.index(step) < 0:
        raise UsageError(f"a step is a whole number from 0 up, not {step!r}.")
    return operator.index(step)


def _score(metric: Any) -> float | None:
    if metric is None:
        return None
    try:
        # `item` spares a loss that requires a gradient torch's warning. Text has neither method.
        return float(metric.item() if hasattr(metric, "item") else metric.__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"a metric is one real number, not {metric!r}.") from error


_backgrounds = weakref.WeakSet[Background]()


def _after_fork() -> None:
    for background in _backgrounds:
        background.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
