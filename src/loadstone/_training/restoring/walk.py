"""Going through the live structure, and planning what goes back into each part of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from loadstone._frameworks import RANDOM_KEY, Framework, framework_of, get_framework
from loadstone._tensors.tensor import Tensor, node_of, stays_numpy
from loadstone._text import quoted
from loadstone._training.restoring.comparing import same_at
from loadstone._training.restoring.exclusions import Exclusions
from loadstone._training.restoring.findings import Findings, Later, Place, constant, once, then
from loadstone._training.restoring.saved import ABSENT, Saved
from loadstone._training.restoring.tensors import Tensors
from loadstone._training.restoring.values import (
    REFILLABLE,
    can_grow,
    refill,
    retyped,
    set_attribute,
    stays,
)
from loadstone._trees.naming import LONE_TENSOR, LONE_VALUE, SCALARS, join, unique
from loadstone._trees.plain import is_plain_array
from loadstone._trees.rebuild import rebuild


class Walk:
    def __init__(self, saved: Saved, exclusions: Exclusions) -> None:
        self.saved, self.exclusions, self.findings = saved, exclusions, Findings()
        self.tensors = Tensors(self.findings)
        self.frameworks: dict[Framework, None] = {}
        self.parameter_names: dict[int, str] = {}
        self.reordered: set[int] = set()
        """The optimizers whose parameters are in another order than they were saved in."""
        self.objects: list[Any] = []
        """Everything that the restore may change."""
        self._names: dict[str, None] = {}
        self._repeats: dict[str, int] = {}
        self._above: set[int] = set()
        self._first_paths: dict[int, str | None] = {}
        self._refills: dict[int, Later] = {}
        self._value_paths: set[str | None] = set()
        self._adopted: list[tuple[str, Tensor, Framework | None, dict[int, Later]]] = []
        self._postponed: list[Later] = []
        self._framework: Framework | None = None
        self._keeps_precision = False

    def plan(self, root: Any) -> Later:
        if root is None or not stays(root):
            self.problem(None, f"this {type(root).__name__} cannot be filled. Pass it in a dict.")
        result = self.visit(root, None, Place.GIVEN)
        for plan in self._postponed:
            plan()
        # Only now is it known which framework the tensors that have no place yet belong to.
        first = next((each for each in self.frameworks if each.name != "numpy"), None)
        if first is None and self.saved.format.startswith("torch") and sys.modules.get("torch"):
            first = get_framework("torch")
        for name, tensor, own, made in self._adopted:
            framework = None if stays_numpy(tensor) else own or first
            if (tensor.encoding or "").startswith(RANDOM_KEY) and sys.modules.get("jax"):
                framework = get_framework("jax")
            made[id(node_of(tensor))] = self.tensors.decoded(
                name, tensor, framework or get_framework("numpy")
            )
        self.tensors.check_pairs()
        for name in filter(self.exclusions.covers, self.saved.under(None)):
            self.saved.use(name)
        return result

    def last(self, plan: Callable[[], Later]) -> Later:
        """Plan this after all the rest."""
        self._postponed.append(planned := once(plan))
        return lambda: planned()()

    @contextlib.contextmanager
    def inside(self, framework: Framework) -> Iterator[None]:
        """In an object of a framework, tensors that have no place yet are that framework's."""
        self.frameworks[framework] = None
        outer, self._framework = self._framework, framework
        yield
        self._framework = outer

    @contextlib.contextmanager
    def keeping_precision(self, keeps: bool) -> Iterator[None]:
        """Optax starts its moments in the parameters' dtype, and its updates can widen them."""
        outer, self._keeps_precision = self._keeps_precision, self._keeps_precision or keeps
        yield
        self._keeps_precision = outer

    def problem(self, path: str | None, what: str) -> None:
        self.findings.problems.append(f"{quoted(path) if path else 'the state'}: {what}")

    def leaves_out(self, path: str | None) -> bool:
        """Whether the path is excluded, which is then noted."""
        if path is None or not self.exclusions.covers(path):
            return False
        self.saved.use_all(path)
        self.findings.excluded.append(path)
        return True

    def needs_copy(self, node: Any, path: str | None, place: Place) -> bool:
        """Whether a container must stay as it is: it is an object's own, or another place's."""
        return place is Place.STATE or self._differs_from_first(node, path)

    def _differs_from_first(self, node: Any, path: str | None) -> bool:
        if not self.saved.holds(path) or self.exclusions.covers(path):
            return False
        first = self._first_paths.setdefault(id(node), path)
        return first != path and not same_at(self.saved, first, path)

    def visit(self, node: Any, path: str | None, place: Place) -> Later:
        if type(node) in SCALARS:
            return self._value(node, path, place)
        self.objects.append(node)  # which also keeps its id taken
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
        self.frameworks[framework] = None
        if parts := framework.parts(array):
            return self._wrapper(array, parts, framework, path)
        name = unique(path, self._repeats, self._names)
        self._names[name] = None
        if self.leaves_out(name):
            self.tensors.exclude(array, framework, name)
            return constant(array)
        saved = self.saved.tensors.get(name)
        if saved is not None:
            self.saved.use(name)
        return self.tensors.into(array, framework, name, saved, self._keeps_precision)

    def _wrapper(self, array: Any, parts: dict[str, Any], framework: Framework, path: str) -> Later:
        """A tensor subclass is filled through its parts, or encodes plain values in its own way."""
        whole = self.saved.tensors.get(path)
        if whole is None or self.exclusions.covers(path):
            inner = [self.tensor(part, framework, join(path, name)) for name, part in parts.items()]

            def finish() -> None:
                for (name, old), part in zip(parts.items(), inner, strict=True):
                    if (new := part()) is not old:
                        set_attribute(array, name, new)

            return then(array, finish)
        self.saved.use(path)
        if whole.shape != tuple(array.shape):
            self.problem(
                path,
                f"its shape is {tuple(array.shape)} here, but {whole.shape} in the checkpoint.",
            )
        values = self.tensors.decoded(path, whole, framework)
        return then(array, lambda: framework.fill_wrapper(array, values()))

    def _compound(self, node: Any, path: str | None, place: Place) -> Later:
        """Plan for whatever is neither a scalar nor a tensor."""
        raise NotImplementedError

    def state(self, template: Any, path: str | None) -> Later:
        """Plan for a state dict that may have gained entries since its object was new."""
        raise NotImplementedError

    def _value(self, node: Any, path: str | None, place: Place) -> Later:
        """A plain value gives way to what was saved in its place, which may have grown tensors."""
        if self.leaves_out(path):
            return constant(node)
        saved = self.saved.at(path)
        if isinstance(node, tuple) and not node and hasattr(node, "_fields"):
            if saved is ABSENT or saved is None:  # as flat files and Orbax have Optax's EmptyState
                self.saved.use_all(path)
                return constant(node)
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
        if not isinstance(node, REFILLABLE) or self.needs_copy(node, path, place):
            return self.anew(node, saved, path)
        if id(node) in self._refills:
            self.saved.use_all(path)
        else:
            new = self.anew(node, saved, path)
            self._refills[id(node)] = once(lambda: refill(node, new()))
        return self._refills[id(node)]

    def anew(self, old: Any, saved: Any, path: str | None) -> Later:
        """What was saved, with the classes of what it replaces."""
        try:
            retyped(old, saved)  # only to learn whether it can be
        except ValueError as error:
            self.problem(path, f"{error}.")
        new = self.adopt(saved, path, framework_of(old))
        return lambda: retyped(old, new())

    def adopt(self, saved: Any, path: str | None, framework: Framework | None = None) -> Later:
        """A copy of a saved value, with new arrays for its tensors."""
        self.saved.use_all(path)
        made: dict[int, Later] = {}
        if not self.saved.has_tensors(path):
            self.findings.restored.append(path or LONE_VALUE)
        for name in [path or LONE_TENSOR, *self.saved.under(path)]:
            if tensor := self.saved.tensors.get(name):
                self._adopted.append((name, tensor, framework or self._framework, made))
        if type(saved) in SCALARS:
            return constant(saved)

        def array(tensor: Tensor) -> Any:
            return made.get(id(node_of(tensor)), tensor.read)()

        def revive(record: Any) -> Any:
            values = (each.revive(record._type_name, record._args) for each in self.frameworks)
            return next((value for value in values if value is not None), None)

        return lambda: rebuild(saved, array, revive)
