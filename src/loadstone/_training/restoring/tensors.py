"""Pairing live arrays with saved tensors, and reading each once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine import views
from loadstone._engine.node import Node
from loadstone._engine.sweep import Named, read_all, require_readable
from loadstone._errors import MismatchError
from loadstone._frameworks import Framework, torch_distributed
from loadstone._frameworks.memory import repeats
from loadstone._numpy import np
from loadstone._tensors.casts import cast, is_wide_float
from loadstone._tensors.handover import fill, hand_over
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tiled
from loadstone._text import quoted
from loadstone._training.restoring.findings import Findings, Later

_SAMPLES, _SAMPLE = 8, 256  # runs of elements compared in two tensors that should be one
_SMALL = 4 << 20


@dataclass
class _Slot:
    """A live array, with every name that leads to it."""

    array: Any
    framework: Framework
    found: dict[str, Tensor] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    new: Later | None = None
    """What takes its place, if it cannot be written."""


class Tensors:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._slots: dict[Hashable, _Slot] = {}
        self._fills: list[tuple[Named, Any, Framework]] = []
        self._new: dict[tuple[Framework, Any], dict[Hashable, Named]] = {}
        self._made: dict[tuple[Framework, Any, Hashable], Any] = {}
        self.changed = False
        """Whether any live array may have been written to."""

    def into(self, array: Any, framework: Framework, name: str, saved: Tensor | None) -> Later:
        """Plan to fill an array. One that cannot be written is replaced in what holds it."""
        if not is_writable(array, framework):
            return self._replacing(array, framework, name, saved)
        slot = self._slots.setdefault(identity_of(array, framework), _Slot(array, framework))
        if saved is None:
            slot.absent.append(name)
        else:
            slot.found[name] = saved
        return lambda: array

    def _replacing(
        self, array: Any, framework: Framework, name: str, saved: Tensor | None
    ) -> Later:
        # That two names share such an array says nothing: it may be the zeros both started from.
        slot = self._slots.setdefault(id(array), _Slot(array, framework, new=lambda: array))
        if saved is None:
            slot.absent.append(name)
            return lambda: slot.new and slot.new()
        slot.found[name] = saved
        try:
            node = self._fitted(name, node_of(saved), *framework.describe(array))
        except MismatchError as error:
            self._findings.problems.append(f"{quoted(name)}: {error}")
            return lambda: array
        made = self.new(name, node, framework, framework.device_of(array))
        slot.new = (lambda: _sparse(made(), array)) if framework.encoding(array) else made
        return slot.new

    def new(self, name: str, node: Node, framework: Framework, device: Any = None) -> Later:
        """Plan to read a tensor into a new array. Tied tensors become one."""
        if reason := framework.refuses(node.shape, node.dtype):
            self._findings.problems.append(f"{quoted(name)}: {reason}. Cast it, or leave it out.")
        self._findings.restored.append(name)
        identity = node.identity()
        self._new.setdefault((framework, device), {}).setdefault(identity, (name, node))
        return lambda: self._made[framework, device, identity]

    def settle(self) -> None:
        """Check every pair, now that all the names of each array are known."""
        for slot in self._slots.values():
            if not slot.found:
                self._findings.missing += slot.absent
                continue
            self._findings.restored += slot.absent
            if slot.new is None:
                self._findings.restored += slot.found
                try:
                    self._plan(slot)
                except MismatchError as error:
                    self._findings.problems.append(f"{quoted(next(iter(slot.found)))}: {error}")
        require_readable([named for named, _, _ in self._fills])
        for wanted in self._new.values():
            require_readable(list(wanted.values()))

    def _plan(self, slot: _Slot) -> None:
        array, framework, held = slot.array, slot.framework, None
        if torch_distributed.is_distributed(array):
            array, held = torch_distributed.local_part(array)
        _require_storage(array, framework)
        shape, dtype = framework.describe(array)
        whole = shape if held is None else tuple(slot.array.shape)
        (name, first), *others = slot.found.items()
        node = self._fitted(name, node_of(first), whole, dtype)
        for other, tensor in others:
            if not _alike(node_of(first), node_of(tensor)):
                self._findings.conflicts.append(
                    f"{quoted(name)} and {quoted(other)} are one tensor here, but differ in the "
                    "checkpoint."
                )
        if 0 not in shape:
            self._fills.append(((name, _part(node, held) if held else node), array, framework))

    def _fitted(self, name: str, node: Node, shape: tuple[int, ...], dtype: DType) -> Node:
        if {node.shape, shape} == {(), (1,)}:  # frameworks have changed their minds on counters
            node = views.reshape(node, shape)
        if node.shape != shape:
            raise MismatchError(f"its shape is {shape} here, but {node.shape} in the checkpoint.")
        if node.dtype is not dtype:
            if not _castable(name, node, dtype):
                raise MismatchError(
                    f"its dtype is {dtype.name} here, but {node.dtype.name} in the checkpoint."
                )
            self._findings.cast[name] = node.dtype.name
        return cast(node, dtype)

    def read(self) -> None:
        for (framework, device), wanted in self._new.items():
            arrays = hand_over(list(wanted.values()), [framework] * len(wanted), device=device)
            for identity, array in zip(wanted, arrays, strict=True):
                self._made[framework, device, identity] = array
        if self._fills:
            self.changed = True
            tensors, targets, frameworks = zip(*self._fills, strict=True)
            fill(tensors, targets, frameworks)


def is_writable(array: Any, framework: Framework) -> bool:
    if framework.name == "numpy":
        return bool(array.flags.writeable) and not repeats(array)
    if framework.name == "torch":
        return not (framework.encoding(array) or "").startswith("sparse")
    return framework.mutable


def identity_of(array: Any, framework: Framework) -> Hashable:
    """Equal for live arrays that are one, even if they cannot be stored or filled."""
    local = array.detach().to_local() if torch_distributed.is_distributed(array) else array
    try:
        _require_storage(local, framework)
        shape, _ = framework.describe(local)
    except MismatchError:  # reported later, with its name
        return id(array)
    # An empty part has no address, and its id is free again as soon as this returns.
    return id(array) if 0 in shape else (framework.name, framework.identity(local))


def _require_storage(array: Any, framework: Framework) -> None:
    if framework.name != "torch":
        if encoding := framework.encoding(array):
            raise MismatchError(f"it is {encoding}, and cannot be filled. Make it dense.")
        return
    if hasattr(array, "materialize"):
        raise MismatchError("it is not initialised yet. Run the model once first.")
    if array.is_meta:
        raise MismatchError("it is on the meta device. Call to_empty(device=...) on it first.")
    if array.is_quantized:
        raise MismatchError("it is quantized. Restore the model first, and quantize it after.")
    if any(size > 1 and not step for size, step in zip(array.shape, array.stride(), strict=True)):
        raise MismatchError("it is broadcast, and cannot be filled. Make it contiguous.")


def _sparse(dense: Any, like: Any) -> Any:
    blocks = like.values().shape[1:3] if "sparse_bs" in str(like.layout) else None
    return dense.to_sparse(layout=like.layout, blocksize=blocks, dense_dim=like.dense_dim())


def _castable(name: str, node: Node, dtype: DType) -> bool:
    """Floats may be rounded. Integers may change type if every value survives."""
    old = node.dtype
    if old.kind == dtype.kind == "c" or (old.kind == "f" and is_wide_float(dtype)):
        return True
    if not (old.kind in "biu" and dtype.kind in "biu" and old.builtin and dtype.builtin):
        return False
    if np.can_cast(old.numpy, dtype.numpy):
        return True
    if node.nbytes > _SMALL:
        return False
    (values,) = read_all([(name, node)])
    return bool((values.astype(dtype.numpy) == values).all())


def _alike(first: Node, second: Node) -> bool:
    """Whether two saved tensors are one, or copies as far as samples from end to end can tell.

    Weights that were trained apart differ everywhere, and a full comparison would read both.
    """
    if first.identity() == second.identity():
        return True
    if first.shape != second.shape:
        return False
    count, samples = prod(first.shape), []
    starts = {max(0, count - _SAMPLE) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
    for node in (first, cast(second, first.dtype)):
        flat = Tensor(views.reshape(node, (count,)))
        parts = read_all([(None, node_of(flat[start : start + _SAMPLE])) for start in starts])
        samples.append([part.tobytes() for part in parts])
    return samples[0] == samples[1]


def _part(node: Node, held: Sequence[torch_distributed.Spans]) -> Node:
    """Those spans of each axis, laid end to end."""
    axes = tuple(range(len(held)))
    placed = [zip(itertools.accumulate(map(len, s), initial=0), s, strict=False) for s in held]
    tiles = [
        (tuple(at for at, _ in tile), views.view(node, tuple(span for _, span in tile), axes))
        for tile in itertools.product(*placed)
    ]
    if len(tiles) == 1:
        return tiles[0][1]
    return Tiled(tuple(sum(map(len, spans)) for spans in held), node.dtype, tiles)
