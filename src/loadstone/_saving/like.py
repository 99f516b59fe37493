"""Holding what is about to be written against a reference checkpoint."""

from __future__ import annotations

from loadstone._errors import MismatchError
from loadstone._formats.writing import Document
from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._text import counted, quoted, some
from loadstone._trees.plain import Notes


def require_like(document: Document, reference: Checkpoint, notes: Notes) -> None:
    """The names and shapes must agree. Files differ in whether they spell out a tie's names."""
    ours = document.tensors
    implied = {name for tie in reference.tied if any(n in ours for n in tie) for name in tie}
    missing = [name for name in reference if name not in ours and name not in implied]
    extra = [name for name in document.stored if name not in reference]
    shapes = [
        f"{quoted(name)} is {tensor.shape}, not {reference[name].shape}"
        for name, tensor in ours.items()
        if name in reference and tensor.shape != reference[name].shape
    ]
    faults = [
        f"{what} {counted(len(names), 'name')}: {some(names, len(names))}."
        for what, names in (("It would lack", missing), ("The reference lacks", extra))
        if names
    ]
    if shapes:
        faults.append(f"In shape, {'; '.join(shapes)}.")
    if faults:
        raise MismatchError(
            model_of(reference).label,
            f"the result would not be like this reference. {' '.join(faults)} Correct the recipe "
            "or the renaming, or name another reference.",
        )
    for name in [*reference, *document.ties]:
        if (name in ours) != (name in reference):
            side = "the result" if name in ours else "the reference"
            notes.add(f"Only {side} has these further names for a tied tensor", name)
