"""What `open` does further for mode "r+"."""

from __future__ import annotations

import os
from typing import Any

from loadstone._engine.stored import Stored
from loadstone._errors import FormatError, UsageError
from loadstone._formats import safetensors
from loadstone._formats.hashes import blanked, own_hashes
from loadstone._formats.reading import Input
from loadstone._formats.resealing import Resealer
from loadstone._limits import Limits, LimitUsage
from loadstone._models.model import Model
from loadstone._models.opening import open_located
from loadstone._storage.editable import EditableFile, EditableFolder
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.locate import is_url, locate
from loadstone._tensors.tensor import node_of


class _NotEditableError(FormatError, ValueError):
    """The mode does not go with the format."""


def locate_editable(source: Any) -> tuple[Folder, str, None]:
    if not isinstance(source, str | os.PathLike) or is_url(source):
        raise UsageError("mode='r+' edits a local file in place. Name one by its path.")
    folder, name, _ = locate(source)
    assert isinstance(folder, LocalFolder)
    return EditableFolder(folder.path), name, None


def open_editable(source: Any, verify: bool, limits: Limits) -> Model:
    folder, name, _ = locate_editable(source)
    model = open_located(folder, name, None, verify, limits)
    try:
        _allow_edits(model, folder)
    except BaseException:
        model.close()
        raise
    return model


def _allow_edits(model: Model, folder: Folder) -> None:
    """Make the files that hold the tensors writable, or refuse them."""
    leaves = (leaf for tensor in model.tensors.values() for leaf in node_of(tensor).leaves())
    stored = [leaf for leaf in leaves if isinstance(leaf, Stored)]
    if model.format not in ("safetensors", "npy"):
        raise _refusal(model.label, f"the {model.format} format")
    for root in dict.fromkeys(leaf.source.root for leaf in stored):
        if not isinstance(root, EditableFile):
            raise _refusal(root.label, "a file inside another")
        file = Input(root, root.label, folder, LimitUsage(model.limits), [])
        if (size := safetensors.header_size(file)) is not None:
            root.sums = Resealer(file, size)
            root.follow(8 + size)
            if stale := own_hashes(model.metadata):
                head = root.read(0, 8 + size)
                root.edited_head = head[:8] + blanked(head[8:], stale)
        elif model.format == "npy" and stored[0].source is root and len(stored) == 1:
            root.follow(stored[0].span()[0])
        else:
            raise _refusal(root.label, "this kind of file")
        root.allow_edits()


def _refusal(label: str | None, what: str) -> FormatError:
    return _NotEditableError(
        label,
        f"{what} cannot be edited in place; only safetensors and npy files of plain arrays can. "
        "Convert it to safetensors, or open it with mode='r' and save a changed copy.",
    )
