"""Giving a transformers model the names, axes and metadata that llama.cpp loads."""

from __future__ import annotations

from dataclasses import replace

from loadstone._collector import no_collections
from loadstone._errors import FormatError, MismatchError
from loadstone._formats.gguf.metadata import Metadata
from loadstone._models.architectures.hyperparameters import architecture_metadata, require_supported
from loadstone._models.architectures.rope import FACTORS, rope_factors
from loadstone._models.architectures.settings import Settings
from loadstone._models.architectures.tensors import (
    HEAD,
    Counterpart,
    SourceNames,
    counterparts,
    matching,
    require_layers,
    require_shape,
)
from loadstone._models.history import Names
from loadstone._models.model import Model
from loadstone._models.tokenizers.reading import read_vocabulary
from loadstone._models.tokenizers.vocabulary import tokenizer_metadata
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted, some
from loadstone._transforms.gguf.general import general_metadata, pooling_metadata


def to_gguf(model: Model) -> Model:
    """The tensors keep their dtypes. Whatever llama.cpp would not compute faithfully is refused."""
    settings, notes = _settings(model), list[str]()
    require_supported(settings)
    require_layers(settings, model.tensors)
    hyperparameters = architecture_metadata(settings, notes) | pooling_metadata(model, settings)
    converted = _with_gguf_tensors(model, settings)
    with no_collections():
        vocabulary = read_vocabulary(model.assets, settings, model.limits, notes)
    metadata = general_metadata(converted, settings) | hyperparameters
    for note in notes:
        converted = converted.noting(note)
    lost = [key for key in model.metadata if key != "format"]
    converted = converted.noting("GGUF has no place for this metadata, so it was left out", lost)
    metadata |= tokenizer_metadata(vocabulary)
    return replace(converted, layout="gguf", metadata=Metadata(metadata))


def _settings(model: Model) -> Settings:
    if model.config is not None and "peft_type" in model.config:
        raise FormatError(
            model.label,
            "it is an adapter, not a whole model. Convert its base, and name this with --lora.",
        )
    if model.config is None:
        raise FormatError(
            model.label,
            "a GGUF file holds a model's architecture and tokenizer, and these tensors have no "
            "config.json. Convert a model folder that has the config and the tokenizer's files.",
        )
    return Settings.of_config(model.config, model.assets.describe(model.config_name))


def _with_gguf_tensors(model: Model, settings: Settings) -> Model:
    kind, names = settings.architecture, SourceNames(settings, model.tensors)
    tensors: dict[str, Tensor] = {}
    sources: dict[str, Names] = {}
    operations: dict[str, Names] = {}
    missing, tied = [], []
    for counterpart in counterparts(settings):
        name = counterpart.gguf_name
        if name == HEAD and _is_tied(model, settings, names):
            tied = names.of(counterpart) or []
        elif found := _gather(model, names, counterpart):
            tensors[name], sources[name] = found
            operations[name] = counterpart.operations
        else:
            missing.append(next(n for n in counterpart.names() if names.find(n) is None))
    used = {name for olds in sources.values() for name in olds}
    unused = [name for name in model.tensors if name not in used and name not in tied]
    towers = matching(unused, kind.other_towers)
    harmless = {*towers, *matching(unused, kind.buffers)}
    _require_match(model, settings, missing, [name for name in unused if name not in harmless])
    if (factors := rope_factors(settings)) is not None:
        tensors = {FACTORS: factors, **tensors}
    if towers:
        model = model.noting("Only the language model was written, so it takes no images")
    model = model.noting("llama.cpp ties these to the embedding, so they are not stored", tied)
    return model.deriving(tensors, sources, operations)


def _is_tied(model: Model, settings: Settings, names: SourceNames) -> bool:
    """A head with values of its own is kept whatever the config says, as transformers keeps it."""
    head, embedding = names.head, names.embedding
    if head is None or embedding is None:
        return bool(settings.get("tie_word_embeddings"))
    return node_of(model.tensors[head]).identity() == node_of(model.tensors[embedding]).identity()


def _gather(
    model: Model, names: SourceNames, counterpart: Counterpart
) -> tuple[Tensor, Names] | None:
    """The tensor and the names of its sources, or None if one is missing."""
    stacked = names.stacked(counterpart)
    found = [stacked] if stacked else names.of(counterpart)
    if found is None:
        return None
    for name in found:
        tensor = model.tensors[name]
        shape = counterpart.stacked_shape if stacked else counterpart.source_shape
        require_shape(name, tensor, shape, model.label)
        if dtype_of(tensor).kind != "f":
            raise MismatchError(
                model.label,
                f"tensor {quoted(name)} is {dtype_of(tensor)}, with no scales that would make "
                "weights of it. Convert the model as it was before it was quantised.",
            )
    if stacked:
        return counterpart.from_stacked(model.tensors[stacked]), (stacked,)
    return counterpart.to_gguf([model.tensors[name] for name in found]), tuple(found)


def _require_match(
    model: Model, settings: Settings, missing: list[str], unknown: list[str]
) -> None:
    faults = []
    if missing:
        faults.append(f"it lacks {some(missing, 4)}")
    if unknown:
        faults.append(f"llama.cpp has no place for {some(unknown, 4)}")
    if faults:
        remedy = "Check that the config is this model's, and that no tensor was renamed or left out"
        if not missing:
            remedy = "If the model does not need them, leave them out with --exclude"
        raise MismatchError(
            model.label,
            f"its tensors are not those of the {settings.architecture.classes[0]} that its config "
            f"describes: {', and '.join(faults)}. {remedy}.",
        )
