"""What a function reads besides its arguments, which may change before a lazy tensor is read."""

from __future__ import annotations

import copy
import dis
import functools
import sys
import zlib
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from loadstone._numpy import np

# Past these limits a value counts as unchanged for as long as it is the same object.
_MOST_VALUES, _MOST_DEPTH, _LARGEST_ARRAY = 4096, 8, 1 << 20

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_NAMESPACES = ("SimpleNamespace", "Namespace")
_MODULE_BASICS = ("__builtins__", "__name__", "__package__", "__spec__", "__file__")


def bind(function: Any) -> Any:
    """The function with its variables bound to the objects that they refer to now."""
    return _Walk(copying=False).rebuild(function)


def snapshot(function: Any) -> Any:
    """The same, but with copies of the lists, dicts, arrays and plain objects among them."""
    return _Walk(copying=True).rebuild(function)


def state_of(function: Any) -> Hashable:
    """Equal for functions with the same code that read the same values."""
    state: Hashable = _Walk(copying=False).describe(function)
    return state


class _Opened(NamedTuple):
    label: Any
    values: list[Any]
    rebuild: Callable[[list[Any]], Any]


class _Walk:
    def __init__(self, *, copying: bool) -> None:
        self._copying = copying
        self._home: dict[str, Any] | None = None  # the globals of the first function met
        self._left = _MOST_VALUES
        self._path: list[int] = []

    def _visit(self, value: Any, each: Callable[[Any], Any]) -> tuple[_Opened, list[Any]] | None:
        if len(self._path) == _MOST_DEPTH or id(value) in self._path:
            return None
        if type(value) is FunctionType:
            self._home = self._home or value.__globals__
            is_users = value.__globals__ is self._home or not _is_library(value.__module__)
            opened: _Opened | None = _open_function(value, is_users=is_users, copying=self._copying)
        else:
            opened = _open(value, self._left)
        if opened is None:
            return None
        self._left -= len(opened.values)
        self._path.append(id(value))
        found = [each(inner) for inner in opened.values]
        self._path.pop()
        return opened, found

    def describe(self, value: Any) -> Any:
        if type(value) in _PLAIN or isinstance(value, np.generic):
            return type(value), value if type(value) in (int, str, bytes) else repr(value)
        if _is_small_array(value):
            return id(value), value.shape, zlib.crc32(value.tobytes())
        visited = self._visit(value, self.describe)
        return (visited[0].label, *visited[1]) if visited else id(value)

    def rebuild(self, value: Any) -> Any:
        is_function = isinstance(value, FunctionType | MethodType | functools.partial)
        if not self._copying and not is_function:
            return value
        if _is_small_array(value):
            return value.copy()
        visited = self._visit(value, self.rebuild)
        return visited[0].rebuild(visited[1]) if visited else value


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY


def _open(value: Any, most: int) -> _Opened | None:
    """The values inside one, and how to make another like it. None for what is not ours to copy."""
    kind = type(value)
    if kind is MethodType:
        return _Opened(kind, [value.__func__, value.__self__], lambda v: MethodType(*v))
    if kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return _Opened(kind, parts, lambda v: functools.partial(v[0], *v[1], **v[2]))
    if kind in (tuple, list):
        return _Opened(kind, list(value), kind) if len(value) <= most else None
    if kind is not dict and not _holds_settings(value):
        return None
    entries = value if kind is dict else vars(value)
    if len(entries) > most:
        return None
    entries = dict(entries)
    if kind is ModuleType:
        entries = {name: entry for name, entry in entries.items() if type(entry) in _PLAIN}

    def rebuild(values: list[Any]) -> Any:
        if kind is dict:
            return dict(zip(entries, values, strict=True))
        twin = ModuleType(value.__name__) if kind is ModuleType else copy.copy(value)
        vars(twin).update({**vars(value), **dict(zip(entries, values, strict=True))})
        return twin

    label = (kind if kind is dict else id(value), *entries)
    return _Opened(label, list(entries.values()), rebuild)


def _holds_settings(value: Any) -> bool:
    """Whether it is a user's object or module, and not a lock, a file or a library."""
    kind: Any = type(value)
    if isinstance(value, type) or not kind.__dictoffset__ or hasattr(kind, "__del__"):
        return False
    if _is_library(value.__name__ if kind is ModuleType else kind.__module__):
        return kind.__name__ in _NAMESPACES
    return kind is ModuleType or kind.__new__ is object.__new__


def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package == "loadstone" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    return "site-packages" in file or "dist-packages" in file


def _open_function(function: FunctionType, *, is_users: bool, copying: bool) -> _Opened:
    code, scope = function.__code__, function.__globals__
    read, written, owns_globals = _variables(code)
    cells = function.__closure__ or ()
    # A variable that the function itself assigns to, such as a counter, has to stay shared.
    free = [
        n for n, name in enumerate(code.co_freevars) if name not in written and _is_set(cells[n])
    ]
    names = [name for name in read if name in scope and name not in written] if is_users else []
    values = [function.__defaults__, function.__kwdefaults__]
    values += [*(cells[n].cell_contents for n in free), *(scope[name] for name in names)]

    def rebuild(values: list[Any]) -> FunctionType:
        defaults, keywords, *variables = values
        closure = list(cells)
        for place, variable in zip(free, variables, strict=False):
            closure[place] = CellType(variable)
        own = scope
        if is_users and (copying or not owns_globals):
            kept = scope if owns_globals else _MODULE_BASICS
            own = {name: scope[name] for name in kept if name in scope}
            own.update(zip(names, variables[len(free) :], strict=True))
        twin = FunctionType(code, own, function.__name__, defaults, tuple(closure))
        twin.__kwdefaults__, twin.__dict__ = keywords, function.__dict__
        return twin

    shared = [id(cell) for place, cell in enumerate(cells) if place not in free]
    return _Opened((id(code), *shared), values, rebuild)


def _is_set(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=256)
def _variables(code: CodeType) -> tuple[tuple[str, ...], frozenset[str], bool]:
    """The globals that code reads, the variables that it sets, and whether it needs its module."""
    read: dict[str, None] = {}
    written: set[str] = set()
    owns_globals = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read[instruction.argval] = None
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(instruction.argval)
            owns_globals |= instruction.opname == "STORE_GLOBAL"
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_read, inner_written, inner_owns = _variables(inner)
            read.update(dict.fromkeys(inner_read))
            written |= inner_written
            owns_globals |= inner_owns
    return tuple(read), frozenset(written), owns_globals or "eval" in read or "globals" in read
