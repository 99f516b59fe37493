"""Where `scan` has to look: which files of a folder, and which parts of a file."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterator

from loadstone._errors import DamagedError, FormatError, LoadstoneError
from loadstone._filesets import hub_folder, search
from loadstone._filesets.listing import Listing
from loadstone._formats import numpy
from loadstone._formats.pickle import VOCABULARY
from loadstone._formats.reading import Input
from loadstone._formats.torch import legacy
from loadstone._limits import Limits, LimitUsage
from loadstone._pickles import joblib
from loadstone._pickles.machine import unpickle
from loadstone._storage.base import Source
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory

MAY_BE_PICKLE = re.compile(
    r"(?i)\.(bin|ckpt|dill|joblib|metadata|pd(params|opt)|pickle|pkl|pt[hl]?|sav)(\.index\.json)?$"
)
_MAY_HOLD_PICKLES = re.compile(r"(?i)\.(np[yz]|tar|nemo|zip|t?gz|z|bz2|xz|lzma|zst|lz4)$")
_USUAL_PICKLES = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "training_args.bin",
    "optimizer.pt",
    "scheduler.pt",
]
_DEEPEST_FOLDER = 8
_MOST_FOLDERS = 10_000


def files_to_scan(folder: Folder, given: str, limits: Limits) -> list[str]:
    """In a folder, every file that may hold a pickle, whichever of them `open` would take."""
    if given and not (given.endswith((".distcp", ".metadata")) and folder.has(given)):
        return [*filter(folder.has, [given]), search.find(folder, given)]
    if given:  # one file of a distributed checkpoint stands for them all
        return [name for name in folder.names() if name.endswith(".metadata")] or [given]
    names = list(_suspects(folder))
    listing = Listing(folder, LimitUsage(limits), [], verify=True)
    try:
        weights = hub_folder.usual_weights(listing) or hub_folder.other_weights(listing)
        return [weights or search.find(folder, ""), *names]
    except LoadstoneError:
        if not names:
            raise
        return names
    finally:
        for root in listing.roots:
            root.close()


def is_suspect(name: str) -> bool:
    return bool(MAY_BE_PICKLE.search(name) or _MAY_HOLD_PICKLES.search(name))


def _suspects(top: Folder) -> Iterator[str]:
    folders = [("", top)]
    for prefix, folder in folders:
        if len(folders) > _MOST_FOLDERS or prefix.count("/") > _DEEPEST_FOLDER:
            raise FormatError(
                top.label, "it has too many folders, or links that loop. Scan each model by itself."
            )
        # A web server may not list its folders.
        for name in folder.names() or ([] if prefix else _USUAL_PICKLES):
            if is_suspect(name) and folder.has(name):
                yield prefix + name
            elif name not in (".git", ".cache") and (child := folder.child(name)):
                folders.append((f"{prefix}{name}/", child))
            elif prefix and name.endswith(".safetensors") and folder.has(name):
                yield prefix + name  # so that a pipeline with no pickle is clean, not empty


def end_of_save(file: Input, usage: LimitUsage) -> int:
    """Where an .npy or a file of torch before 1.6 stops, after its raw data."""
    reading = Input(file.source, file.name, file.folder, usage, file.roots)
    with contextlib.suppress(DamagedError):  # its own loader would stop there too
        _ = legacy.read(reading) or numpy.read(reading)
    return reading.span.stop


def joblib_gaps(source: Source, offset: int, usage: LimitUsage) -> dict[int, joblib.Gap]:
    """The raw arrays inside a dump, as far as it can be read."""
    arrays = joblib.Arrays(VOCABULARY)
    with contextlib.suppress(DamagedError, FormatError):
        unpickle(source, offset, usage, VOCABULARY | arrays.vocabulary)
    return arrays.gaps


def baselines_pickles(data: Input) -> Iterator[Source]:
    """The settings of a Stable-Baselines agent that its loader hands to cloudpickle."""
    settings = data.json(data.text("it"), "it")
    for setting in settings.values() if isinstance(settings, dict) else ():
        if isinstance(setting, dict) and isinstance(text := setting.get(":serialized:"), str):
            with contextlib.suppress(ValueError):  # the loader decodes it in the same way
                yield Memory(base64.b64decode(text.encode(errors="replace")), data.label)
