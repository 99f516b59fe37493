"""The merge: replace the tensors that adapters save whole, then add each adapter's changes."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone._codecs.floats import BFLOAT16
from loadstone._dtypes import DType
from loadstone._engine.node import Node
from loadstone._errors import MismatchError, UsageError
from loadstone._models.asset_names import TOKENIZER_FILES
from loadstone._models.comparing import same_bits
from loadstone._models.components import each_component
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike, open_model
from loadstone._models.replacing import replacing
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import Tensor, bare, dtype_of, node_of
from loadstone._text import counted, quoted, some
from loadstone._transforms.dequantize import dequantize
from loadstone._transforms.lora.adapter import Adapter, read_adapter
from loadstone._transforms.lora.deltas import Delta, Fitting, MisfitError
from loadstone._transforms.lora.heads import Heads, is_embedding, may_replace
from loadstone._transforms.lora.nodes import Renormed, plus, renormed
from loadstone._transforms.lora.targets import Target, Targets, component_of
from loadstone._transforms.sums import Sum

_MISFITS_SHOWN = 6
# They would overrule, or add to, the tokenizer that comes with an adapter.
_SUPERSEDED = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")


def merge_adapters(base: Model, lora: Any) -> Model:
    """What `lora=` does. A quantised base is dequantised. Closing the result closes the adapters.

    Raises:
        MismatchError: A tensor of an adapter has no place in the base, or does not fit it.
        FormatError: An adapter is not a LoRA, or is a variant that cannot be merged.
    """
    sources = _scaled_sources(lora)
    if not sources:
        return base
    with contextlib.ExitStack() as opened:
        adapters = []
        for source, _ in sources:
            model = open_model(source, limits=base.limits)
            opened.callback(model.close)
            adapters.append(read_adapter(model))
        merge = _Merge(each_component(base, dequantize))
        for adapter in adapters:
            merge.replace(adapter)
        for adapter, (_, scale) in zip(adapters, sources, strict=True):
            merge.add(adapter, scale)
        merged = merge.finish(adapters).closing_too(*(adapter.model for adapter in adapters))
        opened.pop_all()
        return merged


def _scaled_sources(lora: Any) -> list[tuple[SourceLike, float]]:
    items = lora if isinstance(lora, list | tuple) and not _is_pair(lora) else [lora]
    pairs = [(item[0], float(item[1])) if _is_pair(item) else (item, 1.0) for item in items]
    for source, scale in pairs:
        kinds = (str, os.PathLike, bytes, bytearray, memoryview, Mapping)
        if not isinstance(source, kinds) and not hasattr(source, "read"):
            raise TypeError(
                "lora takes an adapter, or a list of adapters or (adapter, scale) pairs, not "
                f"{type(source).__name__}"
            )
        if not math.isfinite(scale):
            raise UsageError(f"an adapter's scale is a finite number, not {scale}.")
    return pairs


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], numbers.Real)


class _Merge:
    def __init__(self, base: Model) -> None:
        self._base, self._targets, self._heads = base, Targets(base), Heads(base)
        self._tensors = dict(base.tensors)
        """The base's, with what has been replaced so far."""
        self._saved: dict[str, tuple[Adapter, Tensor]] = {}
        self._own_copies: set[str] = set()
        self._deltas: dict[str, list[Delta]] = {}

    def replace(self, adapter: Adapter) -> None:
        """Take the tensors that the adapter saves whole."""
        self._require_one_component(adapter)
        unused, misfits = [], []
        for name, stored in adapter.replacements.items():
            is_own = adapter.options is not None and adapter.options.has_own_copy(name)
            place = self._targets.tensor(name) or self._heads.claim_head(name)
            if place is None and not is_own:
                unused.append(stored)
                continue
            place, tensor = place or name, bare(adapter.model.tensors[stored])
            old = self._base.tensors.get(place)
            if old is None and place == self._heads.head:
                old = self._base.tensors[str(self._heads.embedding)]
            if old is None or may_replace(place, old.shape, tensor.shape):
                self._save(adapter, place, tensor, old, is_own)
            else:
                shapes = f"{list(tensor.shape)}, but {quoted(place)} is {list(old.shape)}"
                misfits.append(f"{quoted(stored)} is {shapes}")
        if unused or misfits:  # the changes may show more of what is wrong
            self.add(adapter, 1.0, unused, misfits)

    def _save(
        self, adapter: Adapter, place: str, tensor: Tensor, old: Tensor | None, is_own: bool
    ) -> None:
        first, earlier = self._saved.setdefault(place, (adapter, tensor))
        if not same_bits([(earlier, tensor)]):
            raise MismatchError(
                adapter.model.label,
                f"this adapter and {first.model.label} each replace {quoted(place)}, with "
                "different values. Merge one of them, or blend two merged models.",
            )
        dtype = self._usual_dtype() if old is None else _result_dtype(old)
        if dtype_of(tensor).kind == dtype.kind == "f" and dtype_of(tensor) is not dtype:
            tensor = Tensor(Sum([node_of(tensor)], [1.0], dtype))
        if is_own:
            self._own_copies.add(place)
            self._tensors[place] = tensor
        else:  # PEFT loads it into the base's own parameter, under all of its names
            for name in {*self._heads.sharing(place)} - self._own_copies:
                self._tensors[name] = tensor

    def _usual_dtype(self) -> DType:
        matrices = (tensor for tensor in self._base.tensors.values() if tensor.ndim > 1)
        return next(filter(is_wide_float, map(dtype_of, matrices)), BFLOAT16)

    def _require_one_component(self, adapter: Adapter) -> None:
        """Two text encoders have the same names, so a lone base cannot tell which it is."""
        by_component = {component_of(change.module)[0]: change for change in adapter.changes}
        by_component.pop("", None)
        if len(by_component) > 1 and not self._targets.has_components:
            examples = [next(iter(change.names.values())) for change in by_component.values()]
            raise MismatchError(
                adapter.model.label,
                f"this adapter changes several components of a pipeline, as {some(examples)} "
                f"show, and {self._base.label} is only one. Give the pipeline's folder, or pass "
                "a mapping with only this component's tensors.",
            )

    def add(
        self,
        adapter: Adapter,
        scale: float,
        unused: Sequence[str] = (),
        misfits: Sequence[str] = (),
    ) -> None:
        """Take the adapter's changes. One error tells of all that does not fit."""
        unused, misfits, taken = list(unused), list(misfits), dict[str, str]()
        for change in adapter.changes:
            target = self._targets.weights(change.module) or self._tied_head(change.module)
            if target is None:
                unused += change.names.values()
                continue
            if (other := taken.setdefault(target.names[0], change.module)) != change.module:
                misfits.append(f"{some([other, change.module])} both mean {some(target.names)}")
            try:
                for delta in Fitting(self._base, self._tensors, adapter, change).deltas(
                    target, scale
                ):
                    self._deltas.setdefault(delta.name, []).append(delta)
            except MisfitError as error:
                misfits.append(str(error))
        if unused or misfits:
            raise _mismatch(self._base, adapter, unused, misfits)

    def _tied_head(self, module: str) -> Target | None:
        head = self._heads.claim_head(f"{module}.weight")
        if head is not None:
            self._store_head(head)
        return Target([head]) if head else None

    def _store_head(self, head: str) -> None:
        """Give a tied head the embedding's values, but not those of a copy that was trained."""
        embedding = str(self._heads.embedding)
        source = self._base.tensors if embedding in self._own_copies else self._tensors
        self._tensors.setdefault(head, source[embedding])

    def _keep_tie(self, *, from_head: bool) -> None:
        embedding, head = str(self._heads.embedding), self._heads.head
        if head is None:
            return
        if from_head:
            self._tensors[embedding] = self._tensors[head]
        if not self._heads.is_head_stored:
            self._tensors.pop(head, None)
        elif self._tensors[embedding] is not self._base.tensors[embedding]:
            self._tensors[head] = self._tensors[embedding]

    def finish(self, adapters: Sequence[Adapter]) -> Model:
        base, heads = self._base, self._heads
        options = [adapter.options.values for adapter in adapters if adapter.options]
        task = next((str(v["task_type"]) for v in options if v.get("task_type")), None)
        ends = {heads.embedding, heads.head} & (self._own_copies | self._deltas.keys())
        # The result computes what the model did with its adapters on, so a tie may have to go.
        is_kept = any(values.get("ensure_weight_tying") for values in options)
        unties = ends and not is_kept and heads.is_tied and heads.has_head(task)
        if unties:
            self._store_head(heads.untie())
        for name, deltas in self._deltas.items():
            self._tensors[name] = Tensor(_merged(self._tensors[name], deltas))
        is_touched = ends or {heads.embedding, heads.head} & self._saved.keys()
        if is_touched and not unties and heads.is_tied:
            self._keep_tie(from_head=ends == {heads.head})
        heads.resize(self._tensors)
        heads.set_task(task, {name: tensor for name, (_, tensor) in self._saved.items()})
        changed = {n: t for n, t in self._tensors.items() if t is not base.tensors.get(n)}
        replacements = {name: {name: t} for name, t in changed.items() if name in base.tensors}
        if added := {name: t for name, t in changed.items() if name not in base.tensors}:
            last = next(reversed(base.tensors))
            replacements[last] = {last: self._tensors[last], **added}
        steps = dict.fromkeys(changed, ("merge LoRA",))
        history = base.history.deriving({name: (name,) for name in changed}, steps)
        model = replacing(base, replacements, history)
        model = model.with_config(heads.config) if heads.config else model
        for name, (adapter, _) in self._saved.items():
            if is_embedding(name):
                model = _with_tokenizer(model, adapter.model)
        return model


def _result_dtype(base: Tensor) -> DType:
    """A float of 8 bits would round most of a change away."""
    dtype = dtype_of(base)
    return BFLOAT16 if dtype.kind == "f" and dtype.itemsize == 1 else dtype


def _merged(base: Tensor, deltas: Sequence[Delta]) -> Node:
    start = node_of(base)
    values: Node = start
    for delta in deltas:
        is_first = values is start
        values = plus(values, delta.values, delta.scale)
        if delta.magnitudes is not None:
            # As in PEFT, a norm is that of the base with this one adapter.
            direction = values if is_first else plus(start, delta.values, delta.scale)
            values = renormed(values, direction, delta.magnitudes, delta.axis)
    assert isinstance(values, Sum | Renormed)
    return values.rounded_to(_result_dtype(base))


def _with_tokenizer(model: Model, adapter: Model) -> Model:
    """An adapter that brings its own embedding may have added tokens."""
    names = [name for name in TOKENIZER_FILES if adapter.assets.has(name)]
    if not any(name.startswith(("tokenizer.", "vocab.", "spiece.")) for name in names):
        return model
    files = adapter.assets.contents()
    stale = dict.fromkeys(filter(model.assets.has, _SUPERSEDED))
    model = model.with_assets(stale | {name: files[name] for name in names})
    return model.noting("The tokenizer is the adapter's")


def _mismatch(
    base: Model, adapter: Adapter, unused: Sequence[str], misfits: Sequence[str]
) -> MismatchError:
    faults = []
    if misfits:
        rest = len(misfits) - _MISFITS_SHOWN
        more = f"; and {rest:,} more" if rest > 0 else ""
        faults.append(f"Shapes differ: {'; '.join(misfits[:_MISFITS_SHOWN])}{more}.")
    if unused:
        faults.append(
            f"The base has no place for {counted(len(unused), 'tensor')}: {some(unused)}."
        )
    trained_on = adapter.options and adapter.options.values.get("base_model_name_or_path")
    remedy = f", {quoted(str(trained_on))}" if trained_on else ""
    return MismatchError(
        adapter.model.label,
        f"this adapter does not fit {base.label or 'the base'}. {' '.join(faults)} Give the whole "
        f"model that it was trained on{remedy}.",
    )
