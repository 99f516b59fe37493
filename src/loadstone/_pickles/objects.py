"""What the instructions that make and fill objects mean, with no class imported."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._limits import LimitUsage
from loadstone._pickles import embedded
from loadstone._pickles.tape import Tape
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.opaque import Opaque

Call = Callable[["Builder", tuple[Any, ...]], Any]
"""Makes a known value from a call's arguments, or returns NotImplemented to leave a record."""
Finish = Callable[["Builder", Any, Any], Any]
"""Gives what an object becomes once its state is set, or NotImplemented."""

_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "dill.dill": "dill._dill"}
_OBJECT_COST = 6  # in opcodes, by the time and memory that one takes
_TENSOR_COST, _AXIS_COST = 32, 3
_KEY_PARTS = 256
_MANY_ARGUMENTS, _LONG_KEY = 16, 256


@dataclass(frozen=True)
class Vocabulary:
    """What a kind of pickle may build, by dotted name. `|` joins two."""

    calls: Mapping[str, Call] = field(default_factory=dict)
    finishes: Mapping[str, Finish] = field(default_factory=dict)
    """By the type name of the record that is given a state; under "" for a Tensor."""
    takes_data: frozenset[str] = frozenset()
    """The calls whose first argument is raw data, which may stay in the file as a Blob."""

    def __or__(self, other: Vocabulary) -> Vocabulary:
        return Vocabulary(
            {**self.calls, **other.calls},
            {**self.finishes, **other.finishes},
            self.takes_data | other.takes_data,
        )


class Builder:
    """Builds the values of one pickle."""

    def __init__(
        self, file: str, usage: LimitUsage, vocabulary: Vocabulary, tape: Tape | None = None
    ) -> None:
        self.file, self.usage, self.vocabulary, self.tape = file, usage, vocabulary, tape
        self._embedded: dict[int, Any] = {}  # the checkpoints that were held as bytes, by id
        self.replaced: dict[int, tuple[Any, Any]] = {}
        """What became of objects that the memo may still hold, by their id."""
        # Spelling a tensor out pays for it, but the memo can repeat one in three instructions.
        self._least_opcodes = usage.opcodes
        self._first_keys: dict[int, Any] = {}
        self._colliding: dict[int, set[Any]] = {}

    def damaged(self, what: str) -> DamagedError:
        return DamagedError(self.file, f"{what}. {GET_AGAIN}")

    def charge(self, opcodes: int) -> None:
        """Count work, such as a copy, that one instruction can ask for any amount of."""
        owed = self._least_opcodes - self.usage.opcodes
        self.usage.charge(max(opcodes, owed), self.file, "its pickle does too much")

    def reference(self, module: Any, name: Any) -> Opaque:
        if type(module) is not str or type(name) is not str:
            raise self.damaged("the pickle names a class with something other than text")
        self.charge(4 * _OBJECT_COST + (len(module) + len(name)) // 16)
        module = _MODULES.get(module, module)
        self.usage.imports[module, name] = None
        return Opaque(f"{module}.{name}")

    def file_or_bytes(self, data: Source, kind: Callable[[bytes], Any] = bytes) -> Any:
        """The tree of the checkpoint in these bytes, or if there is none, the bytes."""
        read = embedded.reader.get()
        tree = read(data) if read else None
        if tree is None:
            assert self.tape
            self.tape.hold(data.size)
            self.usage.opaque_bytes += data.size
            return kind(data.read(0, data.size))
        self._embedded[id(tree)] = tree
        return tree

    def call(self, function: Any, args: Any) -> Any:
        if type(function) is not Opaque or type(args) is not tuple:
            raise self.damaged("the pickle calls something that is not a class or function")
        self.usage.opcodes += _OBJECT_COST
        if len(args) > _MANY_ARGUMENTS:
            self.charge(len(args))
        if self._embedded and len(args) == 1 and id(args[0]) in self._embedded:
            return args[0]  # the call would only load it, or wrap its bytes
        if function._called:
            bound = function._args[:1] if function._type_name == "builtins.getattr" else ()
            return Opaque(made_name(function), bound + args)
        known = self.vocabulary.calls.get(function._type_name)
        if known is not None and (value := known(self, args)) is not NotImplemented:
            if type(value) is Tensor:
                self._least_opcodes += _TENSOR_COST + _AXIS_COST * len(node_of(value).shape)
            return value
        return Opaque(function._type_name, args)

    def build(self, target: Any, state: Any) -> Any:
        """Give an object its state, and return it or what it becomes."""
        result: Any = NotImplemented
        if type(target) is Opaque or type(target) is Tensor:
            name = target._type_name if type(target) is Opaque else ""
            if name == "_io.BytesIO" and type(state) is tuple and state:
                result = self._embedded.get(id(state[0]), NotImplemented)
            if finish := self.vocabulary.finishes.get(name):
                result = finish(self, target, state)
                if type(result) is Tensor:
                    self._least_opcodes += _TENSOR_COST + _AXIS_COST * result.ndim
        if result is NotImplemented:
            result = self._set_state(target, state)
        if result is not target:
            self.replaced[id(target)] = target, result
        return result

    def _set_state(self, target: Any, state: Any) -> Any:
        if type(target) is Opaque and target._called:
            if type(target._state) is dict and type(state) is dict:
                self.charge(len(target._state) + len(state))
                state = {**target._state, **state}
            target._state = state
        elif type(target) is OrderedDict and type(state) is dict and state.keys() <= {"_metadata"}:
            vars(target).update(state)  # load_state_dict reads the versions of modules from it
        elif isinstance(target, dict | deque):
            record = Opaque(f"{type(target).__module__}.{type(target).__name__}", ())
            record._state = state
            if isinstance(target, dict):
                record._items = target
            else:
                self.charge(len(target))
                record._elements = list(target)
            return record
        elif type(target) is not Opaque:
            raise self.damaged(f"the pickle gives attributes to a {type(target).__name__}")
        return target

    def set_items(self, target: Any, pairs: Iterable[tuple[Any, Any]]) -> None:
        if type(target) is Opaque:
            if target._items is None:
                target._items = {}
            target = target._items
        if not isinstance(target, dict):
            raise self.damaged(f"the pickle sets items on a {type(target).__name__}")
        for key, value in pairs:
            target[key if type(key) is str and len(key) < _LONG_KEY else self.key(key)] = value

    def append(self, target: Any, values: list[Any]) -> None:
        if type(target) is Opaque:
            if target._elements is None:
                target._elements = []
            target = target._elements
        if type(target) is set:
            target.update(map(self.key, values))
        elif isinstance(target, list | deque):
            target.extend(values)
        else:
            raise self.damaged(f"the pickle appends to a {type(target).__name__}")

    def key(self, key: Any) -> Any:
        """Pass a dict key or set member that is safe to hash and to print.

        Hashing recurses in C with no check of depth, and walks shared tuples again each time.
        """
        if type(key) is int and -(1 << 60) < key < 1 << 60:
            return key
        pending, parts, most = [key], 0, max(_KEY_PARTS, self.usage.limits.depth)
        before = self.usage.opcodes
        while pending:
            part = pending.pop()
            parts += 1
            if type(part) in (tuple, frozenset):
                pending += part
            elif type(part) is int and part.bit_length() > 60:
                if part.bit_length() > 4096:
                    raise self.damaged("the pickle uses a huge integer as a key")
                self.charge(part.bit_length() if part.bit_length() > 128 else 32)
            elif type(part) in (str, bytes):
                self.charge(len(part) // 64)
            elif type(part).__hash__ is None:
                raise self.damaged(f"the pickle uses a {type(part).__name__} as a key")
            if parts + len(pending) > most:
                raise self.usage.limits._exceeded("depth", self.file, "a key has too many parts")
        self.charge(_OBJECT_COST + 2 * parts)
        if type(key) not in (str, bytes):  # their hashes are salted
            self.charge((self.usage.opcodes - before) * self._collisions(key))
        return key

    def _collisions(self, key: Any) -> int:
        """How many other keys have had this one's hash. A table compares it with each of them."""
        code = hash(key)
        first = self._first_keys.setdefault(code, key)
        if first is key and code not in self._colliding:
            return 0
        keys = self._colliding.setdefault(code, {first})
        keys.add(key)
        return len(keys) - 1


def made_name(function: Opaque) -> str:
    """The name of a class or function, even one that the pickle makes itself, as dill's do."""
    return next((arg for arg in function._args[:4] if type(arg) is str), function._type_name)
