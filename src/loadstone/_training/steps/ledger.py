"""Adding a step to a store, and removing the steps that it replaces."""

from __future__ import annotations

from collections.abc import Callable

from loadstone._errors import DamagedError, UsageError
from loadstone._tensors.tensor import node_of
from loadstone._training.steps.headers import Header, Kind
from loadstone._training.steps.health import Health, health_of
from loadstone._training.steps.retention import Retention, last_finite
from loadstone._training.steps.store import Steps


class Ledger:
    """Remembers what reading and writing have shown of the steps. One write goes on at a time."""

    def __init__(self, store: Steps, retention: Retention) -> None:
        self.store, self._retention = store, retention
        self.damaged: set[int] = set()
        """Steps whose header is whole and whose tensors are not."""
        self._health: dict[int, Health] = {}

    def require_replaceable(self, step: int) -> Header | None:
        """The step of that number which is there, if there is one."""
        header = self.store.headers().get(step)
        if header and header.error and header.kind is not Kind.DAMAGED:
            raise header.error._about(f"step {step} was not saved over this")
        return header

    def add(
        self,
        step: int,
        examine: Callable[[], Health],
        write: Callable[[], None],
        *,
        is_folder: bool,
    ) -> None:
        """`write` makes the step durable and visible, or leaves no trace."""
        replaces = self.require_replaceable(step)
        if self._retention.keep is None and not replaces:
            write()
            return
        health = examine()
        if replaces and last_finite(health, [step], self._read_health, lambda _: True):
            raise UsageError(
                self.store.label,
                f"step {step} holds NaN or infinity where the step {step} that is there does not, "
                "so that one was kept. Save this one under another number.",
            )
        self._health.pop(step, None)
        write()
        if replaces and replaces.removable and replaces.is_folder != is_folder:
            self.store.remove(step, is_folder=replaces.is_folder)
        self.damaged.discard(step)
        self._health[step] = health
        self._prune(step)

    def _prune(self, newest: int) -> None:
        headers = self.store.headers()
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
            self.store.remove(step, is_folder=sealed[step].is_folder)
            self._health.pop(step, None)
            self.damaged.discard(step)

    def _known_health(self, step: int) -> Health | None:
        return self._health[step] if step in self._health else self._read_health(step)

    def _is_whole(self, step: int) -> bool:
        """Asked of the disk each time: older steps are about to go on the strength of it."""
        return self._read_health(step) is not None

    def _read_health(self, step: int) -> Health | None:
        try:
            with self.store.open(step) as checkpoint:
                health = health_of([(name, node_of(t)) for name, t in checkpoint.items()])
        except DamagedError:
            self.damaged.add(step)
            return None
        self._health[step] = health
        return health
