"""The parameters of a merge: numbers and switches, with filters on names and gradients."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from loadstone._errors import UsageError
from loadstone._text import quoted, some, suggestion
from loadstone._trees.opaque import brief

Value = float | bool
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Parameter(NamedTuple):
    """What a method takes."""

    default: Value | None = None
    """None if it is required. A bool makes it a switch."""
    per_model: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)


class Choice(NamedTuple):
    filter: str | None
    """A part of the names that it is for, or None for all."""
    points: tuple[Value, ...]
    """Spread evenly from the first layer to the last."""

    def at(self, depth: float) -> Value:
        position = depth * (len(self.points) - 1)
        low = int(position)
        if isinstance(self.points[low], bool) or low == position:
            return self.points[low]
        share = position - low
        return (1 - share) * self.points[low] + share * self.points[low + 1]


Settings = Mapping[str, tuple[Choice, ...]]


class Place(NamedTuple):
    """Where in a configuration a value stands, for messages."""

    file: str | None
    path: str = ""

    def at(self, key: str | int) -> Place:
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        return Place(self.file, (self.path + step).removeprefix("."))

    def error(self, cause: str) -> UsageError:
        return UsageError(self.file, f"{self.path}: {cause}" if self.path else cause)

    def table(self, value: Any, keys: Iterable[str]) -> dict[str, Any]:
        """A mapping that has no other keys than these, without those that were left empty."""
        if not isinstance(value, Mapping):
            raise self.error(f"expected 'key: value' lines, but found {brief(value)}.")
        known = list(keys)
        for key in value:
            if key not in known:
                hint = suggestion(str(key).lower(), known) or f" It takes {some(known, 12)}."
                raise self.error(f"loadstone does not support {quoted(str(key))} here.{hint}")
        return {key: item for key, item in value.items() if item is not None}

    def items(self, value: Any) -> list[tuple[Place, Any]]:
        if not isinstance(value, list | tuple) or not value:
            raise self.error(
                f"expected a list, with '-' before each item, but found {brief(value)}."
            )
        return [(self.at(number), item) for number, item in enumerate(value)]

    def number(self, value: Any) -> float:
        # YAML reads 1e-3 as text.
        if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
            try:
                if math.isfinite(found := float(value)):
                    return found
            except (ValueError, OverflowError):
                pass
        raise self.error(f"{brief(value)} is not a number. Write one such as 0.5.")

    def whole_number(self, value: Any) -> int:
        if not (found := self.number(value)).is_integer() or found < 0:
            raise self.error(f"{brief(value)} is not a whole number from 0 up.")
        return value if isinstance(value, int) else int(found)

    def switch(self, value: Any) -> bool:
        found = _SWITCHES.get(value.strip().lower()) if isinstance(value, str) else value
        if not isinstance(found, numbers.Real) or found not in (0, 1):
            raise self.error(f"{brief(value)} is neither true nor false.")
        return bool(found)


def parse_settings(place: Place, value: Any, known: Mapping[str, Parameter]) -> Settings:
    given = place.table({} if value is None else value, known)
    return {name: _choices(place.at(name), item, known[name]) for name, item in given.items()}


def _choices(place: Place, value: Any, parameter: Parameter) -> tuple[Choice, ...]:
    if isinstance(value, Mapping):
        value = [value]
    if not (isinstance(value, list | tuple) and any(isinstance(v, Mapping) for v in value)):
        return (Choice(None, _points(place, value, parameter)),)
    choices = []
    for inner, item in place.items(value):
        fields = inner.table(item, ("filter", "value"))
        if "value" not in fields:
            raise inner.error("it has no 'value'. Put one under the filter, with no dash.")
        part = str(fields.get("filter", "*"))
        points = _points(inner.at("value"), fields["value"], parameter)
        choices.append(Choice(None if part == "*" else part, points))
    return tuple(choices)


def _points(place: Place, value: Any, parameter: Parameter) -> tuple[Value, ...]:
    items = place.items(value) if isinstance(value, list | tuple) else [(place, value)]
    read: Callable[[Place, Any], Value]
    read = Place.switch if isinstance(parameter.default, bool) else Place.number
    points = tuple(read(inner, item) for inner, item in items)
    low, high = parameter.bounds
    if not all(low <= point <= high for point in points):
        raise place.error(f"{brief(value)} is not between {low:g} and {high:g}.")
    return points


def resolve(name: str, scopes: Iterable[Settings], tensor: str, depth: float) -> Value | None:
    """The first value that applies to a tensor. `depth` runs from 0 to 1 over the layers."""
    for scope in scopes:
        for choice in scope.get(name, ()):
            if choice.filter is None or choice.filter in tensor:
                return choice.at(depth)
    return None
