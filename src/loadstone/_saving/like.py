"""Holding what is about to be written against a reference checkpoint."""

from __future__ import annotations

import contextlib

from loadstone._errors import MismatchError
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike, open_model
from loadstone._models.ties import stored_name
from loadstone._text import counted, quoted, some
from loadstone._trees.ties import tied_names


def require_like(model: Model, like: SourceLike) -> Model:
    """The names and shapes must agree. Files differ in whether they spell out a tie's names."""
    with contextlib.closing(open_model(like, limits=model.limits)) as opened:
        ours, reference = model.tensors, opened.tensors
    present_ties = [tie for tie in tied_names(reference) if not ours.keys().isdisjoint(tie)]
    theirs_tied = {name for tie in present_ties for name in tie}
    aliases = {n for tie in tied_names(ours) for n in set(tie) - {stored_name(tie)}}
    missing = [name for name in reference if name not in ours and name not in theirs_tied]
    extra = [name for name in ours if name not in reference and name not in aliases]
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
            opened.label,
            f"the result would not be like this reference. {' '.join(faults)} Correct the recipe "
            "or the renaming, or name another reference.",
        )
    note = "Only the {} has these further names for a tied tensor"
    model = model.noting(note.format("reference"), (n for n in reference if n not in ours))
    return model.noting(note.format("result"), (n for n in ours if n not in reference))
