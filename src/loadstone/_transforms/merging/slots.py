"""Which tensors of which models go into each tensor of the result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from loadstone._errors import MismatchError
from loadstone._models import ties
from loadstone._text import some
from loadstone._transforms.merging.config import MergeConfig, Slice
from loadstone._transforms.merging.inputs import Input, bare_name, split_layer
from loadstone._transforms.merging.references import Reference

Inputs = dict[Reference, Input]

_BEFORE_LAYERS = re.compile(r"emb|(^|\.)(wte|wpe|shared|project_in)\.")


class Slot(NamedTuple):
    name: str
    slice: Slice
    names: list[str]
    """In each of the slice's sources."""
    depth: float
    """From 0 at the slice's first layer to 1 at its last. Outside the layers it is 0."""


def whole_slots(config: MergeConfig, inputs: Inputs, donor: Input) -> Iterator[Slot]:
    (part,) = config.slices
    for name in _union([inputs[source.model] for source in part.sources], donor):
        layer = split_layer(name)
        numbers = donor.stacks.get(layer[0], ()) if layer else ()
        depth = _depth(layer[1], max(numbers) + 1) if layer and numbers else 0
        yield Slot(name, part, [name] * len(part.sources), min(depth, 1))


def sliced_slots(config: MergeConfig, inputs: Inputs, donor: Input) -> Iterator[Slot]:
    stack, first, last = stack_of(donor), config.slices[0], config.slices[-1]

    def outside(part: Slice, *, before: bool) -> Iterator[Slot]:
        for name in _union([inputs[source.model] for source in part.sources], donor):
            is_before = bool(_BEFORE_LAYERS.search(name)) and not ties.is_head(name)
            if is_before == before and not bare_name(name).startswith(bare_name(stack)):
                yield Slot(name, part, [name] * len(part.sources), 0)

    yield from outside(first, before=True)
    done = 0
    for part in config.slices:
        models = [inputs[source.model] for source in part.sources]
        ranges = [source.layers or range(0) for source in part.sources]
        for offset, numbers in enumerate(zip(*ranges, strict=True)):
            kinds = [_kinds(model, number) for model, number in zip(models, numbers, strict=True)]
            for kind in dict.fromkeys(kind for own in kinds for kind in own):
                names = [f"{stack}{number}{kind}" for number in numbers]
                yield Slot(f"{stack}{done}{kind}", part, names, _depth(offset, len(ranges[0])))
            done += 1
    yield from outside(last, before=False)


def stack_of(model: Input) -> str:
    """What the names of its layers start with."""
    stacks = [stack for stack, layers in model.stacks.items() if len(layers) > 1] or [*model.stacks]
    if len(stacks) != 1:
        has = f"several lists of layers, {some(stacks, 4)}" if stacks else "no numbered layers"
        raise MismatchError(model.label, f"it has {has}. Merge it with 'models', not 'slices'.")
    return stacks[0]


def _kinds(model: Input, number: int) -> list[str]:
    layers = model.stacks[stack_of(model)]
    if number not in layers:
        raise MismatchError(
            model.label,
            f"it has {len(layers)} layers, so no layer {number}. End its layer_range at "
            f"{len(layers)} or before.",
        )
    return layers[number]


def _union(models: list[Input], donor: Input) -> list[str]:
    """The donor's names, then those that only others have."""
    others = {bare_name(n): n for model in models for n in model.tensors if not donor.own_name(n)}
    return [*donor.tensors, *others.values()]


def _depth(number: int, count: int) -> float:
    return number / (count - 1) if count > 1 else 1
