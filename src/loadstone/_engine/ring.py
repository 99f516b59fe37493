"""The buffers through which tensors go to a device: one is read into while others are copied."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from loadstone._dtypes import UINT8
from loadstone._engine.buffers import allocate
from loadstone._frameworks import Framework, Wait
from loadstone._numpy import Array

_BUFFERS = 3  # one being read into, one being copied, and one for when either is late


class Ring:
    """Has one buffer, unless a framework's copies go on after `assign` has returned."""

    def __init__(self, size: int, places: Iterable[tuple[Framework, Any]]) -> None:
        self.size, self._places = size, list(places)
        self._current: Array | None = None
        self._in_flight: deque[tuple[Array, list[Wait]]] = deque()

    def take(self) -> Array:
        """Bytes that no copy is reading. All copies from the last ones must have been queued."""
        if self._current is not None:
            if not (waits := self._fences()):
                return self._current
            self._in_flight.append((self._current, waits))
        if len(self._in_flight) < _BUFFERS:
            self._current = self._allocate()
        else:
            self._current, waits = self._in_flight.popleft()
            for wait in waits:
                wait()
        return self._current

    def close(self) -> None:
        """Wait for every copy: the framework does not know that they hold our memory."""
        for wait in self._fences():
            wait()

    def _fences(self) -> list[Wait]:
        waits = (framework.fence(device) for framework, device in self._places)
        return [wait for wait in waits if wait]

    def _allocate(self) -> Array:
        for framework, device in self._places:
            if (pinned := framework.staging(self.size, device)) is not None:
                return pinned
        return allocate((self.size,), UINT8)
