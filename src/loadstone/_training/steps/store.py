"""What a Checkpointer needs of the place where its steps are."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from loadstone._engine.sweep import Named
from loadstone._errors import LoadstoneError
from loadstone._models.checkpoint import Checkpoint
from loadstone._tensors.snapshots import Snapshot


class Kind(enum.Enum):
    SEALED = enum.auto()
    """A Checkpointer wrote it, and its header is whole. Only such a step is ever removed."""
    DAMAGED = enum.auto()
    FOREIGN = enum.auto()
    """A whole file, with the name of a step, that no Checkpointer wrote."""
    UNREADABLE = enum.auto()
    """From a newer version, past a limit or out of reach. It may be the best step there is."""


@dataclass(frozen=True)
class Header:
    """What can be told of a step without reading its tensors."""

    kind: Kind
    metric: float | None = None
    error: LoadstoneError | None = None
    """Why it is not SEALED."""
    removable: bool = False


class PreparedStep(NamedTuple):
    """A step that is laid out, and whose tensors are those of a snapshot."""

    tensors: list[Named]
    write: Callable[[], None]
    """Makes it durable and visible, or leaves no trace."""


class StepStore(Protocol):
    label: str

    def headers(self) -> dict[int, Header]:
        """Whatever has the name of a step, by its number."""

    def open(self, step: int) -> Checkpoint:
        """The step, after checking all of it. Raises DamagedError if it is not whole."""

    def prepare(
        self, step: int, state: Any, snapshot: Snapshot, metric: float | None
    ) -> PreparedStep:
        """Add the state's tensors to the snapshot. Refuses what cannot be stored."""

    def remove(self, step: int) -> None: ...
