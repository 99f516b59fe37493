"""The patterns that match source names and spell target names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from loadstone._errors import MismatchError, UsageError
from loadstone._lazy import cached_property
from loadstone._text import quoted

Captures = dict[str, str]
"""By name. The stars of a pattern are called '*1', '*2'..."""

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|\*+|[^{}*]+|.", re.DOTALL)
_FIELD = re.compile(r"\{ *([^\W\d]\w*) *(?:([+-]) *([0-9]{1,9}) *|:(.+))?\}")
_NUMBER = "[0-9]{1,18}"
_MOST_EXAMPLES = 256
_MOST_BACKTRACKING = 20_000  # ways to share a name out among the fields
_MOST_FIELDS = 100


class _Field(NamedTuple):
    name: str
    offset: int | None = None
    choices: tuple[str, ...] = ()

    def regex(self, escape: Callable[[str], str]) -> str:
        if self.choices:
            return "|".join(map(escape, self.choices))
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
        if len(self._fields) > _MOST_FIELDS:
            raise UsageError(f"the pattern {quoted(text)} has more than {_MOST_FIELDS} fields.")
        self.names = {field.name for field in self._fields}
        self.has_choices = any(field.choices for field in self._fields)
        self.texts = [part for part in self._parts if isinstance(part, str)]
        """The pieces that stand for themselves."""

    def _expression(self, escape: Callable[[str], str]) -> str:
        parts = (escape(p) if isinstance(p, str) else f"({p.regex(escape)})" for p in self._parts)
        return "(?s)" + "".join(parts)

    @cached_property
    def _backtracking(self) -> re.Pattern[str]:
        return re.compile(self._expression(re.escape))

    def _values(self, name: str) -> Sequence[str] | None:
        """What each field matches. Python's own engine is quicker, where it cannot run away."""
        if not self._fields:
            return () if name == "".join(self.texts) else None
        ways = prod(len(field.choices) or len(name) + 1 for field in self._fields[:-1])
        if ways <= _MOST_BACKTRACKING:
            found = self._backtracking.fullmatch(name)
            return found and found.groups()
        found = self._linear.fullmatch(name.encode(errors="surrogatepass"))
        return found and [value.decode(errors="surrogatepass") for value in found.groups()]

    @cached_property
    def _linear(self) -> Any:
        import re2

        options = re2.Options()
        options.log_errors = False
        expression = self._expression(lambda text: "".join(f"\\x{{{ord(c):x}}}" for c in text))
        try:
            return re2.compile(expression.encode(), options)
        except re2.error:
            raise UsageError(f"the pattern {quoted(self.text)} is too long. Shorten it.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.text,)

    def match(self, name: str) -> Captures | None:
        found = self._values(name)
        if found is None:
            return None
        captures: Captures = {}
        for field, value in zip(self._fields, found, strict=True):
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
