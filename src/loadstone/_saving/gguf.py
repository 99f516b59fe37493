"""From a model to the files of a GGUF target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from loadstone._dtypes import DType
from loadstone._engine.sweep import require_readable
from loadstone._errors import MismatchError
from loadstone._filesets.hub_names import shard_name
from loadstone._formats.gguf.metadata import STRING, Metadata, Value
from loadstone._formats.gguf.tensors import ORIGINAL_SHAPE
from loadstone._formats.gguf.writer import GgufWriter, plan_files
from loadstone._formats.writing import Part
from loadstone._models.model import Model
from loadstone._text import quoted
from loadstone._transforms.gguf.encoding import encode, require_file_dtype
from loadstone._transforms.gguf.mixes import parse_mix

_LONGEST_NAME, _MOST_AXES = 63, 4  # that llama.cpp reads


def plan_gguf(
    model: Model,
    name: str,
    *,
    dtype: DType | None,
    quantize: str | None,
    max_shard_size: int | None,
    metadata: Mapping[str, str] | None = None,
) -> tuple[Model, dict[str, Part]]:
    """The model as it will be written, and each file by name.

    `model` has not been cast. `metadata` is text to store besides what describes the model.
    """
    require_file_dtype(dtype)
    mix = None if quantize is None else parse_mix(quantize)
    if model.part_of is not None:
        raise MismatchError(
            model.label, f"this is only one part of {model.part_of}. Convert its folder instead."
        )
    from_gguf = model.layout == "gguf"
    if from_gguf:
        _require_loadable_changes(model)
    else:
        model = _in_gguf_layout(model)
    if not isinstance(model.metadata, Metadata):
        raise MismatchError(
            model.label,
            "these tensors have lost the metadata of their GGUF file. Give them transformers' "
            "layout first, with --layout transformers.",
        )
    stored = _with_present_shapes(model, model.metadata.stored)
    model = replace(model, metadata=Metadata(stored))
    model, entries, changes = encode(model, dtype, mix, from_gguf=from_gguf)
    require_readable([(entry.name, entry.node) for entry in entries])
    files = plan_files(_with_text(stored | changes, metadata), entries, max_shard_size)
    return model, {
        shard_name(name, number, len(files)) if len(files) > 1 else name: Part(GgufWriter(), file)
        for number, file in enumerate(files, 1)
    }


def _in_gguf_layout(model: Model) -> Model:
    from loadstone._transforms.dequantize import dequantize
    from loadstone._transforms.gguf.layout import to_gguf
    from loadstone._transforms.layouts import TRANSFORMERS, to_layout

    if model.layout is not None:
        model = to_layout(model, TRANSFORMERS)
    plain = dequantize(model)
    if plain is not model:
        plain = plain.noting("GGUF cannot hold this model's quantisation, so it was dequantised")
    return to_gguf(plain)


def _require_loadable_changes(model: Model) -> None:
    """What a file had is copied as it is. A new name or shape has to be one that loads."""
    for name in (*model.history.sources, *model.history.operations):
        tensor = model.tensors.get(name)
        if tensor and (len(name.encode()) > _LONGEST_NAME or tensor.ndim > _MOST_AXES):
            raise MismatchError(
                model.label,
                f"llama.cpp reads names of up to {_LONGEST_NAME} bytes and tensors of up to "
                f"{_MOST_AXES} axes, so not {quoted(name)}. Rename it or leave it out.",
            )


def _with_present_shapes(model: Model, stored: dict[str, Value]) -> dict[str, Value]:
    """The keys that give diffusion tensors their true shapes follow those tensors."""
    shapes = {key: value for key, value in stored.items() if key.startswith(ORIGINAL_SHAPE)}
    if not shapes:
        return stored
    present = {}
    for name, tensor in model.tensors.items():
        shape = shapes.get(
            ORIGINAL_SHAPE + model.history.prefix + model.history.sources_of(name)[0]
        )
        if shape is not None and shape.data == list(tensor.shape):
            present[ORIGINAL_SHAPE + name] = shape
    return {key: v for key, v in stored.items() if key not in shapes or key in present} | present


def _with_text(stored: dict[str, Value], text: Mapping[str, str] | None) -> dict[str, Value]:
    for key, value in (text or {}).items():
        is_text = isinstance(key, str) and isinstance(value, str)
        if not is_text or stored.get(key, Value(STRING, "")).type != STRING:
            raise MismatchError(
                f"metadata maps text to text, and {key!r} does not, or is not text in this "
                "model. Convert the value with str(), or use another key."
            )
        stored[key] = Value(STRING, value)
    return stored
