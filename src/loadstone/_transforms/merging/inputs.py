"""The models of a merge: opened, dequantised, and with their tensors found by one set of names."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from loadstone._errors import MismatchError, MissingFileError
from loadstone._filesets.hub_names import ADAPTER_CONFIG
from loadstone._lazy import cached_property
from loadstone._limits import Limits
from loadstone._models import ties
from loadstone._models.components import all_tensors
from loadstone._models.model import Model
from loadstone._models.opening import open_model
from loadstone._tensors.tensor import Tensor
from loadstone._transforms.layouts import TRANSFORMERS, to_layout
from loadstone._transforms.merging.config import MergeConfig
from loadstone._transforms.merging.references import Reference
from loadstone._transforms.state_dicts import as_state_dicts
from loadstone._transforms.steps import effective_weights
from loadstone._transforms.true_config import readable_config

# What DDP, torch.compile and a model with a head put before the names of the bare model.
_WRAPPERS = re.compile(r"(?:(?:module|_orig_mod|model|transformer|bert|roberta)\.)*")
_LAYER = re.compile(r"(?P<stack>(?:[^.]*\.)*?)(?P<number>[0-9]{1,9})(?P<kind>\..+)")


def bare_name(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def split_layer(name: str) -> tuple[str, int, str] | None:
    """What comes before the first number in a name, that number, and what comes after it."""
    found = _LAYER.fullmatch(name)
    return (found["stack"], int(found["number"]), found["kind"]) if found else None


class Input:
    def __init__(self, label: str, model: Model) -> None:
        self.label, self.model, self.tensors = label, model, all_tensors(model)
        self.config = readable_config(model)
        self._bare = {bare_name(name): name for name in self.tensors}

    def own_name(self, name: str) -> str | None:
        """This model's name for a tensor that another calls so."""
        if name in self.tensors or len(self._bare) < len(self.tensors):
            return name if name in self.tensors else None
        return self._bare.get(bare_name(name))

    def find(self, name: str, aliases: Iterable[str] = ()) -> Tensor | None:
        """`aliases` are the names that it is tied to in other models."""
        for candidate in (name, *aliases):
            if own := self.own_name(candidate):
                return self.tensors[own]
        if ties.is_head(name) and (
            pair := ties.head_and_embedding([*self.tensors, name], self.config)
        ):
            return self.tensors[pair[1]]
        return None

    @cached_property
    def stacks(self) -> dict[str, dict[int, list[str]]]:
        """For each numbered list of layers, the kinds of tensor in each layer."""
        found: dict[str, dict[int, list[str]]] = {}
        for stack, number, kind in filter(None, map(split_layer, self.tensors)):
            found.setdefault(stack, {}).setdefault(number, []).append(kind)
        return found


def open_inputs(
    config: MergeConfig, limits: Limits, files: contextlib.ExitStack
) -> dict[Reference, Input]:
    models = {reference: _open(reference, limits, files) for reference in config.references()}
    if config.is_sliced or len({model.layout for model in models.values()}) > 1:
        models = {r: to_layout(m, TRANSFORMERS) if m.layout else m for r, m in models.items()}
    return {reference: Input(reference.label, model) for reference, model in models.items()}


def _open(reference: Reference, limits: Limits, files: contextlib.ExitStack) -> Model:
    try:
        model = open_model(reference.source, limits=limits)
    except MissingFileError as error:
        if reference.label.startswith("hf://"):
            raise error._about("there is no such local path, so the Hub was asked") from error
        raise
    files.callback(model.close)
    if model.part_of:
        raise MismatchError(
            model.label, f"this is only one part of {model.part_of}. Merge its folder instead."
        )
    if model.config_name == ADAPTER_CONFIG:
        raise MismatchError(
            model.label,
            "this is an adapter, and blending its factors would not blend what it does. Name it "
            "with its base, as in base+adapter.",
        )
    model = effective_weights(as_state_dicts(model), dequantize=True, lora=reference.adapter)
    files.callback(model.close)
    return model
