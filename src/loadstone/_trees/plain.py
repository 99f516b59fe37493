"""Reducing any tree to the closed set of types that writers know."""

from __future__ import annotations

import enum
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

from loadstone._dtypes import DTYPES
from loadstone._errors import MismatchError
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.module_state import add_others, other_keys
from loadstone._trees.naming import SCALARS, children, join, unique
from loadstone._trees.opaque import Opaque, brief, is_sequence, lone_value
from loadstone._trees.standard import standard_value
from loadstone._trees.values import FieldTuple, enum_value, fields_of, is_path, is_time

AS_DICT = "Objects were written as dicts of their contents"
AS_TEXT = "Values with no stored form were written as text"
AS_PLAIN = "Special containers were written as plain ones"
AS_NUMBER = "NumPy scalars were written as plain numbers"
AS_VALUE = "Members of enums were written as their values"
AS_WRAPPED = "Objects that only wrap a number or text were written as that"
AS_TENSOR = "NumPy arrays were written as tensors"
FLATTENED = "The nesting could not keep every name, so all were written flat"
CYCLE = "References to an enclosing object were left out"
UNSTORABLE = "Attributes with no stored form were left out"

_GONE = object()
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")  # equal input must give equal bytes


class Notes:
    """What was changed on the way out, and to which names."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, change: str, name: str | None = None) -> None:
        self._names.setdefault(change, {}).update({} if name is None else {name: None})

    def pairs(self) -> list[tuple[str, str | None]]:
        return [(change, n) for change, names in self._names.items() for n in names or [None]]

    def sentences(self) -> tuple[str, ...]:
        return tuple(
            f"{change}: {some(names, 5)}." if names else f"{change}."
            for change, names in self._names.items()
        )


def is_number(value: Any) -> bool:
    """A NumPy scalar of a dtype that a tensor could have."""
    return isinstance(value, np.generic) and value.dtype.name in DTYPES


def is_plain_value(value: Any) -> bool:
    """An immutable value, with nothing in it, that can be stored."""
    return isinstance(value, enum.Enum) or _is_stored_as_is(value)


def _is_stored_as_is(value: Any) -> bool:
    if type(value) in SCALARS or type(value) is range:
        return True
    return is_path(value) or is_time(value) or is_number(value)


def is_plain_array(value: Any) -> bool:
    """A NumPy array or scalar of strings, or of objects that are plain values."""
    if not isinstance(value, np.ndarray | np.generic):
        return False
    kind = value.dtype.kind
    return kind in "UST" or (kind == "O" and all(type(item) in SCALARS for item in value.flat))


class Simplifier:
    """Gives a tree, with no cycles, of these types alone.

    Containers: dict, OrderedDict, Counter, list, tuple, FieldTuple, deque. Leaves: Tensor, None,
    bool, int, float, complex, str, bytes, bytearray, range, paths, dates, NumPy numbers, and sets
    of those. Any other value is refused by its path. With `as_text`, for formats that have fewer
    types, it becomes its text, and a named tuple a dict. `keep` picks leaves by path.
    """

    def __init__(
        self, notes: Notes, *, as_text: bool = False, keep: Callable[[str], bool] | None = None
    ) -> None:
        self._notes, self._as_text, self._keep = notes, as_text, keep
        self._above: set[int] = set()

    def __call__(self, tree: Any) -> Any:
        result = self._visit(tree, None)
        return {} if result is _GONE else result

    def _visit(self, node: Any, path: str | None) -> Any:
        if type(node) is Opaque and (value := standard_value(node)) is not None:
            if _is_stored_as_is(value):
                node = value
        below = None if isinstance(node, Tensor) else children(node)
        if below is None:
            if self._keep and path is not None and not self._keep(path):
                return _GONE
            return self._leaf(node, path)
        if id(node) in self._above:
            self._notes.add(CYCLE, path)
            return _GONE
        self._above.add(id(node))
        pairs, total = [], 0
        for key, child in below:
            total += 1
            if self._keep or type(child) not in SCALARS:
                child = self._visit(child, join(path, key))
            if child is not _GONE:
                pairs.append((key, child))
        self._above.remove(id(node))
        if self._keep and not pairs and (total or not self._keep(path or "")):
            return _GONE
        return self._container(node, pairs, len(pairs) == total, path)

    def _container(
        self, node: Any, pairs: list[tuple[Any, Any]], complete: bool, path: str | None
    ) -> Any:
        if type(node) is Opaque:
            if complete and is_sequence(node):
                self._notes.add(AS_PLAIN, path)
                return [value for _, value in pairs]
            self._notes.add(AS_DICT, path)
        elif fields := fields_of(node):
            if complete and not self._as_text:
                return FieldTuple((value for _, value in pairs), fields)
            self._notes.add(AS_DICT, path)
        elif not isinstance(node, dict) and complete:  # with gaps, a dict keeps the indexes
            values = [value for _, value in pairs]
            if isinstance(node, deque):
                return deque(values, node.maxlen)
            if type(node) not in (list, tuple):
                self._notes.add(AS_PLAIN, path)
            return tuple(values) if isinstance(node, tuple) else values
        kind: Any = type(node) if type(node) in (OrderedDict, Counter) else dict
        if isinstance(node, dict) and type(node) is not kind:
            self._notes.add(AS_PLAIN, path)
        result, repeats = kind(), dict[str, int]()
        for key, value in pairs:
            if not _is_plain_key(key):
                self._notes.add(AS_TEXT, join(path, key))
                key = str(key)
            result[unique(str(key), repeats, result) if key in result else key] = value
        versions = getattr(node, "_metadata", None) if kind is OrderedDict else None
        if is_versions(versions):
            result._metadata = versions
        add_others(result, {key: result[key] for key in other_keys(node) if key in result})
        return result

    def _leaf(self, value: Any, path: str | None) -> Any:
        if isinstance(value, Tensor) or type(value) is bytearray or _is_plain_key(value):
            return value
        if isinstance(value, enum.Enum):
            self._notes.add(AS_VALUE, path)
            return enum_value(value)
        if type(value) is Opaque and (wrapped := lone_value(value)) is not NotImplemented:
            self._notes.add(AS_WRAPPED, path)
            return wrapped
        if type(value) in (set, frozenset):
            if all(_is_plain_key(member) or isinstance(member, enum.Enum) for member in value):
                return type(value)(self._leaf(member, path) for member in value)
        if is_plain_array(value):
            self._notes.add(AS_PLAIN, path)
            return value.tolist()
        if type(value) is Opaque or self._as_text:
            self._notes.add(AS_TEXT, path)
            return brief(value) if type(value) is Opaque else _ADDRESS.sub("", str(value))
        raise MismatchError(
            f"{quoted(path) if path else 'the value'} is a {type(value).__name__}, which cannot be "
            "stored without pickle. Turn it into numbers, text or containers of them, or leave "
            "it out."
        )


def _is_plain_key(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return all(map(_is_plain_key, key))
    return _is_stored_as_is(key)


def is_versions(value: Any) -> bool:
    """Whether this is the `_metadata` of a state dict: a few plain settings for each module."""
    return isinstance(value, dict) and all(
        type(name) is str
        and isinstance(settings, dict)
        and len(settings) < 16
        and all(type(k) is str and type(v) in SCALARS for k, v in settings.items())
        for name, settings in value.items()
    )
