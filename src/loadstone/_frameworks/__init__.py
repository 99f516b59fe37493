"""One small adapter for each framework, imported only when the caller brings or asks for it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from loadstone._dtypes import DType
from loadstone._errors import MismatchError, UsageError
from loadstone._numpy import Array

_ARRAY_TYPES = {
    "numpy": "ndarray",
    "torch": "Tensor",
    "jax": "Array",
    "tinygrad": "Tensor",
    "paddle": "Tensor",
}
FRAMEWORKS = tuple(_ARRAY_TYPES)

RANDOM_KEY = "jax-key:"
"""How the encoding of a typed JAX key's data starts. The name of its algorithm follows."""

Piece = tuple[tuple[Any, ...], Array]
"""An index, which is a slice for each axis and then an ellipsis, and the values that go there."""

Wait = Callable[[], None]
"""Returns once a device has done some work that was queued for it."""


class Shard(NamedTuple):
    origin: tuple[int, ...]
    """The index of its first element in the whole."""
    array: Any
    replica: int
    """Which of the copies of these values it is."""


class LocalShards(NamedTuple):
    """What this process holds of an array that is spread over several."""

    shape: tuple[int, ...]
    dtype: DType
    shards: list[Shard]
    replicas: int
    identity: Hashable
    spans_job: bool
    """If not, the ranks outside its mesh may hold a copy that it knows nothing of."""


class Framework:
    """Moves values between a framework's arrays and NumPy arrays of their carrier dtype.

    Only `to_numpy` is called from other threads than the caller's.
    """

    name: str
    alignment = 1
    """What the address of an array for `from_numpy` must be a multiple of."""
    mutable = True
    """Whether `assign` can change an array."""
    narrowing = ""
    """How to avoid what `holds_as` does."""

    def check_device(self, device: Any) -> None:
        """Raise if arrays cannot be sent there."""

    def is_host(self, device: Any) -> bool:
        """Whether arrays on that device, or the default one for None, are in host memory."""
        return True

    def refuses(self, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Why the framework cannot hold such a tensor, if it cannot."""
        return None

    def holds_as(self, dtype: DType) -> DType:
        """The dtype that the framework would silently put in the place of this one."""
        return dtype

    def from_numpy(self, array: Array, dtype: DType, device: Any) -> Any:
        """Take over a C-contiguous array for a host device, with no copy if that can be."""
        raise NotImplementedError

    def staging(self, size: int, device: Any) -> Array | None:
        """Pinned bytes, from which the device copies fastest, where there is such a thing."""
        return None

    def fence(self, device: Any) -> Wait | None:
        """What waits for the copies that `assign` has begun, on a device where they outlast it."""
        return None

    def can_download(self, array: Any) -> bool:
        """Whether `downloading` takes the array."""
        return False

    def downloading(self, pairs: Sequence[tuple[Any, Array]]) -> AbstractContextManager[None]:
        """Copy arrays into C-contiguous host memory, which has their values once this is left."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Any) -> Any:
        raise NotImplementedError

    def upload(
        self, shape: tuple[int, ...], dtype: DType, device: Any, pieces: Iterable[Piece]
    ) -> Any:
        """A new array on the device. Each piece is valid only until the next is taken."""
        array = self.empty(shape, dtype, device)
        for index, values in pieces:
            self.assign(array, values, index)
        return array

    def revive(self, type_name: str, args: tuple[Any, ...]) -> Any | None:
        """The framework's own value for a pickled constant, such as a dtype."""
        return None

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        """The shape and dtype. Raises MismatchError if the array cannot be stored."""
        raise NotImplementedError

    def is_sharded(self, array: Any) -> bool:
        """Whether the array is spread over the processes of a job."""
        return False

    def local_shards(self, array: Any) -> LocalShards:
        """For an array that `is_sharded`."""
        raise NotImplementedError

    def shard_places(self, array: Any) -> list[tuple[tuple[range, ...], Any]] | None:
        """The box and the device of each part, if a new array like this one is made in parts."""
        return None

    def from_shards(self, like: Any, shards: list[Any]) -> Any:
        """From an array for each of its `shard_places`."""
        raise NotImplementedError

    def encoding(self, array: Any) -> str | None:
        """How the array holds its values, if `to_numpy` has to expand them."""
        return None

    def decoded(self, array: Any, encoding: str | None) -> Any:
        """The framework's own form of values that were stored with that encoding, if it has one."""
        return array

    def parts(self, array: Any) -> dict[str, Any]:
        """By attribute, the arrays that this one only wraps. Empty if it has values of its own."""
        return {}

    def fill_wrapper(self, array: Any, values: Any) -> None:
        """Have an array that has `parts` encode plain values, in its own way."""
        raise NotImplementedError

    def identity(self, array: Any) -> Hashable:
        """Equal for arrays that are the very same values in the same memory."""
        return id(array)

    def device_of(self, array: Any) -> Any:
        """What to pass as the device for another array to be where this one is."""
        return None

    def hold(self, array: Any) -> Any:
        """What to give `to_numpy`, after any work that only the caller's thread may do."""
        return array

    def to_numpy(self, array: Any, index: tuple[Any, ...]) -> Array:
        """A part of the array, as a view where the framework allows. Called from any thread."""
        raise NotImplementedError

    def keeps_place(self, array: Any) -> bool:
        """Whether restoring fills this array, instead of putting another in its place."""
        return self.mutable

    def require_fillable(self, array: Any) -> None:
        """Raise MismatchError if an array that keeps its place cannot take values as it is."""
        if encoding := self.encoding(array):
            raise MismatchError(f"it is {encoding}, and cannot be filled. Make it dense.")

    def replacement(self, new: Any, old: Any) -> Any:
        """A new plain array, in the form of the one whose place it takes."""
        return self.decoded(new, self.encoding(old))

    def writable(self, array: Any) -> Array | None:
        """The array's own memory, in the carrier dtype and with any strides, if it can be had."""
        return None

    def assign(self, array: Any, values: Array, index: tuple[Any, ...]) -> None:
        """Copy C-contiguous values into a part of the array. Past a `fence` they are free."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return get_framework, (self.name,)


@functools.cache
def _adapter(name: str) -> Framework:
    adapter: Framework = importlib.import_module(f"{__name__}.{name}").ADAPTER
    return adapter


def get_framework(name: str, device: Any = None) -> Framework:
    if name not in FRAMEWORKS:
        raise UsageError(f"{name!r} is not a framework. Use one of: {', '.join(FRAMEWORKS)}.")
    try:
        adapter = _adapter(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"framework={name!r} needs {name}, which is not installed. Install it, or use "
            "framework='numpy'.",
            name=name,
        ) from error
    if device is not None:
        adapter.check_device(device)
    return adapter


def framework_of(value: object) -> Framework | None:
    """The adapter for an array. A framework that is not imported can have made none."""
    for name, kind in _ARRAY_TYPES.items():
        # Looked up here so that an adapter is imported only when one of its arrays turns up.
        found = getattr(sys.modules.get(name), kind, None)
        if isinstance(found, type) and isinstance(value, found):
            return _adapter(name)
    return None
