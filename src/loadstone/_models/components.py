"""Models that are made of others: diffusers pipelines and sentence-transformers folders.

A component is a Model for one subfolder. Where the folder has no weights of its own, its
components' tensors are listed as `unet.conv_in.weight`, and those are the ones that count.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from loadstone._models.history import History
from loadstone._models.model import Model, Transform
from loadstone._tensors.tensor import Tensor


def split(model: Model) -> tuple[dict[str, Tensor], dict[str, Model]]:
    """The tensors that are the folder's own, and each component with its present tensors."""
    if not model.lists_components:
        return model.tensors, dict(model.components)
    own: dict[str, Tensor] = {}
    shares: dict[str, dict[str, Tensor]] = {path: {} for path in model.components}
    for name, tensor in model.tensors.items():
        path = next((path for path in shares if name.startswith(f"{path}.")), None)
        if path is None:
            own[name] = tensor
        else:
            shares[path][name[len(path) + 1 :]] = tensor
    return own, {path: part.holding(shares[path]) for path, part in model.components.items()}


def joined(model: Model, components: Mapping[str, Model]) -> Model:
    """The model with these components in the place of its own, and their histories in its own."""
    history, tensors = model.history, split(model)[0]
    for path, part in components.items():
        history = _continued(history, path, part.history)
        if model.lists_components:
            tensors = tensors | {f"{path}.{name}": tensor for name, tensor in part.tensors.items()}
    if model.lists_components:
        model = model.holding(tensors)
    parts = {path: replace(part, history=History()) for path, part in components.items()}
    return replace(model, components=parts, history=history).closing_too(*parts.values())


def each_component(model: Model, transform: Transform) -> Model:
    """Apply a transform to the folder's own weights, and to each component that has some."""
    if not model.components:
        return transform(model)
    parts = split(model)[1]
    changed = {path: transform(part) if part.tensors else part for path, part in parts.items()}
    return joined(model if model.lists_components else transform(model), changed)


def all_tensors(model: Model) -> dict[str, Tensor]:
    """Its own, and those of components that it does not list, under their paths."""
    if model.lists_components or not model.components:
        return model.tensors
    return model.tensors | {
        f"{path}.{name}": tensor
        for path, part in model.components.items()
        for name, tensor in part.tensors.items()
    }


def _continued(history: History, path: str, inner: History) -> History:
    def full(name: str) -> str:
        return f"{path}.{name}"

    changed = [*inner.sources, *inner.operations]
    sources = {full(name): tuple(map(full, inner.sources_of(name))) for name in changed}
    operations = {full(name): steps for name, steps in inner.operations.items()}
    notes = tuple((change, name and full(name)) for change, name in inner.notes)
    history = history.dropping(map(full, inner.left_out)).deriving(sources, operations)
    return replace(history, notes=history.notes + notes)
