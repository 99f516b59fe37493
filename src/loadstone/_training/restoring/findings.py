"""What planning a restore finds."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Later = Callable[[], Any]
"""Called once the tensors are read: puts a part of the state back, and returns that part."""


class Place(enum.Enum):
    GIVEN = enum.auto()
    """In the caller's own containers, all of which is state."""
    ATTRIBUTE = enum.auto()
    """In an object, whose plain values are often settings that a file of weights lacks."""
    STATE = enum.auto()
    """In what `state_dict()` gave, which may be the object's own containers: they stay as is."""


@dataclass
class Findings:
    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    missing_tensors: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    """Names that a module's hooks made, and that it then had no place for."""
    excluded: list[str] = field(default_factory=list)
    cast: dict[str, str] = field(default_factory=dict)
    rounded: list[str] = field(default_factory=list)
    """Those of `cast` that lose precision."""
    unwritten: list[str] = field(default_factory=list)
    """Buffers that may hold whatever was in their memory."""
    problems: list[str] = field(default_factory=list)
    """What cannot be restored, however lenient the caller is. Each is a sentence."""
    conflicts: list[str] = field(default_factory=list)
    """Ties that the checkpoint contradicts. Each is a sentence."""


def constant(value: Any) -> Later:
    return lambda: value


def call_all(parts: dict[Any, Later]) -> dict[Any, Any]:
    return {key: part() for key, part in parts.items()}


def once(later: Later) -> Later:
    results: list[Any] = []

    def call() -> Any:
        if not results:
            results.append(later())
        return results[0]

    return call


def then(node: Any, action: Later) -> Later:
    """For an object that the action changes in place."""

    def finish() -> Any:
        action()
        return node

    return finish
