"""From a configuration to the merged model, with its config and tokenizer."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from loadstone._errors import MismatchError, warn
from loadstone._limits import Limits
from loadstone._models.history import History
from loadstone._models.model import Model
from loadstone._models.replacing import replacing
from loadstone._tensors.tensor import Tensor
from loadstone._text import counted, some
from loadstone._transforms.merging import vocabulary
from loadstone._transforms.merging.config import MergeConfig
from loadstone._transforms.merging.inputs import Input, open_inputs
from loadstone._transforms.merging.layer_settings import with_layers
from loadstone._transforms.merging.slots import Inputs, Slot, sliced_slots, whole_slots
from loadstone._transforms.merging.tensors import TensorMerger
from loadstone._transforms.true_config import with_true_dtype

_PROBLEMS_SHOWN = 4


def merge_models(config: MergeConfig, limits: Limits) -> Model:
    """Closing the result closes every model that was opened for it."""
    with contextlib.ExitStack() as files:
        inputs = open_inputs(config, limits, files)
        used = {source.model for part in config.slices for source in part.sources}
        merged = [each for reference, each in inputs.items() if reference in used]
        # The donor gives the names, the config and whatever else is not merged.
        donor = next((each for each in inputs.values() if each.config), next(iter(inputs.values())))
        speaker = next(
            (each for each in (donor, *merged) if vocabulary.has_tokenizer(each.model)), donor
        )
        alignment = None
        if config.tokenizer:
            alignment = vocabulary.Alignment(inputs[config.tokenizer], speaker)
        slots = list((sliced_slots if config.is_sliced else whole_slots)(config, inputs, donor))
        limits._check("names", len(slots), config.place.file, "the number of merged tensors")
        merger = TensorMerger(config, inputs, donor, alignment)
        nodes = {slot.name: merger.merge(slot) for slot in slots}
        _require_fit(config, merger.problems)
        if not alignment:
            vocabulary.require_same_tokens([speaker, *merged])
        _warn_of_idle_filters(config, slots)
        model = _holding(
            donor, {name: Tensor(node) for name, node in nodes.items() if node}, config
        )
        model = vocabulary.with_tokenizer_of(
            model, inputs[config.tokenizer] if config.tokenizer else speaker
        )
        model = _with_true_config(model, config, inputs, donor, alignment)
        model = model.noting(
            "Only some models stored these buffers, which loaders compute, so they were left out",
            [name for name, node in nodes.items() if not node],
        )
        model = model.closing_too(*(each.model for each in inputs.values()))
        files.pop_all()
        return model


def _require_fit(config: MergeConfig, problems: list[str]) -> None:
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        rest = f" So it is with {counted(more, 'other tensor')}." if more > 0 else ""
        raise MismatchError(
            config.place.file,
            f"the models do not fit one another. {' '.join(problems[:_PROBLEMS_SHOWN])}{rest} "
            "`loadstone diff` shows how two models differ.",
        )


def _warn_of_idle_filters(config: MergeConfig, slots: list[Slot]) -> None:
    scopes = [config.settings]
    for part in config.slices:
        scopes += [part.settings, *(source.settings for source in part.sources)]
    settings = [setting for scope in scopes for setting in scope.values()]
    filters = {case.filter: None for setting in settings for case in setting if case.filter}
    names = {name for slot in slots for name in (slot.name, *slot.names)}
    if idle := [part for part in filters if not any(part in name for name in names)]:
        warn(f"These filters are part of no tensor's name, so they do nothing: {some(idle)}.")


def _holding(donor: Input, tensors: dict[str, Tensor], config: MergeConfig) -> Model:
    """The donor with the merged tensors. Its nesting and plain values stay if its layers do."""
    model, tensors = donor.model, dict(tensors)
    if not model.lists_components:
        parts = {
            path: part.mapped({name: tensors.pop(f"{path}.{name}") for name in part.tensors})
            for path, part in model.components.items()
        }
        model = replace(model, components=parts)
    if config.is_sliced or not model.extras:
        model = model.holding(tensors)
    else:
        places = {
            name: {name: tensors.pop(name)} if name in tensors else {} for name in model.tensors
        }
        places[next(reversed(places))].update(tensors)
        model = replacing(model, places, model.history)
    return replace(model, history=History(), by_rank=None)


def _with_true_config(
    model: Model,
    config: MergeConfig,
    inputs: Inputs,
    donor: Input,
    alignment: vocabulary.Alignment | None,
) -> Model:
    if not donor.config or not (values := model.config):
        return model
    if config.is_sliced:
        firsts = [part.sources[0] for part in config.slices]
        layers = [
            (inputs[first.model], number) for first in firsts for number in first.layers or ()
        ]
        values = with_layers(values, donor, layers)
    if alignment:
        values = alignment.with_size(values)
    return with_true_dtype(model if values == model.config else model.with_config(values))
