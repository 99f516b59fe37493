"""Saying what a folder is, when it holds no checkpoint that can be read."""

from __future__ import annotations

from loadstone._errors import LoadstoneError
from loadstone._formats.impostors import OPEN_THE_SOURCE, PADDLE_EXPORT, refusal
from loadstone._storage.folders import Folder


def explain_folder(folder: Folder, names: list[str]) -> LoadstoneError | None:
    """The refusal of a folder of a known kind, or None if its kind cannot be told."""
    if "__model__" in names or any(name.endswith((".pdmodel", ".pdiparams")) for name in names):
        return refusal(folder.label, *PADDLE_EXPORT)
    if "Manifest.json" in names and "Data" in names:
        return refusal(folder.label, "a Core ML package", OPEN_THE_SOURCE)
    return None
