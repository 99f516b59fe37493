"""PyTorch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from loadstone._codecs.bits import unpack
from loadstone._dtypes import DTYPES, FLOAT32, DType
from loadstone._errors import MismatchError, UsageError
from loadstone._frameworks import (
    Framework,
    LocalShards,
    Shard,
    Wait,
    torch_distributed,
    torch_streams,
)
from loadstone._frameworks.memory import repeats
from loadstone._numpy import Array

_TORCH = {
    name: vars(torch)[name] for name in DTYPES if isinstance(vars(torch).get(name), torch.dtype)
}
for _placeholder in ("int2", "int4", "uint2", "uint4"):  # names without any operations
    _TORCH.pop(_placeholder, None)
_OURS = {value: DTYPES[name] for name, value in _TORCH.items()}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_FLOAT4, _PAIRS = DTYPES["float4_e2m1fn"], vars(torch).get("float4_e2m1fn_x2")

_TRACING_DEVICES = ("lazy", "xla")  # their tensors are nodes of a graph, and have no address


class _Torch(Framework):
    name = "torch"

    def check_device(self, device: Any) -> None:
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"torch cannot use the device {device!r}: {reason}") from error

    def is_host(self, device: Any) -> bool:
        return device is None or bool(torch.device(device).type == "cpu")

    def refuses(self, shape: tuple[int, ...], dtype: DType) -> str | None:
        if dtype is _FLOAT4 and _PAIRS:
            return None if shape and shape[-1] % 2 == 0 else "torch holds 4-bit floats in pairs"
        return None if dtype.name in _TORCH else f"torch has no {dtype.name}"

    def from_numpy(self, array: Array, dtype: DType, device: Any) -> Any:
        if dtype.builtin:
            tensor = torch.from_numpy(array)
        elif dtype is _FLOAT4:
            tensor = torch.from_numpy(array[..., ::2] & 15 | array[..., 1::2] << 4).view(_PAIRS)
        else:
            tensor = torch.from_numpy(array).view(_TORCH[dtype.name])
        return tensor

    def staging(self, size: int, device: Any) -> Array | None:
        return torch_streams.pinned(size) if torch_streams.runtime_of(device) else None

    def fence(self, device: Any) -> Wait | None:
        return torch_streams.fence(device)

    def can_download(self, array: Any) -> bool:
        if array.dtype not in _OURS or not torch_streams.runtime_of(array.device):
            return False
        return bool(array.numel()) and not self.encoding(array)

    def downloading(self, pairs: Sequence[tuple[Any, Array]]) -> AbstractContextManager[None]:
        sources = [array.detach().as_subclass(torch.Tensor) for array, _ in pairs]
        targets = [self.from_numpy(out, _OURS[array.dtype], None) for array, out in pairs]
        return torch_streams.downloading(list(zip(sources, targets, strict=True)))

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Any) -> Any:
        if dtype is _FLOAT4:
            return torch.empty((*shape[:-1], shape[-1] // 2), dtype=_PAIRS, device=device)
        return torch.empty(shape, dtype=_TORCH[dtype.name], device=device)

    def revive(self, type_name: str, args: tuple[Any, ...]) -> Any | None:
        module, _, name = type_name.partition(".")
        value: Any = vars(torch).get(name) if module == "torch" else None
        if isinstance(value, torch.dtype | torch.layout | torch.qscheme):
            return value
        if value is torch.device and args and all(type(arg) in (str, int) for arg in args):
            try:
                return torch.device(*args)
            except (RuntimeError, TypeError, ValueError):
                return None
        return None

    def describe(self, array: Any) -> tuple[tuple[int, ...], DType]:
        if array.is_meta:
            raise MismatchError("a meta tensor has no values. Leave it out, or materialise it.")
        if torch.nn.parameter.is_lazy(array):
            raise MismatchError("it is not initialised yet. Run the model once first.")
        if array.is_nested or _is_wrapper(array):
            raise MismatchError(
                f"a {'nested tensor' if array.is_nested else type(array).__name__} is not one "
                "block of values. Save its parts, or its full tensor."
            )
        if _is_freed(array):
            raise MismatchError(
                "its storage was freed, as FSDP does between steps, so it has no values. Use the "
                "model's state_dict(), or leave it out."
            )
        shape = tuple(array.shape)
        if array.is_quantized:
            return shape, FLOAT32
        if array.dtype is _PAIRS and shape:
            return (*shape[:-1], 2 * shape[-1]), _FLOAT4
        if array.dtype not in _OURS:
            raise MismatchError(f"{array.dtype} cannot be stored. View it as an integer dtype.")
        return shape, _OURS[array.dtype]

    def is_sharded(self, array: Any) -> bool:
        return torch_distributed.is_distributed(array)

    def local_shards(self, array: Any) -> LocalShards:
        local, held = torch_distributed.local_part(array)
        replica, replicas = torch_distributed.replica_of(array)
        shards = [
            Shard(origin, local[index], replica)
            for origin, index in torch_distributed.tiles_of(held)
        ]
        # An empty part has no address to tell it by.
        identity = self.identity(local) if local.numel() else id(array)
        spans_job = array.device_mesh.size() == torch.distributed.get_world_size()
        shape, dtype = tuple(array.shape), self.describe(local)[1]
        return LocalShards(shape, dtype, shards, replicas, identity, spans_job)

    def encoding(self, array: Any) -> str | None:
        if array.is_quantized:
            return str(array.dtype).removeprefix("torch.")
        if array.layout is torch.strided:
            return None
        return str(array.layout).removeprefix("torch.").replace("_", "-")

    def parts(self, array: Any) -> dict[str, Any]:
        if not _is_wrapper(array) or array.is_nested or torch_distributed.is_distributed(array):
            return {}
        if hasattr(array, "__tensor_flatten__"):
            return {name: getattr(array, name) for name in array.__tensor_flatten__()[0]}
        return {name: part for name, part in vars(array).items() if isinstance(part, torch.Tensor)}

    def fill_wrapper(self, array: Any, values: Any) -> None:
        with torch.no_grad():
            array.copy_(values.to(array.device))

    def identity(self, array: Any) -> Hashable:
        if self.encoding(array) or not array.numel() or not _address(array):
            return id(array)
        place = array.device, array.data_ptr(), array.shape, array.stride()
        return place, array.dtype, array.is_conj(), array.is_neg()

    def device_of(self, array: Any) -> Any:
        return array.device

    def hold(self, array: Any) -> Any:
        if array.device.type in _TRACING_DEVICES:
            # A graph must be run by the thread that traced it, and once, not for each piece.
            return array.detach().cpu()
        if wait := torch_streams.fence(array.device):
            wait()  # other threads copy on the default stream, which does not wait for this one's
        return array

    def to_numpy(self, array: Any, index: tuple[Any, ...]) -> Array:
        tensor = array.detach()
        if tensor.dtype is _PAIRS:
            pairs = tensor.view(torch.uint8)[index[:-2]].cpu().numpy()
            values = unpack(pairs, 4)
            return values[..., index[-2]]
        if self.encoding(tensor):
            tensor = _expand(tensor, index)
        else:
            tensor = tensor.as_subclass(torch.Tensor)[index]
        return _view(tensor.cpu().resolve_conj().resolve_neg())

    def keeps_place(self, array: Any) -> bool:
        return torch.nn.parameter.is_lazy(array) or array.layout in (torch.strided, torch.jagged)

    def require_fillable(self, array: Any) -> None:
        if torch.nn.parameter.is_lazy(array):
            raise MismatchError("it is not initialised yet. Run the model once first.")
        if array.is_meta:
            raise MismatchError("it is on the meta device. Call to_empty(device=...) on it first.")
        if array.is_quantized:
            raise MismatchError("it is quantized. Restore the model first, and quantize it after.")
        if not array.is_nested and _is_broadcast(array):
            raise MismatchError("it is broadcast, and cannot be filled. Make it contiguous.")

    def replacement(self, new: Any, old: Any) -> Any:
        if not str(old.layout).startswith("torch.sparse"):
            return new
        blocks = old.values().shape[1:3] if "sparse_bs" in str(old.layout) else None
        return new.to_sparse(layout=old.layout, blocksize=blocks, dense_dim=old.dense_dim())

    def writable(self, array: Any) -> Array | None:
        plain = array.dtype in _OURS and not (array.is_conj() or array.is_neg())
        if not plain or array.device.type != "cpu" or self.encoding(array):
            return None
        view = _view(array.detach().as_subclass(torch.Tensor))
        if repeats(view):
            return None
        if not array.is_inference():  # autograd must learn that what it saved is out of date
            torch.autograd.graph.increment_version(array)
        return view

    def assign(self, array: Any, values: Array, index: tuple[Any, ...]) -> None:
        if self.encoding(array) or _is_broadcast(array):
            raise MismatchError(
                "a quantized, sparse or broadcast tensor cannot be filled. Make it a plain one."
            )
        with torch.inference_mode(array.is_inference()), torch.no_grad():
            target = array if array.device.type in _TRACING_DEVICES else array.detach()
            if target.dtype is _PAIRS:
                last = index[-2]
                index = (*index[:-2], slice(last.start // 2, last.stop // 2))
                part = self.from_numpy(values, _FLOAT4, None).view(torch.uint8)
                target.view(torch.uint8)[index].copy_(part)
            else:
                part = self.from_numpy(values, _OURS[target.dtype], None)
                has_fence = torch_streams.runtime_of(target.device) is not None
                target[index].copy_(part, non_blocking=has_fence)


def _is_broadcast(tensor: Any) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and not step for size, step in steps)


def _is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that keeps its values elsewhere than in its own storage."""
    if hasattr(tensor, "__tensor_flatten__"):
        return True
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and bool(tensor.numel()) and not _address(tensor)


def _address(tensor: Any) -> int:
    """Where its storage starts, or 0 if it has none that could tell it from another tensor."""
    if tensor.device.type in _TRACING_DEVICES:
        return 0
    try:
        storage = tensor.untyped_storage()
        return 0 if storage.device.type == "meta" else int(storage.data_ptr())
    except RuntimeError:
        return 0


def _is_freed(tensor: Any) -> bool:
    """Whether the storage ends before the last element does. torch would read past it."""
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return False
    if tensor.device.type in _TRACING_DEVICES:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in steps)
    return bool(tensor.untyped_storage().nbytes() < (last + 1) * tensor.element_size())


def _view(tensor: Any) -> Array:
    """The memory of a plain tensor on the CPU."""
    dtype = _OURS[tensor.dtype]
    if not dtype.builtin:
        tensor = tensor.view(_SIGNED[dtype.itemsize])
    array: Array = tensor.numpy().view(dtype.carrier)
    return array


def _expand(tensor: Any, index: tuple[Any, ...]) -> Any:
    """A part of a quantized or sparse tensor, made dense a band of rows at a time."""
    if not tensor.ndim:
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    rows = torch.arange(*index[0].indices(len(tensor)), device=tensor.device)
    if not tensor.is_quantized:
        band = tensor.to_sparse_coo().index_select(0, rows).to_dense()
    elif tensor.qscheme() is torch.per_tensor_affine and "x" not in str(tensor.dtype):
        band = tensor[index[0]].dequantize()
    else:  # torch cannot slice per-channel or packed tensors
        band = tensor.dequantize()[rows]
    return band[(slice(None), *index[1:])]


ADAPTER = _Torch()
