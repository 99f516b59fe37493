"""The inert record of a pickled object."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

MODULE_PARTS = ("_parameters", "_buffers", "_modules")
RECORD_PARTS = ("_args", "_kwargs", "_state", "_items", "_elements")
"""The slots of an Opaque in which a tensor may be."""
_OWN_FORMS = ("pathlib.", "datetime.")  # they stand for more than their one argument


class Opaque:
    """What a pickle says of an object whose class was never imported.

    Attributes and items read as the original's did. `_type_name` is the dotted name of the class
    or function, `_args` what it was to be called with, and `_state` what was to be set on it.
    """

    __slots__ = ("_args", "_called", "_elements", "_items", "_kwargs", "_state", "_type_name")

    def __init__(self, type_name: str, args: tuple[Any, ...] | None = None) -> None:
        self._type_name = type_name
        self._called = args is not None  # otherwise it is the class or function itself
        self._args = args or ()
        self._state: Any = None
        self._kwargs: dict[Any, Any] | None = None
        self._items: dict[Any, Any] | None = None  # of a dict subclass
        self._elements: list[Any] | None = None  # of a list subclass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Opaque.__slots__:
            raise AttributeError(name)
        state = attributes(self) or {}
        for place in (state, *module_parts(state), self._kwargs or {}):
            if name in place:
                return place[name]
        content = _content(self)
        if isinstance(content, dict):
            if name in ("keys", "values", "items", "get"):
                return getattr(content, name)
            if name in content:
                return content[name]
        raise AttributeError(f"the pickled {self._type_name} has no attribute {name!r}")

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """So that `vars(args)` works as it did on the original."""
        return attributes(self) or {}

    def __dir__(self) -> list[str]:
        state = attributes(self) or {}
        names = [name for place in (state, *module_parts(state)) for name in place]
        return ["_args", "_state", "_type_name", *(name for name in names if type(name) is str)]

    def __getitem__(self, key: Any) -> Any:
        content = _content(self)
        if isinstance(content, dict) and key not in content and isinstance(key, int):
            if module_parts(attributes(self) or {}):  # a Sequential, whose layers may have names
                return list(content.values())[key]
        return content[key]

    def __len__(self) -> int:
        return len(_content(self))

    def __iter__(self) -> Iterator[Any]:
        yield from _content(self)

    def __contains__(self, key: object) -> bool:
        return key in _content(self)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return _Brief().repr(self)

    def __getstate__(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in Opaque.__slots__)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        for name, value in zip(Opaque.__slots__, state, strict=True):
            setattr(self, name, value)


def is_reference(value: object, *names: str) -> bool:
    """Whether the value is one of those classes or functions itself."""
    return type(value) is Opaque and not value._called and value._type_name in names


def attributes(record: Opaque) -> dict[Any, Any] | None:
    """The instance dict and the slots together, or None if the state is something else."""
    state = record._state
    if state is None or isinstance(state, dict):
        return state or {}
    if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):
        if state[0] is None or isinstance(state[0], dict):
            return {**(state[0] or {}), **state[1]}
    return None


def module_parts(state: dict[Any, Any]) -> list[dict[Any, Any]]:
    """The parameters, buffers and submodules, if these are the attributes of a torch module."""
    parts = [state[name] for name in MODULE_PARTS if isinstance(state.get(name), dict)]
    return parts if len(parts) == len(MODULE_PARTS) else []


def _content(record: Opaque) -> Any:
    """The container whose items the original had."""
    if record._items is not None:
        return record._items
    if record._elements is not None:
        return record._elements
    state = attributes(record) or {}
    if module_parts(state):
        return state["_modules"] or state["_parameters"]
    if (settings := omegaconf_values(record)) is not None:
        return settings
    if isinstance(state.get("data"), dict | list):  # UserDict and UserList
        return state["data"]
    if len(record._args) == 1 and isinstance(record._args[0], dict):  # pickled as cls(dict)
        return record._args[0]
    return record._args or state


def omegaconf_values(record: Opaque) -> dict[Any, Any] | list[Any] | None:
    """The settings in a DictConfig or ListConfig, without the library's bookkeeping."""
    if record._type_name.startswith("omegaconf."):
        content = (attributes(record) or {}).get("_content")
        if isinstance(content, dict):
            return {key: _node_value(node) for key, node in content.items()}
        if isinstance(content, list):
            return [_node_value(node) for node in content]
    return None


def is_sequence(record: Opaque) -> bool:
    """Whether the original was a list in all but name."""
    if isinstance(omegaconf_values(record), list):
        return True
    others = record._items or record._args or record._kwargs or record._state
    return record._elements is not None and not others


def lone_value(record: Opaque) -> Any:
    """The number or text that a record only wraps, such as an enum's; else NotImplemented."""
    if record._state is not None or record._items or record._elements or record._kwargs:
        return NotImplemented
    match record._type_name, record._args:
        case "builtins.getattr", (Opaque(_called=False), str(member)):  # an enum's, by its name
            return member
        case "torch.device", (str(kind), int(index)) if abs(index) < 1 << 32:
            return f"{kind}:{index}"
        case name, (str() | int() | float() as value,) if not name.startswith(_OWN_FORMS):
            return value
    return NotImplemented


def _node_value(node: Any) -> Any:
    if type(node) is not Opaque:
        return node
    state = attributes(node) or {}
    if "_content" in state and not isinstance(state["_content"], dict | list):
        return state["_content"]  # None, '???' or an interpolation, in place of a whole group
    return state.get("_val", node)


class _Brief(reprlib.Repr):
    """Bounded, because a record can hold itself or billions of paths."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 60, 60

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        if type(x) is int and x.bit_length() > 256:
            return f"<an integer of {x.bit_length():,} bits>"
        if type(x) is not Opaque:
            return super().repr1(x, level)
        name = x._type_name[:200]
        if not x._called:
            return name
        if level <= 0:
            return f"{name}(...)"
        parts = [self.repr1(arg, level - 1) for arg in x._args[:6]]
        held = (x._items, x._elements, x._state)
        parts += [self.repr1(part, level - 1) for part in held if part is not None]
        return f"{name}({', '.join(parts)})"


def brief(value: Any) -> str:
    """A short repr of anything from a file."""
    return _Brief().repr(value)
