"""The older files in a target folder that a loader would take instead of, or with, the new ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from loadstone._errors import LoadstoneError
from loadstone._filesets.hub_names import CONFIG, INDEX, PIPELINE_INDEX, loader_of_file
from loadstone._models.asset_names import MODEL_FILES, TOKENIZER_FILES
from loadstone._models.comparing import same_bits
from loadstone._models.model import Model
from loadstone._models.opening import open_located
from loadstone._saving.superseded import rest_of_set
from loadstone._storage.folders import Folder, LocalFolder


def preferred_weights(model: Model, folder: Folder, name: str) -> list[str]:
    """The weights of another format that win over `name`, unless they are the same model's."""
    loader = loader_of_file(name)
    if loader is None or name not in loader.order:
        return []
    rivals = [file for file in loader.order[: loader.order.index(name)] if file != name + INDEX]
    return [file for file in rivals if folder.has(file) and not _holds(folder, file, model)]


def _holds(folder: Folder, name: str, model: Model) -> bool:
    with (
        contextlib.suppress(LoadstoneError),
        contextlib.closing(open_located(folder, name, None, True, model.limits)) as old,
    ):
        if old.tensors.keys() == model.tensors.keys():
            return same_bits((old.tensors[n], tensor) for n, tensor in model.tensors.items())
    return False


def stale_assets(ours: Collection[str], folder: Folder) -> list[str]:
    """The rest of another model's config or tokenizer, where we bring one of our own."""
    stale: list[str] = []
    if any(name in ours for name in TOKENIZER_FILES):
        stale += TOKENIZER_FILES
    if any(name in ours for name in MODEL_FILES) and len(ours) > 1:
        # An adapter that is written into a model's folder belongs there.
        stale += MODEL_FILES if CONFIG in ours or PIPELINE_INDEX in ours else ()
    elif not ours:
        stale.append(PIPELINE_INDEX)
    return [name for name in folder.names() if name in stale and name not in ours]


def is_source_folder(model: Model, folder: Folder) -> bool:
    own = model.assets.folder
    if not isinstance(own, LocalFolder) or not isinstance(folder, LocalFolder):
        return False
    with contextlib.suppress(OSError):
        return os.path.samefile(own.locate(""), folder.locate(""))
    return False


def would_remove_source(model: Model, folder: Folder, name: str) -> bool:
    """Whether writing `name` would replace a set that the model was read from."""
    if not isinstance(folder, LocalFolder):
        return False
    sources = {os.path.realpath(root.label) for root in model.origin.roots}
    old = rest_of_set(folder, name, [name])
    return any(os.path.realpath(folder.locate(file)) in sources for file in old)
