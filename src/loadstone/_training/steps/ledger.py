"""Adding a step to a store, and removing the steps that it replaces."""

from __future__ import annotations

from loadstone._errors import DamagedError, UsageError
from loadstone._tensors.tensor import node_of
from loadstone._training.steps.health import Health, health_of
from loadstone._training.steps.retention import Retention, last_finite
from loadstone._training.steps.store import Kind, PreparedStep, StepStore


class Ledger:
    """Remembers what reading and writing have shown of the steps. One write goes on at a time."""

    def __init__(self, store: StepStore, retention: Retention) -> None:
        self._store, self._retention = store, retention
        self.damaged: set[int] = set()
        """Steps whose header is whole and whose tensors are not."""
        self._health: dict[int, Health] = {}

    def add(self, step: int, prepared: PreparedStep) -> None:
        replaces = self._store.headers().get(step)
        if replaces and replaces.error and replaces.kind is not Kind.DAMAGED:
            raise replaces.error._about(f"step {step} was not saved over this")
        if self._retention.keep is None and not replaces:
            prepared.write()
            return
        health = health_of(prepared.tensors)
        if replaces and last_finite(health, [step], self._read_health, lambda _: True):
            raise UsageError(
                self._store.label,
                f"step {step} holds NaN or infinity where the step {step} that is there does not, "
                "so that one was kept. Save this one under another number.",
            )
        self._health.pop(step, None)
        prepared.write()
        self.damaged.discard(step)
        self._health[step] = health
        self._prune(step)

    def _prune(self, newest: int) -> None:
        headers = self._store.headers()
        sealed = {step: header for step, header in headers.items() if header.kind is Kind.SEALED}
        metrics = {step: sealed[step].metric for step in sealed.keys() - self.damaged}
        if newest not in metrics:  # it was damaged or taken away at once, so it replaces nothing
            return
        expired = self._retention.expired(metrics, newest)
        if self._retention.keep:
            last = sorted(step for step in metrics if step <= newest)[-self._retention.keep :]
            if len(last) == self._retention.keep:
                expired |= {step for step in self.damaged.copy() if step < last[0]}
        expired = {step for step in expired if step in sealed and sealed[step].removable}
        if not expired:
            return
        earlier = [step for step in metrics if min(expired) <= step < newest]
        spared = last_finite(self._health[newest], earlier, self._known_health, self._is_whole)
        for step in sorted(expired - spared):
            self._store.remove(step)
            self._health.pop(step, None)
            self.damaged.discard(step)

    def _known_health(self, step: int) -> Health | None:
        return self._health[step] if step in self._health else self._read_health(step)

    def _is_whole(self, step: int) -> bool:
        """Asked of the disk each time: older steps are about to go on the strength of it."""
        return self._read_health(step) is not None

    def _read_health(self, step: int) -> Health | None:
        try:
            with self._store.open(step) as checkpoint:
                health = health_of([(name, node_of(t)) for name, t in checkpoint.items()])
        except DamagedError:
            self.damaged.add(step)
            return None
        self._health[step] = health
        return health
