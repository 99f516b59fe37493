"""JAX."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Iterable
from math import prod
from typing import Any

import jax

from loadstone._dtypes import DTYPES, DType
from loadstone._errors import MismatchError, UsageError
from loadstone._frameworks import RANDOM_KEY, Framework, LocalShards, Piece, Shard
from loadstone._numpy import Array, np

_MISSING = ("complex32", "float6_e2m3fn", "float6_e3m2fn")


class _Jax(Framework):
    name = "jax"
    alignment = 64
    mutable = False
    narrowing = "Set JAX_ENABLE_X64=1 to keep 64 bits"

    def check_device(self, device: Any) -> None:
        _place(device)

    def is_host(self, device: Any) -> bool:
        return all(member.platform == "cpu" for member in _sharding(device).device_set)

    def refuses(self, shape: tuple[int, ...], dtype: DType) -> str | None:
        known = dtype.name not in _MISSING and hasattr(jax.numpy, dtype.name)
        return None if known else f"jax has no {dtype.name}"

    def holds_as(self, dtype: DType) -> DType:
        if dtype.itemsize < 8:
            return dtype
        return DTYPES[jax.dtypes.canonicalize_dtype(dtype.numpy).name]

    def from_numpy(self, array: Array, dtype: DType, device: Any) -> Any:
        return jax.device_put(array.view(dtype.numpy), _place(device))

    def upload(
        self, shape: tuple[int, ...], dtype: DType, device: Any, pieces: Iterable[Piece]
    ) -> Any:
        array = None
        for index, values in pieces:
            # JAX may keep what it is given, and the caller is about to use that memory again.
            own = values.copy()
            if own.shape == shape:
                array = self.from_numpy(own, dtype, device)
            else:
                if array is None:
                    array = jax.numpy.zeros(shape, dtype.numpy, device=_place(device))
                corner = [part.start for part in index[:-1]]
                array = _updater(array.sharding)(array, own.view(dtype.numpy), corner)
            array.block_until_ready()
        if array is None:
            return self.from_numpy(np.empty(shape, dtype.carrier), dtype, device)
        return array

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if isinstance(array, jax.core.Tracer):
            raise MismatchError("a traced array has no values. Save it outside jax.jit.")
        if array.is_deleted():
            raise MismatchError("the array was deleted or donated. Save the one that replaced it.")
        if _is_key(array):
            return self.describe(jax.random.key_data(array))
        if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
            raise MismatchError("its devices hold partial sums. Reshard it to reduce them first.")
        if array.dtype.name not in DTYPES:
            raise MismatchError(f"{array.dtype} cannot be stored. Cast it to another dtype.")
        return tuple(array.shape), DTYPES[array.dtype.name]

    def is_sharded(self, array: Any) -> bool:
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            return False
        return not array.is_fully_addressable and not array.is_fully_replicated

    def local_shards(self, array: Any) -> LocalShards:
        (shape, dtype), data = self.describe(array), self.hold(array)
        shards = [
            Shard(tuple(part.start or 0 for part in shard.index), shard.data, shard.replica_id)
            for shard in data.addressable_shards
        ]
        held = prod(data.sharding.shard_shape(shape)) * len(data.sharding.device_set)
        replicas = held // prod(shape) if held else 1
        spans_job = len(data.sharding.device_set) == jax.device_count()
        return LocalShards(shape, dtype, shards, replicas, id(array), spans_job)

    def shard_places(self, array: Any) -> list[tuple[tuple[range, ...], Any]] | None:
        if array.is_fully_addressable:
            return None
        data = self.hold(array)
        indexes = data.sharding.addressable_devices_indices_map(data.shape)
        return [
            (tuple(range(size)[part] for size, part in zip(data.shape, index, strict=True)), device)
            for device, index in indexes.items()
        ]

    def from_shards(self, like: Any, shards: list[Any]) -> Any:
        data = self.hold(like)
        dtype = shards[0].dtype if shards else data.dtype
        return jax.make_array_from_single_device_arrays(
            data.shape, data.sharding, shards, dtype=dtype
        )

    def encoding(self, array: Any) -> str | None:
        return f"{RANDOM_KEY}{jax.random.key_impl(array)}" if _is_key(array) else None

    def decoded(self, array: Any, encoding: str | None) -> Any:
        if not encoding or not encoding.startswith(RANDOM_KEY):
            return array
        try:
            return jax.random.wrap_key_data(array, impl=encoding.removeprefix(RANDOM_KEY))
        except (ValueError, TypeError) as error:
            raise MismatchError(f"jax cannot make a random key of it: {error}") from error

    def replacement(self, new: Any, old: Any) -> Any:
        if not _is_key(old) and old.weak_type and new.dtype == old.dtype:
            # A weak array takes the dtype of what it meets, so a strong one would change the run.
            convert = jax.lax.convert_element_type_p.bind
            return convert(new, new_dtype=new.dtype, weak_type=True, sharding=None)
        return super().replacement(new, old)

    def device_of(self, array: Any) -> Any:
        data = self.hold(array)
        return data.sharding if data.committed else None

    def hold(self, array: Any) -> Any:
        return jax.random.key_data(array) if _is_key(array) else array

    def to_numpy(self, array: Any, index: tuple[Any, ...]) -> Array:
        """From the shards: slicing the whole is an error on a mesh with explicit axes."""
        array = self.hold(array)
        shards = array.addressable_shards
        if array.is_fully_replicated:
            return self._shard_part(shards[0].data, index)
        wanted = [range(size)[part] for size, part in zip(array.shape, index, strict=False)]
        out = np.empty([len(span) for span in wanted], DTYPES[array.dtype.name].carrier)
        for shard in shards:
            held = [range(size)[part] for size, part in zip(array.shape, shard.index, strict=True)]
            overlaps = list(map(_overlap, wanted, held))
            if shard.replica_id == 0 and all(overlaps):
                in_out, in_shard = zip(*filter(None, overlaps), strict=True)
                out[in_out] = self._shard_part(shard.data, in_shard)
        return out

    def _shard_part(self, data: Any, index: tuple[Any, ...]) -> Array:
        carrier = DTYPES[data.dtype.name].carrier
        if self.is_host(data.sharding):
            part: Array = np.asarray(data).view(carrier)[index]
            return part
        # JAX keeps the host copy that it makes for as long as the array, so that must be a new one.
        with jax.set_mesh(None) if hasattr(jax, "set_mesh") else contextlib.nullcontext():
            return np.asarray(data[index].copy()).view(carrier)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _overlap(wanted: range, held: range) -> tuple[slice, slice] | None:
    """Where the indexes that both have are among the wanted ones, and among the held ones."""
    rising = wanted if wanted.step > 0 else wanted[::-1]
    first, end = bisect.bisect_left(rising, held.start), bisect.bisect_left(rising, held.stop)
    if first == end:
        return None
    common = rising[first:end]
    in_held = slice(common[0] - held.start, common[-1] - held.start + 1, common.step)
    if wanted.step > 0:
        return slice(first, end), in_held
    return slice(-1 - first, -1 - end, -1), in_held


def _place(device: Any) -> Any:
    """What `jax.device_put` takes, also from a name such as "gpu:1"."""
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    platform, _, number = str(device).lower().partition(":")
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"jax cannot use the device {device!r}: {reason}") from error


def _sharding(device: Any) -> Any:
    place = _place(device or jax.config.jax_default_device) or jax.local_devices()[0]
    return jax.sharding.SingleDeviceSharding(place) if isinstance(place, jax.Device) else place


@functools.lru_cache(maxsize=16)
def _updater(sharding: Any) -> Any:
    """Donating the array lets the update happen in its own memory."""
    return jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0, out_shardings=sharding)


ADAPTER = _Jax()
