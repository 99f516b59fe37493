"""Checkpoints inside archives: a model's folder in a tar or a zip, a .nemo, an agent's zip."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loadstone._errors import FormatError, warn
from loadstone._filesets.listing import Assembled, Listing
from loadstone._filesets.search import NoSingleCheckpointError
from loadstone._formats import containers, impostors, table
from loadstone._formats.reading import WEIGHTS_SUFFIX, Input
from loadstone._pickles import embedded
from loadstone._storage.archives import ArchiveFolder
from loadstone._text import some

ReadFolder = Callable[[Listing], Assembled]

_NEMO_CONFIG, _NEMO_WEIGHTS = "model_config.yaml", "model_weights"
_NEMO_RANK = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")
_PIECES = (".zarray", ".distcp")
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
# What a trainer leaves beside a model, with no weights in it.
_BOOKKEEPING = re.compile(r"(^|/)(training_args\.bin|scheduler\.pt|scaler\.pt|rng_state[^/]*)$")


def assemble(listing: Listing, file: Input, read_folder: ReadFolder) -> Assembled:
    """Read a file that no format takes. An archive opens as the folder in it would."""
    if impostors.is_weights(file) or file.members is None:
        raise impostors.explain(file)
    folder = file.members.innermost()
    inside = listing.at(folder)
    if folder.has(_NEMO_CONFIG):
        found = _nemo(inside, file, folder, read_folder)
    else:
        found = _folder_or_members(inside, file, folder, read_folder)
    if file.archive is None:
        return found
    records = [*found.contents.records, file.archive.members]
    return found._replace(contents=replace(found.contents, records=records))


def _folder_or_members(
    inside: Listing, file: Input, folder: ArchiveFolder, read_folder: ReadFolder
) -> Assembled:
    """A member cannot be named as a file can, so where there are several, all are read."""
    before = len(file.roots)
    try:
        found = read_folder(inside)
    except NoSingleCheckpointError:
        return _members(inside, file, folder)
    opened = {root.label for root in file.roots[before:]}
    unopened = [p for p in containers.candidates(folder) if folder.describe(p) not in opened]
    others = [path for path in unopened if _may_hold_weights(folder, path)]
    if others and len(opened) == 1 and not any(map(folder.has, _CONFIGS)):
        return _members(inside, file, folder)
    if others:
        warn(
            f"{file.label}: it opens as the model folder in it, without {some(others)}. Unpack "
            "the archive to open those."
        )
    return found


def _may_hold_weights(folder: ArchiveFolder, path: str) -> bool:
    if _BOOKKEEPING.search(path):
        return False
    if WEIGHTS_SUFFIX.search(path) or path.endswith(_PIECES):
        return True
    try:
        with contextlib.closing(folder.open(path)) as member:
            head = member.read(0, min(embedded.HEAD, member.size))
    except FormatError:  # a link to nothing, or a kind of compression that is not read
        return False
    return bool(embedded.SURE.match(head) or embedded.PICKLE.match(head))


def _members(inside: Listing, file: Input, folder: ArchiveFolder) -> Assembled:
    if pieces := [path for path in folder.paths() if path.endswith(_PIECES)]:
        raise FormatError(
            file.label,
            f"the archive holds pieces of a distributed checkpoint ({some(pieces, 2)}) that is "
            "not its one model. Unpack it, and open that checkpoint's folder.",
        )
    contents = containers.read_members(file, folder, table.try_read)
    if contents is None:
        raise FormatError(
            file.label,
            f"this is a {'zip' if file.archive else 'tar'} archive of "
            f"{some(folder.paths(), 4) or 'nothing'}, with no checkpoint in it. Check that it is "
            "the model's archive.",
        )
    return Assembled(contents, file.label, inside)


def _nemo(
    inside: Listing, file: Input, folder: ArchiveFolder, read_folder: ReadFolder
) -> Assembled:
    if ranks := [name for name in folder.names() if _NEMO_RANK.fullmatch(name)]:
        raise FormatError(
            file.label,
            f"this NeMo model is cut over ranks ({some(ranks, 3)}), and does not say how. Join "
            "them with NeMo, or unpack the archive and open one rank's file.",
        )
    if weights := folder.child(_NEMO_WEIGHTS):
        found = _folder_or_members(inside.at(weights), file, weights, read_folder)
    else:
        found = _members(inside, file, folder)
    config = _yaml(inside.open(_NEMO_CONFIG))
    return found._replace(contents=replace(found.contents, config=config), model_folder=inside)


def _yaml(file: Input) -> dict[str, Any] | None:
    """The settings as JSON could hold them. Ones that cannot be read do not stop the weights."""
    from loadstone._formats.yaml_text import parse_yaml

    try:
        values = json.loads(json.dumps(parse_yaml(file), default=str))
    except (FormatError, ValueError, TypeError, RecursionError):
        values = None
    if isinstance(values, dict):
        return values
    warn(f"{file.label}: it is not a table of plain YAML values, so the model has no config.")
    return None
