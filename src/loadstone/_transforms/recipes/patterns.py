"""The patterns that match source names and spell target names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from loadstone._errors import MismatchError, UsageError
from loadstone._text import quoted

Captures = dict[str, str]
"""By name. The stars of a pattern are called '*1', '*2'..."""

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|\*+|[^{}*]+|.", re.DOTALL)
_FIELD = re.compile(r"\{ *([^\W\d]\w*) *(?:([+-]) *([0-9]{1,9}) *|:(.+))?\}")
_NUMBER = "[0-9]{1,18}"
_MOST_EXAMPLES = 256


class _Field(NamedTuple):
    name: str
    offset: int | None = None
    choices: tuple[str, ...] = ()

    @property
    def regex(self) -> str:
        if self.choices:
            return "|".join(map(re.escape, self.choices))
        if self.offset is not None:
            return _NUMBER
        return ".*" if self.name.startswith("*") else "[^./]+"

    @property
    def examples(self) -> tuple[str, ...]:
        """Texts that only a field at least as wide as this one matches."""
        if self.choices:
            return self.choices
        if self.offset is not None:
            return str(max(0, self.offset)), "9876543210"
        return ("", "\0./\0") if self.name.startswith("*") else ("\0",)


class Pattern:
    """Text with `*`, `{name}`, `{name+10}` and `{name:this|that}` in it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = list(_parse(text))
        self._fields = [part for part in self._parts if isinstance(part, _Field)]
        self.names = {field.name for field in self._fields}
        self.has_choices = any(field.choices for field in self._fields)
        self._regex = re.compile(
            "".join(re.escape(p) if isinstance(p, str) else f"({p.regex})" for p in self._parts),
            re.DOTALL,
        )

    def match(self, name: str) -> Captures | None:
        found = self._regex.fullmatch(name)
        if found is None:
            return None
        captures: Captures = {}
        for field, value in zip(self._fields, found.groups(), strict=True):
            if field.offset is not None:
                if int(value) < field.offset:
                    return None
                value = str(int(value) - field.offset)
            if captures.setdefault(field.name, value) != value:
                return None
        return captures

    def spell(self, captures: Captures) -> str:
        return "".join(p if isinstance(p, str) else self._value(p, captures) for p in self._parts)

    def _value(self, field: _Field, captures: Captures) -> str:
        value = captures[field.name]
        if field.offset is None:
            return value
        if not re.fullmatch(_NUMBER, value) or int(value) + field.offset < 0:
            raise MismatchError(
                f"{quoted(self.text)} needs {field.name} to be a number from "
                f"{max(0, -field.offset)} up"
            )
        return str(int(value) + field.offset)

    def examples(self) -> Iterator[str]:
        """Names that stand for all that the pattern matches."""
        options = [(p,) if isinstance(p, str) else p.examples for p in self._parts]
        return map("".join, itertools.islice(itertools.product(*options), _MOST_EXAMPLES))


def _parse(text: str) -> Iterator[str | _Field]:
    stars = itertools.count(1)
    for token in _TOKEN.findall(text):
        if token in ("{{", "}}"):
            yield token[0]
        elif token[0] == "*":
            yield _Field(f"*{next(stars)}")
        elif token[0] not in "{}":
            yield token
        elif field := _FIELD.fullmatch(token):
            name, sign, digits, choices = field.groups()
            offset = int(sign + digits) if sign else None
            yield _Field(name, offset, tuple(map(str.strip, choices.split("|"))) if choices else ())
        else:
            raise UsageError(
                f"the pattern {quoted(text)} has {quoted(token)}, which is none of {{name}}, "
                "{name+10} and {name:this|that}. Double a brace that stands for itself."
            )
