"""Arrays that a framework already holds, as tensors to be written."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from loadstone._engine.boxes import Box, index_of
from loadstone._engine.buffers import copy
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._errors import MismatchError
from loadstone._frameworks import Framework
from loadstone._numpy import Array


class Resident(Node):
    """Refers to the array and copies nothing, so it shows later changes."""

    __slots__ = ("_framework", "_held", "_identity", "array")

    def __init__(self, array: Any, framework: Framework) -> None:
        if framework.is_sharded(array):
            raise MismatchError(
                "part of it is in other processes. Gather it first, or save it to a folder from "
                "every rank."
            )
        self.array, self._framework = array, framework
        self._held = array
        self.shape, self.dtype = framework.describe(array)
        self._identity = framework.identity(array)

    @property
    def framework(self) -> Framework:
        return self._framework

    def identity(self) -> Hashable:
        return self._framework.name, self._identity

    def may_change(self) -> bool:
        return True

    def problem(self) -> None:
        # Every job asks this on the caller's thread, before its own threads read anything.
        self._held = self._framework.hold(self.array)

    def take(self, box: Box, reader: Reader) -> Array:
        return self._framework.to_numpy(self._held, index_of(box))

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        copy(out, self.take(box, reader))
