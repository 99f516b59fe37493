"""NumPy views of memory that a framework owns."""

from __future__ import annotations

from typing import Any

from loadstone._dtypes import DType
from loadstone._numpy import Array, np


class _MemoryOwner:
    """The base of the view, through which the owner lives as long as the view does."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def view_of(
    owner: object,
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
) -> Array:
    """A writable array of the carrier dtype. Strides count bytes; none means C order."""
    if 0 in shape:
        return np.empty(shape, dtype.carrier)
    layout = {"typestr": dtype.carrier.str, "shape": shape, "strides": strides}
    return np.asarray(_MemoryOwner(owner, {"version": 3, "data": (address, False), **layout}))


def repeats(array: Array) -> bool:
    """Whether it is broadcast, so that several elements are one place in memory."""
    return any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
