"""Going through the live structure, and planning what goes back into each part of it."""

from __future__ import annotations

import copy
import enum
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

from loadstone._frameworks import Framework, framework_of, get_framework
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import quoted
from loadstone._training.restoring import optimizers
from loadstone._training.restoring.findings import Findings, Later, constant, once, then
from loadstone._training.restoring.saved import ABSENT, Saved
from loadstone._training.restoring.tensors import Tensors
from loadstone._training.restoring.values import REFILLABLE, can_grow, refill, retyped, stays
from loadstone._trees import live
from loadstone._trees.naming import LONE_TENSOR, LONE_VALUE, SCALARS, children, join, unique
from loadstone._trees.plain import is_plain_array
from loadstone._trees.rebuild import rebuild


class Place(enum.Enum):
    GIVEN = enum.auto()
    """In the caller's own containers, all of which is state."""
    ATTRIBUTE = enum.auto()
    """In an object, whose plain values are often settings that a file of weights lacks."""
    STATE = enum.auto()
    """In what `state_dict()` gave, which may be the object's own containers: they stay as is."""


class Walk:
    def __init__(self, saved: Saved) -> None:
        self.saved, self.findings = saved, Findings()
        self.tensors = Tensors(self.findings)
        self._names: dict[str, None] = {}
        self._repeats: dict[str, int] = {}
        self._above: set[int] = set()
        self._owners: dict[int, Any] = {}
        self._values: dict[int, tuple[Any, Later]] = {}
        self._value_paths: set[str | None] = set()
        self.frameworks: dict[Framework, None] = {}
        self._adopted: list[tuple[str, Tensor, dict[int, Later]]] = []

    def plan(self, root: Any) -> Later:
        if root is None or not stays(root):
            self.problem(None, f"this {type(root).__name__} cannot be filled. Pass it in a dict.")
        result = self.visit(root, None, Place.GIVEN)
        # Only now is it known which framework the tensors that have no place yet belong to.
        first = next((each for each in self.frameworks if each.name != "numpy"), None)
        if first is None and self.saved.format.startswith("torch") and sys.modules.get("torch"):
            first = get_framework("torch")
        for name, tensor, made in self._adopted:
            framework = get_framework("numpy") if tensor._stays_numpy or not first else first
            made[id(node_of(tensor))] = self.tensors.new(name, node_of(tensor), framework)
        self.tensors.settle()
        return result

    def problem(self, path: str | None, what: str) -> None:
        self.findings.problems.append(f"{quoted(path) if path else 'the state'}: {what}")

    def visit(self, node: Any, path: str | None, place: Place) -> Later:
        if type(node) in SCALARS:
            return self._value(node, path, place)
        framework = framework_of(node)
        if framework and not is_plain_array(node):
            return self.tensor(node, framework, LONE_TENSOR if path is None else path)
        if id(node) in self._above:
            return constant(node)
        self._above.add(id(node))
        try:
            return self._compound(node, path, place)
        finally:
            self._above.remove(id(node))

    def tensor(self, array: Any, framework: Framework, path: str) -> Later:
        name = unique(path, self._repeats, self._names)
        self._names[name] = self.frameworks[framework] = None
        saved = self.saved.tensors.get(name)
        if saved is not None:
            self.saved.use(name)
        return self.tensors.into(array, framework, name, saved)

    def _compound(self, node: Any, path: str | None, place: Place) -> Later:
        generator = live.generator_of(node)
        if generator or live.has_state_dict(node):
            if id(node) in self._owners:  # restored by its first path
                self.saved.use_all(path)
                return constant(node)
            self._owners[id(node)] = node
            if generator:
                return self._generator(node, generator, path, place)
            return self._owner(node, path)
        if path is not None and live.is_plain(node):
            return self._value(node, path, place)
        if isinstance(node, Mapping):
            return self._mapping(node, path, place)
        if isinstance(node, live.SEQUENCES):
            return self._sequence(node, path, place)
        if isinstance(node, Tensor):
            self.problem(path, "a lazy Tensor cannot be filled. Pass the live one.")
            return constant(node)
        if not isinstance(node, (*live.NEVER_SEARCHED, enum.Enum)) and live.attributes_of(node):
            if path is None or live.is_kept(node) or self.saved.under(path):
                return self._object(node, path)
        if path is None:
            self.problem(path, f"this {type(node).__name__} has no state to fill.")
        elif place is Place.GIVEN and not callable(node):
            return self._value(node, path, place)
        return constant(node)

    def _value(self, node: Any, path: str | None, place: Place) -> Later:
        """A plain value gives way to what was saved in its place, which may have grown tensors."""
        saved = self.saved.at(path)
        if saved is ABSENT or (self.saved.has_tensors(path) and not can_grow(node, path, saved)):
            key = (path or LONE_VALUE).rpartition(".")[2]
            # Private entries of a state dict come and go with versions of the framework.
            private = place is Place.STATE and key.startswith("_") and key != "_extra_state"
            if place is not Place.ATTRIBUTE and not private:
                self.findings.missing.append(path or LONE_VALUE)
            return constant(node)
        if path in self._value_paths:
            self.problem(path, "two values have this name. Change one of their keys.")
        self._value_paths.add(path)
        is_refilled = place is not Place.STATE and isinstance(node, REFILLABLE)
        if is_refilled and id(node) in self._values:
            self.saved.use_all(path)
            return self._values[id(node)][1]
        new = self.adopt(saved, path)
        if not is_refilled:
            return lambda: retyped(node, new())
        self._values[id(node)] = node, once(lambda: refill(node, retyped(node, new())))
        return self._values[id(node)][1]

    def adopt(self, saved: Any, path: str | None) -> Later:
        """A copy of a saved value, with new arrays for its tensors."""
        self.saved.use_all(path)
        made: dict[int, Later] = {}
        if not self.saved.has_tensors(path):
            self.findings.restored.append(path or LONE_VALUE)
        for name in [path or LONE_TENSOR, *self.saved.under(path)]:
            if name in self.saved.tensors:
                self._adopted.append((name, self.saved.tensors[name], made))
        if type(saved) in SCALARS:
            return constant(saved)

        def array(tensor: Tensor) -> Any:
            return made.get(id(node_of(tensor)), tensor.read)()

        def revive(record: Any) -> Any:
            values = (each.revive(record._type_name, record._args) for each in self.frameworks)
            return next((value for value in values if value is not None), None)

        return lambda: rebuild(saved, array, revive)

    def _mapping(self, node: Mapping[Any, Any], path: str | None, place: Place) -> Later:
        parts = {key: self.visit(value, join(path, key), place) for key, value in node.items()}

        def finish() -> Any:
            values = {key: part() for key, part in parts.items()}
            changed = {key: value for key, value in values.items() if value is not node[key]}
            if place is Place.STATE:
                target = copy.copy(node) if isinstance(node, dict) else dict(node)
            elif isinstance(node, MutableMapping):
                target = node  # type: ignore[assignment]
            else:
                return type(node)(values) if changed else node  # type: ignore[call-arg]
            for key, value in changed.items():
                target[key] = value
            return target

        return finish

    def _sequence(self, node: Any, path: str | None, place: Place) -> Later:
        parts = [self.visit(value, join(path, index), place) for index, value in enumerate(node)]

        def finish() -> Any:
            values = [part() for part in parts]
            if not isinstance(node, tuple):
                return refill(copy.copy(node) if place is Place.STATE else node, values)
            if all(new is old for new, old in zip(values, node, strict=True)):
                return node
            return getattr(node, "_make", type(node))(values)

        return finish

    def _object(self, node: Any, path: str | None) -> Later:
        attributes = live.attributes_of(node)
        if type(attributes.get("device")) in (str, tuple):  # where it runs now is not its state
            del attributes["device"]
            self.saved.use_all(join(path, "device"))
        parts = {k: self.visit(v, join(path, k), Place.ATTRIBUTE) for k, v in attributes.items()}

        def finish() -> Any:
            for name, part in parts.items():
                if (value := part()) is not attributes[name]:
                    if name in getattr(node, "__dict__", ()):
                        vars(node)[name] = value
                    else:
                        object.__setattr__(node, name, value)  # a slot, perhaps a frozen one
            return node

        return finish

    def _generator(
        self, node: Any, generator: live.Generator, path: str | None, place: Place
    ) -> Later:
        if path is None and LONE_TENSOR in self.saved.tensors:
            path = LONE_TENSOR
        saved = self.saved.at(path)
        if saved is ABSENT:
            if place is not Place.ATTRIBUTE:
                self.findings.missing.append(path or LONE_VALUE)
            return constant(node)
        self.saved.use_all(path)
        self.findings.restored.append(path or LONE_VALUE)
        state = rebuild(saved, Tensor.read)
        try:
            generator.rehearse(state)
        except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
            self.problem(path, f"the saved state does not fit this generator ({error}).")
        return then(node, lambda: generator.set(state))

    def _owner(self, node: Any, path: str | None) -> Later:
        """An object with `state_dict()`. It gets back what it gave, filled."""
        load = getattr(node, "load_state_dict", None) or getattr(node, "set_state_dict", None)
        template = node.state_dict()
        if path is not None and not self.saved.has_tensors(path):
            self.saved.use(path)  # an empty state is a leaf
        if special := optimizers.plan(self, node, template, path):
            return then(node, special)
        is_model = _is_model(node) and isinstance(template, Mapping)
        state = (
            self._mapping(template, path, Place.STATE) if is_model else self.state(template, path)
        )
        parts = children(template) or [(None, template)]
        if load is None and not all(framework_of(part) and stays(part) for _, part in parts):
            self.problem(path, f"give {type(node).__name__} a load_state_dict() method.")
        # A Paddle layer gives its very parameters, and would copy each onto itself.
        if load is None or live.is_instance(node, "paddle.nn", "Layer"):
            return constant(node)
        return then(node, lambda: load(state()))

    def state(self, template: Any, path: str | None) -> Later:
        """A state dict that may have gained entries since the object was new."""
        if not isinstance(template, Mapping):
            return self.visit(template, path, Place.STATE)
        known = self._mapping(template, path, Place.STATE)
        keys = {name for key in map(str, template) for name in (key, key.partition(".")[0])}
        has_tensors = not live.is_plain(template)
        gained = {
            key: self.adopt(value, join(path, key))
            for key, value in children(self.saved.at(path)) or ()
            if str(key) not in keys
            if not (has_tensors and self.saved.has_tensors(join(path, key)))
            # At the top lies all the rest of the checkpoint.
            if path is not None or not self.saved.has_tensors(str(key)) or not template
        }

        def finish() -> Any:
            state = known()
            for key, part in gained.items():
                state[key] = part()
            return state

        return finish


def _is_model(node: Any) -> bool:
    return live.is_instance(node, "torch.nn", "Module") or live.is_instance(
        node, "paddle.nn", "Layer"
    )
