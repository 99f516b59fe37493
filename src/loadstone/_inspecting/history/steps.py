"""Finding the steps of a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from loadstone._errors import FormatError, MissingFileError
from loadstone._filesets import runs
from loadstone._filesets.listing import looking_into
from loadstone._storage.locate import is_url, label_of, locate
from loadstone._text import some


class StepSource(NamedTuple):
    number: int
    label: str
    source: Any


def find_steps(run: str | os.PathLike[str] | Sequence[Any]) -> list[StepSource]:
    if not isinstance(run, str | os.PathLike):
        return [
            StepSource(number, label_of(step) if isinstance(step, str | os.PathLike) else "", step)
            for number, step in enumerate(run)
        ]
    folder, name, _ = locate(run)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        listing = stack.enter_context(looking_into(folder))
        if name and not folder.has(name):
            raise MissingFileError(label_of(run), "there is no such folder. Check the path.")
        if name:
            raise FormatError(
                label_of(run), "this is one file. Name the folder that has the steps."
            )
        found = runs.steps_below(listing)
        if not found:
            raise FormatError(
                folder.label,
                f"it holds no numbered steps, only {some(listing.names, 5) or 'nothing'}. Name the "
                "folder that has one for each step, such as checkpoint-500, or list them.",
            )
    start = f"{str(run).rstrip('/')}/" if is_url(run) else os.path.join(run, "")
    return [StepSource(number, label_of(start + path), start + path) for number, path in found]
