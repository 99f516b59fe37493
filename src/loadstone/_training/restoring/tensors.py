"""Pairing live arrays with saved tensors, and reading each once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine import views
from loadstone._engine.boxes import Box
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import Named, read_all, require_readable, sweep
from loadstone._errors import MismatchError
from loadstone._frameworks import RANDOM_KEY, Framework, framework_of, torch_distributed
from loadstone._numpy import np
from loadstone._tensors.casts import cast, is_wide_float
from loadstone._tensors.handover import fill, hand_over
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tiled
from loadstone._text import quoted
from loadstone._training.restoring.comparing import same_values
from loadstone._training.restoring.findings import Findings, Later

_SMALL = 4 << 20  # the bytes that may be read only to see whether a cast changes them


@dataclass
class _Slot:
    """A live array, with every name that leads to it."""

    array: Any
    framework: Framework
    found: dict[str, Tensor] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    elsewhere: dict[str, Tensor | None] = field(default_factory=dict)
    """Names under which a module's hooks load it."""
    new: Later | None = None
    """What takes its place, if it cannot be written."""


class Tensors:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._slots: dict[Hashable, _Slot] = {}
        self._fills: list[tuple[Named, Any, Framework]] = []
        self._new: dict[tuple[Framework, Any], dict[Hashable, Named]] = {}
        self._made: dict[tuple[Framework, Any, Hashable], Any] = {}
        self._is_sharded = False
        self.changed = False
        """Whether any live array may have been written to."""

    def _slot(self, array: Any, framework: Framework) -> _Slot:
        return self._slots.setdefault(identity_of(array, framework), _Slot(array, framework))

    def into(
        self,
        array: Any,
        framework: Framework,
        name: str,
        saved: Tensor | None,
        keeps_precision: bool = False,
    ) -> Later:
        """Plan to fill an array. One that cannot be written is replaced in what holds it."""
        if not framework.keeps_place(array):
            return self._replacing(array, framework, name, saved, keeps_precision)
        slot = self._slot(array, framework)
        if saved is None:
            slot.absent.append(name)
        else:
            slot.found[name] = saved
        return lambda: array

    def exclude(self, array: Any, framework: Framework, name: str) -> None:
        if framework.keeps_place(array):
            self._slot(array, framework).excluded.append(name)

    def loaded_elsewhere(
        self, array: Any, framework: Framework, name: str, saved: Tensor | None
    ) -> None:
        self._slot(array, framework).elsewhere[name] = saved

    def is_excluded(self, array: Any, framework: Framework) -> bool:
        slot = self._slots.get(identity_of(array, framework))
        return bool(slot and slot.excluded and not slot.found)

    def saved_for(self, array: Any, framework: Framework) -> Tensor | None:
        slot = self._slots.get(identity_of(array, framework))
        return next(iter(slot.found.values()), None) if slot else None

    def fits_only_by_value(self, name: str, saved: Tensor, array: Any) -> bool:
        """Whether one holds integers and the other floats, and no value would change."""
        node, framework = node_of(saved), framework_of(array)
        try:
            shape, dtype = framework.describe(array) if framework else (None, node.dtype)
        except MismatchError:  # reported by the usual check
            return False
        kinds = {node.dtype.kind, dtype.kind}
        if shape != node.shape or "f" not in kinds or kinds.isdisjoint("biu"):
            return False
        return _survives(name, node, dtype)

    def _replacing(
        self,
        array: Any,
        framework: Framework,
        name: str,
        saved: Tensor | None,
        keeps_precision: bool,
    ) -> Later:
        # That two names share such an array says nothing: it may be the zeros both started from.
        slot = self._slots.setdefault(id(array), _Slot(array, framework, new=lambda: array))
        if saved is None:
            slot.absent.append(name)
            return lambda: slot.new and slot.new()
        slot.found[name] = saved
        node = node_of(saved)
        try:
            shape, dtype = framework.describe(array)
            _require_same_algorithm(saved.encoding, framework.encoding(array))
            if keeps_precision and _rounds(node.dtype, dtype):
                dtype = framework.holds_as(node.dtype)
            node = self._fitted(name, node, shape, dtype)
        except MismatchError as error:
            self._findings.problems.append(f"{quoted(name)}: {error}")
            return lambda: array
        made = self._new_like(array, framework, name, node)
        slot.new = lambda: framework.replacement(made(), array)
        return slot.new

    def _new_like(self, array: Any, framework: Framework, name: str, node: Node) -> Later:
        places = framework.shard_places(array)
        if places is None:
            return self.new(name, node, framework, framework.device_of(array))
        self._is_sharded = True
        axes = tuple(range(len(node.shape)))
        parts = [self.new(name, views.view(node, box, axes), framework, on) for box, on in places]
        return lambda: framework.from_shards(array, [part() for part in parts])

    def decoded(self, name: str, saved: Tensor, framework: Framework) -> Later:
        """Plan to read a tensor that has no live one to take its form from."""
        made = self.new(name, node_of(saved), framework)
        return lambda: framework.decoded(made(), saved.encoding)

    def new(self, name: str, node: Node, framework: Framework, device: Any = None) -> Later:
        """Plan to read a tensor into a new array. Tied tensors become one."""
        if reason := framework.refuses(node.shape, node.dtype):
            self._findings.problems.append(f"{quoted(name)}: {reason}. Cast it, or leave it out.")
        self._findings.restored.append(name)
        identity = node.identity()
        self._new.setdefault((framework, device), {}).setdefault(identity, (name, node))
        return lambda: self._made[framework, device, identity]

    def check_pairs(self) -> None:
        """Check every pair, now that all the names of each array are known."""
        for slot in self._slots.values():
            names = [*slot.found, *slot.elsewhere]
            if not names:
                if not slot.excluded:
                    self._findings.missing += slot.absent
                    self._findings.missing_tensors += slot.absent
                continue
            self._findings.restored += slot.absent
            if slot.excluded:
                self._findings.conflicts.append(
                    f"{quoted(names[0])} and {quoted(slot.excluded[0])} are one tensor here, but "
                    "only the second is excluded."
                )
            if slot.new is None:
                self._findings.restored += slot.found
                try:
                    self._plan(slot)
                except MismatchError as error:
                    self._findings.problems.append(f"{quoted(names[0])}: {error}")
        require_readable([named for named, _, _ in self._fills])
        for wanted in self._new.values():
            require_readable(list(wanted.values()))

    def _plan(self, slot: _Slot) -> None:
        given = {name: tensor for name, tensor in slot.elsewhere.items() if tensor is not None}
        if not slot.found:
            self._compare({name: node_of(tensor) for name, tensor in given.items()})
            return
        array, framework, held = slot.array, slot.framework, None
        if torch_distributed.is_distributed(array):
            array, held = torch_distributed.local_part(array)
            self._is_sharded = True
        framework.require_fillable(array)
        shape, dtype = framework.describe(array)
        whole = shape if held is None else tuple(slot.array.shape)
        (name, first), *others = (slot.found | given).items()
        nodes = {name: self._fitted(name, node_of(first), whole, dtype)}
        for other, tensor in others:
            if (node := node_of(tensor)).identity() != node_of(first).identity():
                nodes[other] = cast(node, dtype) if _castable(other, node, dtype) else node
        if 0 in shape:
            return
        if held:  # each rank reads, and compares, only its own part
            nodes = {
                n: _part(node, held) if node.shape == whole else node for n, node in nodes.items()
            }
        self._compare(nodes)
        self._fills.append(((name, nodes[name]), array, framework))

    def _compare(self, nodes: dict[str, Node]) -> None:
        """Tensors that are one here must be equal in the checkpoint."""
        for name, other in itertools.product(list(nodes)[:1], list(nodes)[1:]):
            if not same_values(name, nodes[name], nodes[other]):
                self._findings.conflicts.append(
                    f"{quoted(name)} and {quoted(other)} are one tensor here, but differ in the "
                    "checkpoint."
                )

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
            if _rounds(node.dtype, dtype):
                self._findings.rounded.append(name)
        return cast(node, dtype)

    def check(self) -> None:
        """Check the checksums of all that `read` will read, and change nothing."""
        tensors = [named for named, _, _ in self._fills]
        tensors += [named for wanted in self._new.values() for named in wanted.values()]

        def visit(index: int, box: Box, reader: Reader) -> None:
            tensors[index][1].take(box, reader)

        sweep(tensors, visit)

    def read(self, *, has_small_records: bool) -> None:
        """A rank checks a record that it needs only a part of if the rest costs little."""
        thorough = has_small_records or not self._is_sharded
        for (framework, device), wanted in self._new.items():
            frameworks = [framework] * len(wanted)
            arrays = hand_over(list(wanted.values()), frameworks, device=device, thorough=thorough)
            for identity, array in zip(wanted, arrays, strict=True):
                self._made[framework, device, identity] = array
        if self._fills:
            self.changed = True
            tensors, targets, owners = zip(*self._fills, strict=True)
            fill(tensors, targets, owners, thorough=thorough)


def identity_of(array: Any, framework: Framework) -> Hashable:
    """Equal for live arrays that are one, even if they cannot be stored or filled."""
    is_distributed = torch_distributed.is_distributed(array)
    local = torch_distributed.local_tensor(array) if is_distributed else array
    try:
        framework.require_fillable(local)
        shape, _ = framework.describe(local)
    except MismatchError:  # reported later, with its name
        return id(array)
    # An empty part has no address, and its id is free again as soon as this returns.
    return id(array) if 0 in shape else (framework.name, framework.identity(local))


def _require_same_algorithm(saved: str | None, here: str | None) -> None:
    if saved and here and saved != here and saved.startswith(RANDOM_KEY):
        ours, theirs = here.removeprefix(RANDOM_KEY), saved.removeprefix(RANDOM_KEY)
        raise MismatchError(
            f"it is a {ours} key here, but a {quoted(theirs)} key in the checkpoint."
        )


def _rounds(old: DType, new: DType) -> bool:
    """Neither of float16 and bfloat16 holds all the values of the other."""
    return (
        old.kind == new.kind
        and old.kind in "fc"
        and old is not new
        and old.itemsize >= new.itemsize
    )


def _castable(name: str, node: Node, dtype: DType) -> bool:
    """Floats may be rounded. Integers may change type if every value survives."""
    old = node.dtype
    if old.kind == dtype.kind == "c" or (old.kind == "f" and is_wide_float(dtype)):
        return True
    if not (old.kind in "biu" and dtype.kind in "biu" and old.builtin and dtype.builtin):
        return False
    return bool(np.can_cast(old.numpy, dtype.numpy)) or _survives(name, node, dtype)


def _survives(name: str, node: Node, dtype: DType) -> bool:
    if node.nbytes > _SMALL:
        return False
    values = read_all([(name, node)])[0].view(node.dtype.numpy)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype.numpy)
        return bool(((converted == values) & (converted.astype(values.dtype) == values)).all())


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
