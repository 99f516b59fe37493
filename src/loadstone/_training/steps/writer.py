"""From a live state to the work that writes it as a step, alone or with the other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from loadstone._formats import entry, safetensors
from loadstone._formats.writing import Document
from loadstone._frameworks.jobs import current_job
from loadstone._models.model import Model
from loadstone._saving.documents import make_document
from loadstone._saving.plan import plan_document
from loadstone._saving.sharded.saving import exchange_for
from loadstone._tensors.sharded import any_sharded
from loadstone._tensors.snapshots import Snapshot
from loadstone._tensors.tensor import node_of
from loadstone._training.steps.health import health_of
from loadstone._training.steps.ledger import Ledger
from loadstone._training.steps.ranks import JointStep, Participation
from loadstone._trees.collect import collect
from loadstone._trees.plain import Notes

Work = Callable[[], object]


class StepWriter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._label = ledger, ledger.store.label
        self._participation = Participation(self._label)
        self._spare: list[Snapshot] = []
        """The memory of a step that has been written. Taking it is one atomic `pop`."""

    def prepare(
        self, step: int, state: Any, metric: float | None, wait: Work
    ) -> Callable[[], None]:
        """Copy the state, or refuse it. `wait` returns once the step before is written."""
        model = Model.in_memory(collect(state, sharded=True))
        exchange = exchange_for(self._label) if any_sharded(model.tensors.values()) else None
        with exchange.telling_failure() if exchange else contextlib.nullcontext():
            wait()
            snapshot = Snapshot(self._take_spare())
            document = make_document(
                model, safetensors.WRITER, Notes(), change=snapshot.add, checksums=True
            )
            work: Work
            if exchange:
                work = JointStep(exchange, document, self._ledger, step, metric).run
            else:
                work = self._unsharded(step, document, metric)
            snapshot.take()

        def write() -> None:
            try:
                work()
            finally:
                self._spare[:] = [snapshot]

        return write

    def _unsharded(self, step: int, document: Document, metric: float | None) -> Work:
        ledger, job = self._ledger, current_job()
        target = ledger.store.target(step, is_folder=False)
        plan = plan_document(entry.scored(document, metric), target)
        tensors = [(name, node_of(tensor)) for name, tensor in document.stored.items()]

        def write() -> None:
            if job and job.size > 1 and (exchange := self._participation.exchange(job, step)):
                JointStep(exchange, document, ledger, step, metric).run()
            else:
                ledger.add(step, lambda: health_of(tensors), plan.write, is_folder=False)

        return write

    def _take_spare(self) -> Snapshot | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None
