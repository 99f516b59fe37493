"""What `open` does further for mode "r+"."""

from __future__ import annotations

import os
from typing import Any

from loadstone._engine.stored import Stored
from loadstone._errors import FormatError, UsageError
from loadstone._formats import safetensors
from loadstone._formats.reading import Input
from loadstone._formats.resealing import Resealer
from loadstone._storage.editable import EditableFile, EditableFolder
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.locate import is_url, locate
from loadstone._tensors.tensor import node_of
from loadstone._trees.checkpoint import Checkpoint


class _NotEditableError(FormatError, ValueError):
    """The mode does not go with the format."""


def locate_editable(source: Any) -> tuple[Folder, str, None]:
    if not isinstance(source, str | os.PathLike) or is_url(source):
        raise UsageError("mode='r+' edits a local file in place. Name one by its path.")
    folder, name, _ = locate(source)
    assert isinstance(folder, LocalFolder)
    return EditableFolder(folder.path), name, None


def allow_edits(checkpoint: Checkpoint, opened: Input) -> None:
    """Make the files that hold the tensors writable, or refuse them."""
    leaves = (leaf for tensor in checkpoint.values() for leaf in node_of(tensor).leaves())
    stored = [leaf for leaf in leaves if isinstance(leaf, Stored)]
    if checkpoint.format not in ("safetensors", "npy"):
        raise _refusal(opened.label, f"the {checkpoint.format} format")
    for root in dict.fromkeys(leaf.source.root for leaf in stored):
        assert isinstance(root, EditableFile)
        file = opened.inner(root)
        if (size := safetensors.header_size(file)) is not None:
            root.sums = Resealer(file, size)
            root.follow(8 + size)
        elif root is opened.source and stored[0].source is root and len(stored) == 1:
            root.follow(stored[0].span()[0])
        else:
            raise _refusal(root.label, "this kind of file")
        root.allow_edits()


def _refusal(label: str, what: str) -> FormatError:
    return _NotEditableError(
        label,
        f"{what} cannot be edited in place; only safetensors and npy files of plain arrays can. "
        "Convert it to safetensors, or open it with mode='r' and save a changed copy.",
    )
