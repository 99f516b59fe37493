"""Comparing plain values, whichever way a format has had to spell them."""

from __future__ import annotations

import enum
import math
from collections import deque
from typing import Any

from loadstone._trees.opaque import Opaque, brief, lone_value
from loadstone._trees.standard import standard_value
from loadstone._trees.values import enum_value, is_path, is_time

_EMPTY = (dict, list, tuple, deque)


def same_value(a: Any, b: Any, rtol: float, atol: float) -> bool:
    """Floats have the tolerance that tensors do."""
    a, b = _plain(a), _plain(b)
    if isinstance(a, float) or isinstance(b, float):
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            return False
        if a == b or (a != a and b != b):
            return True
        try:
            return math.isfinite(a - b) and abs(a - b) <= atol + rtol * abs(b)
        except OverflowError:  # an integer that no float can hold
            return False
    return bool(a == b)


def _plain(value: Any) -> Any:
    """As a conversion would write it, so that converting makes no difference."""
    if type(value) is Opaque:
        if (known := standard_value(value)) is not None:
            return str(known)
        wrapped = lone_value(value)
        if wrapped is not NotImplemented:
            return wrapped
        return brief(value) if not value._called else ()
    if isinstance(value, enum.Enum):
        return enum_value(value)
    if is_path(value) or is_time(value):
        return str(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return () if isinstance(value, _EMPTY) and not value else value
