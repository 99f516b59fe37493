"""Keras: HDF5 files, by themselves, in a `.keras` zip, or as shards with an index."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from loadstone._errors import FormatError
from loadstone._formats.reading import WEIGHTS_SUFFIX, Input, decode_text
from loadstone._storage.zip import Archive
from loadstone._text import quoted
from loadstone._trees.contents import Contents

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS = "model.weights"
_SHARD = re.compile(r"_\d{5}\.weights\.h5$")


def read(file: Input) -> Contents | None:
    if _is_hdf5(file):
        return _read_hdf5(file)
    if file.archive is not None:
        return _read_archive(file, file.archive)
    if decode_text(file.head).lstrip().startswith("{"):
        if '.weights.h5"' in decode_text(file.head) or file.name.endswith(".weights.json"):
            return _read_shards(file, file.companion)
    return None


def _is_hdf5(file: Input) -> bool:
    """The signature may follow a block of 512 bytes, or of a higher power of two."""
    if file.head.startswith(_SIGNATURE) or file.head.startswith(_SIGNATURE, 512):
        return True
    places = [1 << power for power in range(10, 24) if (1 << power) + 8 <= file.source.size]
    named = file.name.lower().endswith((".h5", ".hdf5"))
    return named and any(file.source.read(place, 8) == _SIGNATURE for place in places)


def _read_hdf5(file: Input) -> Contents:
    from loadstone._formats.keras.hdf5 import describe

    return Contents("keras", *describe(file))


def _json(file: Input, what: str) -> dict[str, Any]:
    value = file.json(file.text(what), what)
    return value if type(value) is dict else {}


def _read_archive(file: Input, archive: Archive) -> Contents | None:
    names = [f"{_WEIGHTS}.{suffix}" for suffix in ("h5", "json", "npz")]
    paths = [path for path in archive.entries if path.rpartition("/")[2] in names]
    if not paths:
        return None
    path = min(paths, key=lambda path: (path.count("/"), path))
    root = path[: path.rfind("/") + 1]
    own = (root + _WEIGHTS, f"{root}assets/", "__MACOSX/")
    others = [name for name in archive.entries if not name.startswith(own)]
    if any(WEIGHTS_SUFFIX.search(name) and not _SHARD.search(name) for name in others):
        return None  # an archive of several checkpoints

    def member(name: str) -> Input:
        return file.inner(archive.member(root + name))

    if path.endswith(".npz"):
        raise FormatError(
            file.label,
            "this Keras archive keeps its weights as pickles in an .npz, which loadstone does not "
            "read. Save the model again with the default weights format.",
        )
    weights = member(path.removeprefix(root))
    contents = _read_hdf5(weights) if path.endswith(".h5") else _read_shards(weights, member)
    if contents is None:
        raise file.damaged("its index of shards has no weight_map")
    metadata = dict(contents.metadata)
    if f"{root}metadata.json" in archive:
        metadata |= _json(member("metadata.json"), "its metadata.json")
    if f"{root}config.json" in archive:  # under the name that an .h5 file gives it
        metadata["model_config"] = member("config.json").text("its config.json")
    return Contents("keras", contents.tree, metadata, [archive.members])


def _read_shards(index: Input, find: Callable[[str], Input]) -> Contents | None:
    """The index maps each layer's group to the file, or the files, that hold its variables."""
    places = _json(index, "the index").get("weight_map")
    if type(places) is not dict:
        return None
    names = set()
    for files in places.values():
        for name in files if type(files) is list else [files]:
            if type(name) is not str:
                raise index.damaged("its weight_map does not map layers to file names")
            names.add(name)
    tree: dict[str, Any] = {}
    for name in sorted(names):
        part = _read_hdf5(find(name)).tree
        if repeated := next((path for path in part if path in tree), None):
            raise index.damaged(f"two of its shards hold {quoted(repeated)}")
        tree |= part
    held = {path.rpartition("/")[0] for path in tree}
    if absent := next((group for group in places if group.strip("/") not in held), None):
        raise index.damaged(f"it lists {quoted(absent)}, which none of its shards holds")
    return Contents("keras", tree)
