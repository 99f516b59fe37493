"""Mappings, sequences and plain objects, which are restored part by part."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from loadstone._training.restoring.findings import Later, Place
from loadstone._training.restoring.values import refill, set_attribute
from loadstone._training.restoring.walk import Walk
from loadstone._trees import live
from loadstone._trees.naming import join
from loadstone._trees.values import fields_of


def mapping(walk: Walk, node: Mapping[Any, Any], path: str | None, place: Place) -> Later:
    is_copied = walk.needs_copy(node, path, place)
    before = dict(node.items())
    parts = {key: walk.visit(value, join(path, key), place) for key, value in before.items()}

    def finish() -> Any:
        values = {key: part() for key, part in parts.items()}
        changed = {key: value for key, value in values.items() if value is not before[key]}
        if place is Place.STATE:
            target: Any = copy.copy(node) if isinstance(node, dict) else dict(node)
        elif isinstance(node, MutableMapping):
            target = copy.copy(node) if is_copied else node
        else:
            return type(node)(values) if changed else node  # type: ignore[call-arg]
        for key, value in (values if is_copied else changed).items():
            target[key] = value
        return target

    return finish


def sequence(walk: Walk, node: Any, path: str | None, place: Place) -> Later:
    is_copied = not isinstance(node, tuple) and walk.needs_copy(node, path, place)
    before = list(node)
    with walk.keeping_precision(type(node).__module__.startswith("optax.")):
        parts = [
            walk.visit(value, join(path, key), place)
            for key, value in zip(_keys(walk, node, path), before, strict=True)
        ]

    def finish() -> Any:
        values = [part() for part in parts]
        if is_copied:
            return refill(copy.copy(node), values)
        if all(new is old for new, old in zip(values, before, strict=True)):
            return node
        if isinstance(node, tuple):
            return getattr(node, "_make", type(node))(values)
        return refill(node, values)

    return finish


def _keys(walk: Walk, node: Any, path: str | None) -> Any:
    """A named tuple goes by its fields, unless it was saved as a plain tuple."""
    fields, indexes = fields_of(node), range(len(node))
    if fields and not any(walk.saved.holds(join(path, field)) for field in fields):
        if any(walk.saved.holds(join(path, index)) for index in indexes):
            for field, index in zip(fields, indexes, strict=True):
                if walk.exclusions.covers(join(path, field)):
                    walk.exclusions.add(join(path, index))
            return indexes
    return fields or indexes


def instance(walk: Walk, node: Any, path: str | None) -> Later:
    is_copied = walk.needs_copy(node, path, Place.ATTRIBUTE)
    before = live.attributes_of(node)
    if type(before.get("device")) in (str, tuple):  # where it runs now is not its state
        del before["device"]
        walk.saved.use_all(join(path, "device"))
    parts = {k: walk.visit(v, join(path, k), Place.ATTRIBUTE) for k, v in before.items()}

    def finish() -> Any:
        target = copy.copy(node) if is_copied else node
        for name, part in parts.items():
            if (value := part()) is not before[name] or is_copied:
                set_attribute(target, name, value)
        return target

    return finish
