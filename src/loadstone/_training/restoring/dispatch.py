"""Which kind of restoring each live object gets."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._training.restoring import containers, owners
from loadstone._training.restoring.findings import Later, Place, constant, then
from loadstone._training.restoring.walk import Walk
from loadstone._trees import configs, live


class DispatchingWalk(Walk):
    def state(self, template: Any, path: str | None) -> Later:
        return owners.state(self, template, path)

    def _compound(self, node: Any, path: str | None, place: Place) -> Later:
        if configs.is_config(node):
            return self._config(node, path, place)
        generator = live.generator_of(node)
        if generator or live.has_state_dict(node):
            if self._is_planned(node, path):
                return constant(node)
            if generator:
                return owners.generator(self, node, generator, path, place)
            return owners.stateful(self, node, path)
        if path is not None and live.is_plain(node) and not self._is_partly_excluded(node, path):
            return self._value(node, path, place)
        if isinstance(node, Mapping):
            return containers.mapping(self, node, path, place)
        if isinstance(node, live.SEQUENCES):
            return containers.sequence(self, node, path, place)
        if isinstance(node, Tensor):
            self.problem(path, "a lazy Tensor cannot be filled. Pass the live one.")
            return constant(node)
        if not isinstance(node, (*live.NEVER_SEARCHED, enum.Enum)) and live.attributes_of(node):
            if path is None or live.is_kept(node) or self.saved.under(path):
                return containers.instance(self, node, path)
        if path is None:
            self.problem(path, f"this {type(node).__name__} has no state to fill.")
        elif place is Place.GIVEN and not callable(node):
            return self._value(node, path, place)
        return constant(node)

    def _is_planned(self, node: Any, path: str | None) -> bool:
        """An object with its own state is restored by its first path. It cannot be split in two."""
        if id(node) not in self._first_paths:
            if not self.exclusions.covers(path):
                self._first_paths[id(node)] = path
            return False
        if self._differs_from_first(node, path):
            first = self._first_paths[id(node)] or "the state"
            self.findings.conflicts.append(
                f"{quoted(first)} and {quoted(path or '')} are one {type(node).__name__} here, but "
                "differ in the checkpoint."
            )
        self.saved.use_all(path)
        return True

    def _is_partly_excluded(self, node: Any, path: str) -> bool:
        if not self.exclusions.globs or not isinstance(node, (dict, *live.SEQUENCES)):
            return False
        covers = self.exclusions.covers
        return not covers(path) and any(map(covers, self.saved.under(path)))

    def _config(self, node: Any, path: str | None, place: Place) -> Later:
        current = configs.values_of(node)
        values = self.visit(current, path, place)
        return then(node, lambda: configs.update(node, values()))
