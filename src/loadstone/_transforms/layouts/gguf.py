"""The way back from GGUF: the weights, config and tokenizer that transformers loads."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod
from typing import Any

from loadstone._dtypes import FLOAT32, DType
from loadstone._engine.sweep import read_all
from loadstone._errors import MismatchError
from loadstone._filesets.hub_names import CONFIG
from loadstone._models.architectures.hyperparameters import config_of_gguf, short_decimal
from loadstone._models.architectures.rope import FACTORS
from loadstone._models.architectures.settings import Settings
from loadstone._models.architectures.tensors import HEAD, counterparts, require_shape
from loadstone._models.assets import Assets, render_json
from loadstone._models.history import Names
from loadstone._models.model import Model
from loadstone._models.tokenizers.vocabulary import Vocabulary, vocabulary_of_gguf
from loadstone._models.tokenizers.writing import special_ids, stop_ids, tokenizer_files
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import some
from loadstone._transforms.gguf.general import GENERATION_CONFIG, SAMPLING


def to_transformers(model: Model) -> Model:
    config = config_of_gguf(model.metadata, model.tensors, model.label)
    settings = Settings.of_config(config, model.label)
    converted = _with_own_names(model, settings)
    dtype = _usual_dtype(converted.tensors)
    converted = converted.mapped(_narrowed(converted.tensors, dtype))
    config |= {"dtype": dtype.name, "torch_dtype": dtype.name}

    files: dict[str, bytes] = {}
    vocabulary = vocabulary_of_gguf(model.metadata, model.label)
    if vocabulary is None:
        converted = converted.noting("The file has no tokenizer, so none was written")
    else:
        files = tokenizer_files(vocabulary, settings.context, model.label)
        token_ids = _token_ids(vocabulary)
        config |= token_ids
        files[GENERATION_CONFIG] = render_json(token_ids | _sampling(model.metadata))
    # Files that happen to lie beside the GGUF file may describe another model.
    assets = Assets(limits=model.limits).changed({CONFIG: render_json(config), **files})
    return replace(converted, assets=assets, config_name=CONFIG, stored_config=None, metadata={})


def _with_own_names(model: Model, settings: Settings) -> Model:
    kind = settings.architecture
    expected = [c for c in counterparts(settings) if c.gguf_name != HEAD or HEAD in model.tensors]
    known = {counterpart.gguf_name for counterpart in expected}
    if kind.rope and "llama3" in kind.rope.scalings:
        known.add(FACTORS)
    missing = [c.gguf_name for c in expected if c.gguf_name not in model.tensors]
    unknown = [name for name in model.tensors if name not in known]
    if missing or unknown:
        fault = f"has no place for {some(unknown, 4)}" if unknown else f"needs {some(missing, 4)}"
        raise MismatchError(
            model.label,
            f"its tensors are not those of {kind.classes[0]}, which {fault}. Leave the layout out "
            "to keep GGUF's names.",
        )
    tensors: dict[str, Tensor] = {}
    sources: dict[str, Names] = {}
    operations: dict[str, Names] = {}
    for counterpart in expected:
        stored = model.tensors[counterpart.gguf_name]
        require_shape(counterpart.gguf_name, stored, counterpart.shape, model.label)
        for name, tensor in zip(counterpart.names(), counterpart.from_gguf(stored), strict=True):
            tensors[name], sources[name] = tensor, (counterpart.gguf_name,)
            operations[name] = tuple(f"undo {step}" for step in counterpart.operations)
    if FACTORS in model.tensors:
        model = model.noting("This is now the config's rope_scaling", [FACTORS])
    return model.deriving(tensors, sources, operations)


def _usual_dtype(tensors: dict[str, Tensor]) -> DType:
    sizes: Counter[DType] = Counter()
    for tensor in tensors.values():
        sizes[dtype_of(tensor)] += prod(tensor.shape)
    return sizes.most_common(1)[0][0]


def _narrowed(tensors: dict[str, Tensor], dtype: DType) -> dict[str, Tensor]:
    """GGUF widens norms, biases and routers to float32. Undo that, if it changes no value."""
    widened = {n: t for n, t in tensors.items() if dtype_of(t) is FLOAT32 and not t.encoding}
    if dtype.kind != "f" or dtype.itemsize != 2:
        return {}
    for name, tensor in widened.items():
        (values,) = read_all([(name, node_of(tensor))])
        with np.errstate(over="ignore"):
            if not np.array_equal(values.astype(dtype.numpy).astype(np.float32), values):
                return {}
    return {name: tensor.astype(dtype) for name, tensor in widened.items()}


def _token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    ids, stops = special_ids(vocabulary), stop_ids(vocabulary)
    return {
        "bos_token_id": ids.get("bos"),
        "eos_token_id": stops if len(stops) > 1 else ids.get("eos"),
        "pad_token_id": ids.get("pad"),
    }


def _sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    settings = {
        setting: short_decimal(metadata[key])
        for setting, (key, _) in SAMPLING.items()
        if type(metadata.get(key)) in (int, float)
    }
    samples = settings.keys() - {"repetition_penalty"} and settings.get("temperature") != 0
    return {"do_sample": True, **settings} if samples else settings
