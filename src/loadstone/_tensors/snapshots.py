"""Copies of live tensors, to be written while the originals go on changing."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._engine.buffers import allocate
from loadstone._engine.node import Constant, Node
from loadstone._engine.sweep import Named, read_into
from loadstone._frameworks import Framework
from loadstone._numpy import Array
from loadstone._tensors.resident import Resident
from loadstone._tensors.sharded import Sharded
from loadstone._tensors.tensor import Tensor, derive, name_of, node_of

_SMALLEST_SLAB = 2 << 20
_SLAB_SHARE = 16  # a new slab is at least this share of all so far, which bounds what is left over
_ALIGNMENT = 64


class _Copy(Constant):
    __slots__ = ()

    def may_change(self) -> bool:
        return True  # the next snapshot takes over its memory


class _PinnedMemory:
    """torch rounds each allocation up to a power of two, so tensors share slabs of such sizes."""

    def __init__(self) -> None:
        self._free: list[Array] = []
        self._total = 0

    def allocate(self, node: Resident) -> Array:
        size, framework = node.nbytes + -node.nbytes % _ALIGNMENT, node.framework
        place = next((i for i, free in enumerate(self._free) if len(free) >= size), None)
        if place is None:
            least = max(size, _SMALLEST_SLAB, self._total // _SLAB_SHARE)
            slab = framework.staging(1 << (least - 1).bit_length(), framework.device_of(node.array))
            if slab is None:
                return allocate(node.shape, node.dtype)
            place = len(self._free)
            self._free.append(slab)
            self._total += len(slab)
        free = self._free[place]
        self._free[place] = free[size:]
        return free[: node.nbytes].view(node.dtype.carrier).reshape(node.shape)


class Snapshot:
    """Takes over the memory of the one before: the first use of a page costs more than the copy."""

    def __init__(self, before: Snapshot | None) -> None:
        self._spare: dict[tuple[Shape, DType, bool], list[_Copy]] = {}
        self._copies: dict[Hashable, Node] = {}
        self._used: dict[tuple[Shape, DType, bool], list[_Copy]] = {}
        self._pinned = _PinnedMemory()
        self._reads: list[tuple[Named, Array]] = []
        self._downloads: dict[Framework, list[tuple[Any, Array]]] = {}
        if before:
            self._spare, before._used, before._copies = before._used, {}, {}

    def add(self, tensor: Tensor) -> Tensor:
        """The copy, which has no values until `take`. Tied tensors share one."""
        return derive(tensor, self._copy_of(name_of(tensor), node_of(tensor)))

    def _copy_of(self, name: str | None, node: Node) -> Node:
        if (identity := node.identity()) in self._copies:
            return self._copies[identity]
        if isinstance(node, Sharded):
            tiles = [(origin, self._copy_of(name, part)) for origin, part in node.tiles]
            self._copies[identity] = node.with_tiles(tiles)
            return self._copies[identity]
        on_device = _on_device(node)
        copy = self._copies[identity] = self._room_for(node, on_device)
        if on_device:
            downloads = self._downloads.setdefault(on_device.framework, [])
            downloads.append((on_device.array, copy.array))
        else:
            self._reads.append(((name, node), copy.array))
        return copy

    def _room_for(self, node: Node, on_device: Resident | None) -> _Copy:
        kind = node.shape, node.dtype, bool(on_device)
        if spare := self._spare.get(kind):
            copy = spare.pop()
        elif on_device:
            copy = _Copy(self._pinned.allocate(on_device), node.dtype)
        else:
            copy = _Copy(allocate(node.shape, node.dtype), node.dtype)
        self._used.setdefault(kind, []).append(copy)
        return copy

    def take(self) -> None:
        """Returns once every copy is made. Devices make theirs while the host makes its own."""
        self._spare.clear()
        with contextlib.ExitStack() as stack:
            for framework, pairs in self._downloads.items():
                stack.enter_context(framework.downloading(pairs))
            read_into([named for named, _ in self._reads], [array for _, array in self._reads])
        self._downloads.clear()
        self._reads.clear()


def _on_device(node: Node) -> Resident | None:
    """The node, if it is a live array that its device can copy to the host by itself."""
    return node if isinstance(node, Resident) and node.framework.can_download(node.array) else None
