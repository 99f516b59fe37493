"""Steps that the ranks of a job save and restore together."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from loadstone._engine.sweep import Named
from loadstone._errors import DamagedError, SourceError, warn
from loadstone._formats.writing import Document
from loadstone._frameworks.jobs import Job
from loadstone._saving.report import WriteReport
from loadstone._saving.sharded.exchange import Exchange, pauses
from loadstone._saving.sharded.writing import JointSave
from loadstone._training.steps.health import Flaw, Health, health_of
from loadstone._training.steps.ledger import Ledger

_GRACE_SECONDS = 3
_TOGETHER, _ALONE = b"together", b"alone"


class JointStep(JointSave):
    def __init__(
        self,
        exchange: Exchange,
        document: Document,
        ledger: Ledger,
        step: int,
        metric: float | None,
    ) -> None:
        super().__init__(exchange, document, ledger.store.target(step, is_folder=True), metric)
        self._ledger, self._step = ledger, step

    def run(self) -> WriteReport:
        report = super().run()
        self._ledger.damaged.discard(self._step)
        return report

    def begin(self) -> None:
        self._ledger.require_replaceable(self._step)
        self._ledger.store.require_own_folder(self._step)

    def inspect(self, tensors: list[Named]) -> Any:
        return {name: flaw for name, flaw in health_of(tensors).items() if flaw}

    def finish(self, findings: list[Any], commit: Callable[[], None]) -> None:
        health: Health = dict.fromkeys(self.document.tensors, Flaw.NONE)
        for flaws in findings:
            for name, flaw in flaws.items():
                health[name] = max(Flaw(flaw), health.get(name, Flaw.NONE))
        self._ledger.add(self._step, lambda: health, commit, is_folder=True)
        self._ledger.store.remove_leftovers()


class Participation:
    """Finds out whether every rank saves a state that has no sharded tensor, as under DDP.

    Such a state is often saved by rank 0 alone, which must not wait for long. So the ranks get a
    few seconds to show up at the first save. Once all have, they are awaited at every later one.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._folder = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:16]
        self._is_together = False
        self._last_meeting: str | None = None

    def exchange(self, job: Job, step: int) -> Exchange | None:
        """None if this rank saves the step by itself."""
        channel = f"plain/{self._folder}/{step}"
        if not self._is_together:
            try:
                self._is_together = self._meet(job, channel, step)
            except RuntimeError:  # the job is over, and the rank that held its table has gone
                return None
        return Exchange(job, self._label, channel) if self._is_together else None

    def _meet(self, job: Job, channel: str, step: int) -> bool:
        job.uses[f"{channel}/meeting"] += 1
        meeting = f"{channel}/meeting/{job.uses[f'{channel}/meeting']}"
        is_hopeful = self._last_meeting is None or _have_all_come(job, self._last_meeting)
        self._last_meeting = meeting
        job.put(f"{meeting}/{job.rank}", b"here")
        deadline = time.monotonic() + _GRACE_SECONDS * is_hopeful
        for _ in pauses():
            is_complete = _have_all_come(job, meeting)
            if is_complete or time.monotonic() >= deadline or job.get(f"{meeting}/decision"):
                break
        decision = job.put_once(f"{meeting}/decision", _TOGETHER if is_complete else _ALONE)
        if decision == _ALONE and is_complete:
            warn(
                f"The ranks came too far apart to save step {step} together, so it holds the "
                "generators and data loaders of one rank only. Call save at the same point on each."
            )
        return decision == _TOGETHER


def _have_all_come(job: Job, meeting: str) -> bool:
    return all(job.get(f"{meeting}/{rank}") for rank in range(job.size))


@contextlib.contextmanager
def agreeing(job: Job, label: str, step: int) -> Iterator[None]:
    """Damage that one rank finds in the block is raised on all, so that all take the same step."""
    exchange = Exchange(job, label)
    damage: DamagedError | None = None
    with exchange.telling_failure():
        try:
            yield
        except DamagedError as error:
            damage = error
        votes = exchange.gather([step, damage and str(damage)])
        steps, found = exchange.broadcast(
            [
                sorted({vote[0] for vote in votes}),
                next((vote[1] for vote in votes if vote[1]), None),
            ]
        )
    exchange.close()
    if len(steps) > 1:
        raise SourceError(
            label,
            f"the ranks see different steps in it ({', '.join(map(str, steps))}), so nothing was "
            "restored. Name a folder that all of them share.",
        )
    if found:
        raise damage or DamagedError(found)
