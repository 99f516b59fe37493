"""Telling apart the caller's live objects: what has state, and how to get and set it."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loadstone._frameworks import framework_of
from loadstone._tensors.tensor import Tensor
from loadstone._trees.configs import is_config
from loadstone._trees.naming import SCALARS
from loadstone._trees.plain import is_plain_array, is_plain_value
from loadstone._trees.values import is_instance


class Stateless:
    """Marks a class of ours whose arrays are not the state of an object that holds it."""


NEVER_SEARCHED = (type, types.ModuleType, types.FunctionType, types.MethodType, Stateless)
SEQUENCES = (list, tuple, deque)


class Generator(NamedTuple):
    """A source of random numbers, whichever library it is from."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    rehearse: Callable[[Any], object]
    """Sets the state of a spare one, to learn whether it fits."""


def generator_of(node: Any) -> Generator | None:
    """The modules `random` and `numpy.random` stand for their global generators."""
    random, numpy, torch = map(sys.modules.get, ("random", "numpy.random", "torch"))
    if random and (node is random or isinstance(node, random.Random)):
        if not isinstance(node, random.SystemRandom):
            spare = random.Random if node is random else lambda: copy.copy(node)
            return Generator(node.getstate, node.setstate, lambda state: spare().setstate(state))
    if torch and isinstance(node, torch.Generator):
        make = torch.Generator
        return Generator(
            node.get_state,
            lambda state: node.set_state(torch.as_tensor(state)),
            lambda state: make(node.device).set_state(torch.as_tensor(state)),
        )
    if numpy and (node is numpy or isinstance(node, numpy.RandomState)):
        legacy = numpy.set_state.__self__ if node is numpy else node
        return Generator(
            lambda: legacy.get_state(legacy=False),
            legacy.set_state,
            lambda state: copy.deepcopy(legacy).set_state(state),
        )
    if numpy and isinstance(node, numpy.Generator | numpy.BitGenerator):
        bits = getattr(node, "bit_generator", node)
        return Generator(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda state: setattr(copy.deepcopy(bits), "state", state),
        )
    return None


def has_state_dict(node: Any) -> bool:
    if isinstance(node, NEVER_SEARCHED):
        return False
    # Some dicts answer to any attribute, or make an item of it.
    owner = type(node) if isinstance(node, Mapping) else node
    return callable(getattr(owner, "state_dict", None))


def is_data(node: Any) -> bool:
    """Whether the object is nothing but its attributes."""
    import argparse

    if isinstance(node, argparse.Namespace | types.SimpleNamespace):
        return True
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def attributes_of(node: Any) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    found = dict(getattr(node, "__dict__", {}))
    for kind in type(node).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):
                    if not name.startswith("__") and hasattr(node, name):
                        found[name] = getattr(node, name)
    return found


def is_plain(root: Any) -> bool:
    """Whether this is only numbers, text, paths, dates, enums and containers of them."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if type(node) in SCALARS or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, dict) and not has_state_dict(node):
            pending += [*node, *node.values()]
        elif isinstance(node, (*SEQUENCES, set, frozenset)) and not has_state_dict(node):
            pending += node
        elif not (type(node) is bytearray or is_plain_value(node) or is_plain_array(node)):
            return False
    return True


def holds_state(root: Any) -> bool:
    """Whether a tensor, a generator or an object with `state_dict()` can be reached."""
    seen: dict[int, Any] = {}  # with the node, to keep its id taken
    pending = [root]
    while pending:
        node = pending.pop()
        if type(node) in SCALARS or id(node) in seen or isinstance(node, NEVER_SEARCHED):
            continue
        if isinstance(node, enum.Enum) or is_config(node):
            continue
        if isinstance(node, Tensor) or framework_of(node):
            return True
        if has_state_dict(node) or generator_of(node):
            return True
        seen[id(node)] = node
        if isinstance(node, Mapping):
            pending += node.values()
        elif isinstance(node, SEQUENCES):
            pending += node
        elif not is_instance(node, "logging", "Logger"):  # it leads to every handler there is
            pending += attributes_of(node).values()
    return False


def is_kept(node: Any) -> bool:
    """Whether something inside an object is its state, as its functions and files are not."""
    return is_plain(node) or is_data(node) or is_config(node) or holds_state(node)
