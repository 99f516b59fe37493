"""Pairing the tensors of a transformers model with those of its GGUF file, to compare them."""

from __future__ import annotations

from loadstone._dtypes import FLOAT32
from loadstone._errors import LoadstoneError
from loadstone._models.architectures.hyperparameters import config_of_gguf
from loadstone._models.architectures.rope import FACTORS, rope_factors
from loadstone._models.architectures.settings import Settings
from loadstone._models.architectures.tensors import (
    HEAD,
    Counterpart,
    SourceNames,
    counterparts,
    matching,
    require_layers,
)
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._transforms.gguf.mixes import is_matrix

Tensors = dict[str, Tensor]


def pair_with_gguf(a: Model, b: Model) -> tuple[Tensors, Tensors]:
    """The tensors of both, in the same order, under names by which they can be compared.

    If exactly one is GGUF, and the other has transformers' names for a known architecture, the
    GGUF tensors take the other's names and axes, and keep their `encoding`. What the conversion
    itself does (float32 norms, a tied head, buffers that are not stored) makes no difference, so a
    file in the model's own dtype is equal to it. In every other case both come back as they are.
    """
    if a.layout == "gguf" and b.layout is None:
        return _paired(b, a)[::-1]
    if b.layout == "gguf" and a.layout is None:
        return _paired(a, b)
    return a.tensors, b.tensors


def _paired(model: Model, gguf: Model) -> tuple[Tensors, Tensors]:
    if not model.tensors.keys().isdisjoint(gguf.tensors):  # it has GGUF's names already
        return model.tensors, gguf.tensors
    try:
        config = model.config or config_of_gguf(gguf.metadata, gguf.tensors, gguf.label)
        settings = Settings.of_config(config, model.label)
        require_layers(settings, model.tensors)
        expected, factors = counterparts(settings), rope_factors(settings)
    except LoadstoneError:  # every name is then reported as being on one side only
        return model.tensors, gguf.tensors

    names = SourceNames(settings, model.tensors)
    ours, theirs = dict(model.tensors), dict(gguf.tensors)
    for counterpart in expected:
        if counterpart.gguf_name in theirs:
            _pair(counterpart, names, model.tensors, ours, theirs)
    if factors is not None:
        ours[FACTORS] = factors
    for name in matching(list(ours), settings.architecture.buffers):
        del ours[name]
    if HEAD not in gguf.tensors and names.head and names.embedding in theirs:
        theirs[names.head] = theirs[names.embedding]
    if HEAD in theirs and names.head is None and settings.get("tie_word_embeddings"):
        if names.embedding:
            ours[HEAD] = ours[names.embedding]
    return ours, theirs


def _pair(
    counterpart: Counterpart, names: SourceNames, originals: Tensors, ours: Tensors, theirs: Tensors
) -> None:
    """Give one GGUF tensor in `theirs` the names of its sources in `ours`."""
    gguf_name = counterpart.gguf_name
    stacked = names.stacked(counterpart)
    if stacked and originals[stacked].shape == counterpart.stacked_shape:
        # One tensor there may be two here, so these keep GGUF's names.
        ours.pop(stacked, None)
        ours[gguf_name] = counterpart.from_stacked(originals[stacked])
        return
    found = names.of(counterpart)
    if found is None:
        return
    if theirs[gguf_name].shape != counterpart.shape:
        if len(found) == 1:
            theirs[found[0]] = theirs.pop(gguf_name)
        return
    stored = theirs.pop(gguf_name)
    for name, tensor in zip(found, counterpart.from_gguf(stored), strict=True):
        theirs[name] = Tensor(node_of(tensor), stored.encoding)
        if counterpart.rule.offset and originals[name].shape == counterpart.shape:
            (ours[name],) = counterpart.from_gguf(counterpart.to_gguf([originals[name]]))
        elif not is_matrix(gguf_name, counterpart.shape) and dtype_of(stored) is FLOAT32:
            ours[name] = originals[name].astype(FLOAT32)
