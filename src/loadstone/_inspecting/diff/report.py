"""What `diff` found."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from loadstone._inspecting.layers import natural_order, place_of
from loadstone._lazy import cached_property
from loadstone._reports import Report
from loadstone._text import counted


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """A tensor that both sides have. The numbers are None if its values were not compared.

    Attributes:
        equal: Whether no value lies outside the tolerance. With none, the dtypes must match too.
        shape_a: Its shape in `a`.
        shape_b: Its shape in `b`.
        dtype_a: The name of its dtype in `a`.
        dtype_b: The name of its dtype in `b`.
        mismatched: How many values lie outside the tolerance.
        max_abs: The largest `abs(a - b)`. Infinite if a NaN or an infinity meets anything else.
        max_rel: The largest `abs(a - b) / abs(b)`.
        cosine: The cosine similarity of the finite values; None if just one side is all zeros.
        norm_a: The L2 norm of `a`, over the places where both values are finite.
        norm_b: The same of `b`.
        l2: The L2 norm of `a - b`. It is infinite if a NaN or an infinity meets anything else.
        rel_l2: `l2 / norm_a`: how far `b` has moved from `a`.
        encoding_a: How it is quantised in `a`, such as "Q4_K", or None.
        encoding_b: The same in `b`.
        unreadable: Why one side has no values to read, as with a meta tensor.

    Example:
        >>> loadstone.diff("base/", "tuned/").tensors["lm_head.weight"].rel_l2
        0.0132
    """

    equal: bool
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    dtype_a: str
    dtype_b: str
    encoding_a: str | None = None
    encoding_b: str | None = None
    mismatched: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    norm_a: float | None = None
    norm_b: float | None = None
    l2: float | None = None
    rel_l2: float | None = None
    unreadable: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class GroupDiff:
    """Several compared tensors, taken as one long vector.

    Attributes:
        tensors: How many there are.
        changed: How many of them have a value outside the tolerance.
        rel_l2: The L2 norm of `a - b` over that of `a`. Integer tensors, such as counters, count
            only in a group that has nothing else.
        max_abs: The largest `abs(a - b)`.

    Example:
        >>> loadstone.diff("base/", "tuned/").by_layer["model.layers.0"]
        GroupDiff(tensors=9, changed=2, rel_l2=0.0041, max_abs=0.0078)
    """

    tensors: int
    changed: int
    rel_l2: float
    max_abs: float


@dataclass(frozen=True, kw_only=True, repr=False)
class DiffReport(Report):
    """What `diff` found.

    Attributes:
        equal: Whether both sides have the same names, and all tensors and plain values are equal.
        a: The name of the first source, or None for one in memory.
        b: The name of the second.
        only_a: The tensors that only `a` has.
        only_b: The tensors that only `b` has.
        renamed: For a name in `only_a`, one in `only_b` with the same dtype, shape and bits.
        tensors: Every tensor that both sides have, worst first.
        values: The plain values that differ, as pairs of that in `a` and that in `b`.
        values_only_a: The plain values that only `a` has.
        values_only_b: The plain values that only `b` has.

    Example:
        >>> report = loadstone.diff("base/", "tuned/")
        >>> report.frozen
        ('model.embed_tokens.weight',)
    """

    equal: bool
    a: str | None = None
    b: str | None = None
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    renamed: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, TensorDiff]
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    values_only_a: dict[str, Any] = field(default_factory=dict)
    values_only_b: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def frozen(self) -> tuple[str, ...]:
        """The tensors in which no value has changed at all."""
        return tuple(name for name, entry in self.tensors.items() if entry.max_abs == 0)

    @cached_property
    def total(self) -> GroupDiff:
        """The change of all compared tensors together."""
        return roll_up([entry for entry in self.tensors.values() if entry.l2 is not None])

    @property
    def by_layer(self) -> dict[str, GroupDiff]:
        """The change of each layer, such as "model.layers.3". Tensors in none are under ""."""
        return self._groups[0]

    @property
    def by_kind(self) -> dict[str, GroupDiff]:
        """The change of each kind of tensor over all layers, such as "mlp.up_proj.weight"."""
        return self._groups[1]

    @cached_property
    def _groups(self) -> tuple[dict[str, GroupDiff], dict[str, GroupDiff]]:
        layers, kinds = defaultdict(list), defaultdict(list)
        for name, entry in self.tensors.items():
            if entry.l2 is not None:
                layer, kind = place_of(name)
                layers[layer].append(entry)
                kinds[kind].append(entry)
        return (
            {layer: roll_up(layers[layer]) for layer in sorted(layers, key=natural_order)},
            {kind: roll_up(kinds[kind]) for kind in sorted(kinds)},
        )

    def __repr__(self) -> str:
        if self.equal:
            return f"<DiffReport: equal, {counted(len(self.tensors), 'tensor')}>"
        different = sum(not entry.equal for entry in self.tensors.values())
        parts = [f"{different:,} of {counted(len(self.tensors), 'tensor')} different"]
        if alone := len(self.only_a) + len(self.only_b):
            parts.append(f"{alone:,} on one side only")
        if values := len(self.values) + len(self.values_only_a) + len(self.values_only_b):
            parts.append(f"{counted(values, 'plain value')} different")
        return f"<DiffReport: {', '.join(parts)}>"


def roll_up(entries: Collection[TensorDiff]) -> GroupDiff:
    """Of tensors whose values were compared."""
    # A step counter in the thousands would drown the weights beside it.
    weights = [e for e in entries if "float" in e.dtype_a or "complex" in e.dtype_a] or entries
    l2 = math.hypot(*[entry.l2 or 0.0 for entry in weights])
    norm = math.hypot(*[entry.norm_a or 0.0 for entry in weights])
    return GroupDiff(
        tensors=len(entries),
        changed=len([entry for entry in entries if entry.mismatched]),
        rel_l2=relative(l2, norm),
        max_abs=max([entry.max_abs or 0.0 for entry in entries], default=0.0),
    )


def relative(l2: float, norm: float) -> float:
    """Any change from all zeros is infinite."""
    if not l2:
        return 0.0
    return l2 / norm if norm else math.inf
