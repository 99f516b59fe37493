"""What planning a restore finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Later = Callable[[], Any]
"""Called once the tensors are read: puts a part of the state back, and returns that part."""


@dataclass
class Findings:
    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    cast: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """What cannot be restored, however lenient the caller is. Each is a sentence."""
    conflicts: list[str] = field(default_factory=list)
    """Ties that the checkpoint contradicts. Each is a sentence."""


def constant(value: Any) -> Later:
    return lambda: value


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
