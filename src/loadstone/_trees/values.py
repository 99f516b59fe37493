"""Values beyond numbers and text that are stored all the same: paths, dates, enums, fields."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterable
from typing import Any, Self

from loadstone._trees.naming import SCALARS

TIME_TYPES = ("date", "datetime", "time", "timedelta")


class FieldTuple(tuple[Any, ...]):
    """A named tuple without its class. A field reads as an attribute, or as an item by its name."""

    _fields: tuple[str, ...]

    def __new__(cls, values: Iterable[Any], fields: Iterable[str] = ()) -> Self:
        self = super().__new__(cls, values)
        self._fields = tuple(fields)
        return self

    def __getattribute__(self, name: str) -> Any:
        # Fields come first: Optax has one named `count`, which is also a method of tuples.
        if not name.startswith("_") and name in self._fields:
            return self[name]
        return super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._asdict()[key]
        return super().__getitem__(key)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


def fields_of(node: Any) -> tuple[str, ...]:
    """The fields of a named tuple, and none for anything else."""
    return getattr(node, "_fields", ()) if isinstance(node, tuple) else ()


def tuple_like(node: tuple[Any, ...], values: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of those values, with the fields that the given one has."""
    fields = fields_of(node)
    return FieldTuple(values, fields) if fields else tuple(values)


def is_instance(node: Any, module: str, name: str) -> bool:
    """`isinstance` with no import: a module that is not loaded has made nothing."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def is_path(value: Any) -> bool:
    return is_instance(value, "pathlib", "PurePath")


def is_time(value: Any) -> bool:
    """A date, a time of day, both, or a duration. A subclass may hold more than would be stored."""
    kind = type(value)
    return kind.__module__ == "datetime" and kind.__name__ in TIME_TYPES


def enum_value(member: enum.Enum) -> Any:
    """What is stored of an enum's member: its value, or its name if the value is not a scalar."""
    return member.value if type(member.value) in SCALARS else member.name


def enum_member(kind: type[enum.Enum], stored: Any) -> enum.Enum:
    """The reverse of `enum_value`. Raises ValueError if the enum has no such member."""
    try:
        return kind(stored)
    except ValueError:
        if isinstance(stored, str) and stored in kind.__members__:
            return kind[stored]
        raise
