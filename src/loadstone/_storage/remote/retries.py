"""Trying again, a bounded number of times, when a fault may pass."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from loadstone._errors import SourceError

T = TypeVar("T")

TRIES = 6
FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 60


class TransientError(Exception):
    """A fault that may pass. Its text holds no secret."""

    def __init__(self, cause: str, *, pause: float = 0, cost: int = 1) -> None:
        super().__init__(cause)
        self.pause = pause
        """The seconds that the server asked us to wait."""
        self.cost = cost
        """How many tries it uses up: more for a fault that is slow to show."""


class UnreachableError(SourceError):
    """There is no answer to be had for now."""


class Patience:
    """The tries left to one operation."""

    def __init__(self, label: str, tries: int = TRIES) -> None:
        self._label, self._tries, self._used = label, tries, 0

    def wait(self, fault: TransientError) -> None:
        """Pause before the next try, or raise if there is to be none."""
        self._used += fault.cost
        if fault.pause > _LONGEST_PAUSE:
            raise UnreachableError(
                self._label,
                f"{fault}, and asks for a wait of {fault.pause:,.0f} s. Try again then.",
            ) from None
        if self._used >= self._tries:
            raise UnreachableError(
                self._label,
                f"{fault}, and trying again did not help. Check the address and the network.",
            ) from None
        # Spread out, so that workers do not return together. `random` is the caller's to seed.
        spread = 0.5 + os.urandom(1)[0] / 510
        time.sleep(max(fault.pause, FIRST_PAUSE * 2 ** (self._used - 1) * spread))

    def run(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except TransientError as fault:
                self.wait(fault)
