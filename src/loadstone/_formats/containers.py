"""Checkpoints that other files hold: as members of an archive, or as bytes in a pickle."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from loadstone._dtypes import UINT8
from loadstone._engine.node import Unreadable
from loadstone._errors import FormatError, LimitError, LoadstoneError, SourceError, diverted, warn
from loadstone._formats import impostors
from loadstone._formats.reading import WEIGHTS_SUFFIX, Input
from loadstone._pickles import embedded
from loadstone._storage.archives import ArchiveFolder, Member
from loadstone._storage.base import Source
from loadstone._storage.folders import Folder
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents
from loadstone._trees.naming import holds_tensors, unique

Read = Callable[[Input], Contents | None]
"""`table.try_read`, which calls this module in its turn."""

_NO_WEIGHTS = re.compile(
    r"\.(jsonl?|txt|md|rst|ya?ml|toml|ini|cfg|pyc?|ipynb|sh|log|csv|tsv|html|pdf|png|jpe?g|gif|svg"
    r"|wav|mp[34]|jinja|tiktoken|vocab|spm|meta|pbtxt|lock|sha\d*|md5)$"
    r"|(tokenizer|spiece|sentencepiece)[^/]*\.model$|events\.out\.[^/]*$"
    r"|(saved_model|fingerprint|keras_metadata)\.pb$|(^|/)(\.git/|checkpoint$)",
    re.IGNORECASE,
)
_SHARD_DATA = re.compile(r"\.data-\d{5}-of-\d{5}$|\.onnx[._]data$")
_LARGE = 1024  # a smaller member in no known format is a version, a flag or the like
_FILE_COST = 200  # in opcodes, by the time that trying the formats takes


def candidates(folder: ArchiveFolder) -> list[str]:
    """The paths of the members that may hold weights."""
    return [path for path in folder.paths() if not _NO_WEIGHTS.search(path)]


def read_members(file: Input, folder: ArchiveFolder, read: Read) -> Contents | None:
    """Every checkpoint in an archive, under its path less the suffix. None if there is none."""
    found = dict(_checkpoints(file, folder, read))
    if len(found) < 2 and not _is_baselines(folder):
        return next(iter(found.values()), None)
    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for path, contents in found.items():
        stem = WEIGHTS_SUFFIX.sub("", path)
        tree[unique(path if stem in tree else stem, repeats, tree)] = contents.tree
    records = [record for contents in found.values() for record in contents.records]
    metadata = {}
    if _is_baselines(folder):
        metadata["data"] = file.member(folder, "data").text("its data")
    return Contents("archive", tree, metadata, records) if tree else None


def _is_baselines(folder: ArchiveFolder) -> bool:
    """Stable-Baselines keeps an agent's settings as JSON, in a member with no suffix."""
    return folder.has("data") and (folder.has("policy.pth") or folder.has("parameter_list"))


def _checkpoints(file: Input, folder: ArchiveFolder, read: Read) -> Iterator[tuple[str, Contents]]:
    used: set[str] = set()  # by another member, as its shards or external data
    unknown: list[Input] = []
    for path in sorted(candidates(folder), key=_reading_order):
        if folder.describe(path) in used:
            continue
        file.usage.charge(_FILE_COST, file.label, "it holds too many files")
        member, opened = file.member(folder, path), len(file.roots)
        contents = read_any(member, read)
        used.update(root.label for root in file.roots[opened:])
        if contents is None:
            unknown.append(member)
        else:
            yield path, contents
    unknown = [member for member in unknown if member.label not in used]
    for member in unknown:
        if WEIGHTS_SUFFIX.search(member.name) or impostors.is_weights(member):
            raise impostors.explain(member)
    if unread := [m.name for m in unknown if m.source.size >= _LARGE and not impostors.is_text(m)]:
        warn(f"{file.label}: {some(unread)} are in no format that loadstone reads.")


def _reading_order(path: str) -> bool:
    """Raw data could pass for any format, so the files that would claim it come first."""
    return bool(_SHARD_DATA.search(path)) or not WEIGHTS_SUFFIX.search(path)


def read_any(file: Input, read: Read) -> Contents | None:
    """A checkpoint, or an archive of them."""
    contents = read(file)
    if contents is None and not impostors.is_weights(file) and file.members is not None:
        return read_members(file, file.members.innermost(), read)
    return contents


def read_embedded(file: Input, read: Read, data: Source) -> Any:
    """The tree in bytes that a pickle holds, or None if they are just bytes."""
    file.usage.charge(_FILE_COST, file.label, "it holds too many files")
    root = Member(data, file.label)
    root.verify = data.root.verify
    inner = Input(root, "", Folder(file.label), file.usage, file.roots)
    warnings: list[str] = []
    token = diverted.set(warnings)
    try:
        inner.require_shallow()
        contents = read_any(inner, read)
        if contents is None and impostors.is_weights(inner):
            raise impostors.explain(inner)
    except LoadstoneError as error:
        return _unreadable(inner, error)
    finally:
        diverted.reset(token)
    if contents is None or not has_tensors(file, contents.tree):
        return None
    for message in warnings:
        warn(message)
    return contents.tree


def _unreadable(inner: Input, error: LoadstoneError) -> Tensor | None:
    """What stands for a checkpoint that cannot be read. None for bytes that only began like one."""
    head = inner.head
    names_arrays = embedded.PICKLE.match(head) and re.search(rb"numpy|torch", head)
    is_file = embedded.SURE.match(head) or names_arrays
    if type(error) is SourceError or (
        isinstance(error, LimitError) and (is_file or inner.is_packed)
    ):
        raise error
    if not is_file:
        return None
    error = error._about("a file that its pickle holds as bytes")
    return Tensor(Unreadable((inner.source.size,), UINT8, error), "embedded")


def has_tensors(file: Input, tree: Any) -> bool:
    charge = partial(file.usage.charge, file=file.label, what="it holds too many values")
    return holds_tensors(tree, charge)


def refuse_opaque_model(file: Input, contents: Contents) -> None:
    """Refuse an object that is mostly bytes and has no tensors, as a pickled XGBoost model is."""
    plain = ("builtins", "_codecs", "collections", "copyreg")
    classes = [".".join(name) for name in file.usage.imports if name[0] not in plain]
    if classes and not has_tensors(file, contents.tree):
        raise FormatError(
            file.label,
            f"it holds no tensors: its pickle gives {quoted(classes[0])} its state as bytes, in no "
            "format that loadstone reads. Load it with the library that wrote it.",
        )
