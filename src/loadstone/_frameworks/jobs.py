"""The job of several processes that this one belongs to, and the table that its ranks share.

Both torch.distributed and JAX start such a table for their own rendezvous. Any thread may use it,
and doing so sends nothing through the groups that training uses.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

LONGEST_WAIT = 600.0
"""Seconds for which a rank waits while no other makes progress, unless the job's own is less."""


class Job:
    """The calls raise RuntimeError if the table cannot be reached."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, min(timeout, LONGEST_WAIT)
        self.uses = Counter[str]()
        """How often this rank has used each channel."""

    def put(self, key: str, value: bytes) -> None:
        raise NotImplementedError

    def put_once(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set. Returns its value."""
        raise NotImplementedError

    def get(self, key: str) -> bytes | None:
        """Does not wait."""
        raise NotImplementedError

    def delete(self, key: str) -> None:
        raise NotImplementedError


class _TorchJob(Job):
    def __init__(self, distributed: Any) -> None:
        group = distributed.group.WORLD
        # torchrun's table outlives a restart of the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = distributed.PrefixStore(f"loadstone/{attempt}", group.get_group_store())
        self._stuck: threading.Thread | None = None
        super().__init__(group.rank(), group.size(), self._store.timeout.total_seconds())

    def put(self, key: str, value: bytes) -> None:
        self._bounded(lambda: self._store.set(key, value))

    def put_once(self, key: str, value: bytes) -> bytes:
        return bytes(self._bounded(lambda: self._store.compare_set(key, "", value)))

    def get(self, key: str) -> bytes | None:
        store = self._store
        return self._bounded(lambda: bytes(store.get(key)) if store.check([key]) else None)

    def delete(self, key: str) -> None:
        self._bounded(lambda: self._store.delete_key(key))

    def _bounded(self, call: Callable[[], T]) -> T:
        """A TCPStore waits for ever if the process that holds it hangs, so a thread does that."""
        if self._stuck is None or not self._stuck.is_alive():
            outcome = Future[T]()

            def run() -> None:
                try:
                    outcome.set_result(call())
                except BaseException as error:
                    outcome.set_exception(error)

            thread = threading.Thread(target=run, name="loadstone-store", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # no more threads, as at exit
                return call()
            thread.join(self.timeout)
            if outcome.done():
                return outcome.result()
            self._stuck = thread
        raise RuntimeError(f"the job's store has not answered for {self.timeout:.0f} s")


class _JaxJob(Job):
    def __init__(self, state: Any) -> None:
        super().__init__(state.process_id, state.num_processes, LONGEST_WAIT)
        self._client = state.client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(self._full(key), value, allow_overwrite=True)

    def put_once(self, key: str, value: bytes) -> bytes:
        try:
            self._client.key_value_set_bytes(self._full(key), value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        return self.get(key) or value

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(self._full(key)))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(self._full(key))

    def _full(self, key: str) -> str:
        return f"loadstone/{key}"


_torch_jobs = weakref.WeakKeyDictionary[Any, Job]()
_jax_jobs: dict[int, Job] = {}


def current_job() -> Job | None:
    """None unless the caller has started torch.distributed or jax.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        group = distributed.group.WORLD
        return _torch_jobs.get(group) or _torch_jobs.setdefault(group, _TorchJob(distributed))
    # JAX has no public name for its client. Orbax reaches it in this way too.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is not None and state.client is not None:
        return _jax_jobs.setdefault(id(state.client), _JaxJob(state))
    return None
