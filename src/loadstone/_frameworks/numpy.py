"""NumPy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._errors import MismatchError, UsageError
from loadstone._frameworks import Framework
from loadstone._frameworks.memory import repeats
from loadstone._numpy import Array, np


class _NumPy(Framework):
    name = "numpy"

    def check_device(self, device: Any) -> None:
        if str(device).lower() != "cpu":
            raise UsageError(f"NumPy has no device {device!r}. Name a framework that has.")

    def from_numpy(self, array: Array, dtype: DType, device: Any) -> Any:
        return array if dtype.builtin else array.view(dtype.numpy)

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if array.dtype.name not in DTYPES or hasattr(array, "mask"):
            what = "a masked array" if hasattr(array, "mask") else f"an array of {array.dtype}"
            raise MismatchError(f"{what} is not a tensor. Convert it to a plain numeric array.")
        return array.shape, DTYPES[array.dtype.name]

    def identity(self, array: Any) -> Hashable:
        if not array.size:
            return id(array)
        return array.ctypes.data, array.shape, array.strides, array.dtype

    def to_numpy(self, array: Any, index: tuple[Any, ...]) -> Array:
        part: Array = np.asarray(array)[index]
        if not part.dtype.isnative:
            part = part.astype(part.dtype.newbyteorder("="))
        return part.view(DTYPES[part.dtype.name].carrier)

    def keeps_place(self, array: Any) -> bool:
        return bool(array.flags.writeable) and not repeats(array)

    def writable(self, array: Any) -> Array | None:
        if not array.flags.writeable or not array.dtype.isnative or repeats(array):
            return None
        return np.asarray(array).view(DTYPES[array.dtype.name].carrier)

    def assign(self, array: Any, values: Array, index: tuple[Any, ...]) -> None:
        if not array.flags.writeable or repeats(array):
            raise MismatchError("a read-only or broadcast array cannot be filled. Copy it first.")
        np.asarray(array)[index] = values.view(DTYPES[array.dtype.name].numpy)


ADAPTER = _NumPy()
