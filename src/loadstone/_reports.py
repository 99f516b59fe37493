"""What every public report shares: a short repr, and a folding tree in notebooks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from loadstone._folding import Branch, Siblings, branches_of, render
from loadstone._text import counted, shortened

_LONGEST_VALUE = 48  # characters of one field in a repr
_LONGEST_ENTRY = 300  # and of one entry in a notebook
_FEW = 8  # a collection of more is counted without a look at its items


class Report:
    """A base for dataclasses that are declared with `repr=False`."""

    def __repr__(self) -> str:
        fields = (f"{name}={_brief(value)}" for name, value in _filled(self))
        return f"{type(self).__name__}({', '.join(fields)})"

    def _repr_html_(self) -> str:
        return render(type(self).__name__, "", [_branch(*field) for field in _filled(self)])


def _filled(report: Any) -> list[tuple[str, Any]]:
    """The public fields that hold something."""
    names = [field.name for field in dataclasses.fields(report) if field.repr]
    pairs = ((name, getattr(report, name)) for name in names if not name.startswith("_"))
    return [(name, value) for name, value in pairs if not _is_empty(value)]


def _is_collection(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list | set | frozenset)


def _is_empty(value: Any) -> bool:
    return value is None or (_is_collection(value) and not value)


def _brief(value: Any, room: int = _LONGEST_VALUE) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return repr(shortened(value, room))
    if _is_collection(value):
        text = repr(value) if len(value) <= _FEW else None
        return text if text and len(text) <= room else f"<{counted(len(value), 'item')}>"
    text = repr(value)
    return text if len(text) <= room else f"<{type(value).__name__}>"


def _entry(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        text = ", ".join(f"{name}={_brief(item)}" for name, item in _filled(value))
        return shortened(text, _LONGEST_ENTRY)
    return _brief(value, _LONGEST_ENTRY)


def _branch(name: str, value: Any) -> Branch:
    if not _is_collection(value):
        return Branch(name, _entry(value))
    size = counted(len(value), "item")
    if isinstance(value, Mapping):
        named = {str(key): item for key, item in value.items()}
        return Branch(name, size, lambda: branches_of(named, _entry, _count))
    return Branch(name, size, lambda: _listed(value))


def _count(values: Collection[Any]) -> str:
    return counted(len(values), "item")


def _listed(values: Collection[Any]) -> Siblings:
    rows = (Branch(item if isinstance(item, str) else _entry(item)) for item in values)
    return Siblings(len(values), rows)
