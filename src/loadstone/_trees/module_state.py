"""A module's state dict that also carries the tensors which `load_state_dict` would not take.

In a PyTorch file those are attributes of the OrderedDict, and so keep their names. On the way to a
file they are its last items, and it has a list of their keys.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from loadstone._tensors.tensor import Tensor
from loadstone._trees.opaque import Opaque, attributes

_KEYS = "_other_keys"


def add_others(state: OrderedDict[Any, Any], others: Mapping[str, Any]) -> None:
    if others:
        state.update(others)
        setattr(state, _KEYS, tuple(others))


def other_keys(state: Any) -> tuple[str, ...]:
    return vars(state).get(_KEYS, ()) if type(state) is OrderedDict else ()


def stored_parts(record: Opaque) -> tuple[dict[Any, Any], dict[str, Any]] | None:
    """The state and the other tensors, if the record is such a dict from a file."""
    others = attributes(record)
    if record._type_name != "collections.OrderedDict" or record._items is None or not others:
        return None
    hides_method = any(type(name) is not str or hasattr(OrderedDict, name) for name in others)
    values = (*record._items.values(), *others.values())
    if hides_method or not all(isinstance(value, Tensor) for value in values):
        return None
    return record._items, others
