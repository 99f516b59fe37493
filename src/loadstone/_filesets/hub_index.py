"""Sets of shards with a JSON index, as on the Hugging Face Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from loadstone._engine.threads import run_all
from loadstone._errors import (
    DamagedError,
    FormatError,
    LimitError,
    MismatchError,
    MissingFileError,
    MissingPartError,
    warn,
)
from loadstone._filesets.hub_names import missing_shards, parse_shard, shard_name
from loadstone._formats import entry, table
from loadstone._formats.reading import Input, decode_text
from loadstone._formats.writing import Document
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents
from loadstone._trees.naming import name_tensors


def _is_json(file: Input) -> bool:
    return re.match(r'\s*\{\s*"', decode_text(file.head)) is not None


def parse_index(file: Input) -> dict[str, Any] | None:
    """The index, with a sound `weight_map`; None if the file is not one."""
    if not _is_json(file):
        return None
    text = file.index_text("the index")
    if '"weight_map"' not in text and not file.name.endswith(".index.json"):
        return None
    if '.weights.h5"' in text:  # Keras' own kind, which its reader takes
        return None
    index: dict[str, Any] = file.json(text, "the index")
    if "weight_map" not in index:
        return None
    places = index["weight_map"]
    if not isinstance(places, dict) or not set(map(type, places.values())) <= {str}:
        raise file.damaged("its weight_map does not map tensor names to file names")
    return index


def read_shards(names: list[str], open_shard: Callable[[str], Input]) -> dict[str, Contents]:
    """Several at a time, where the first shows that reads are slow."""
    shards = dict.fromkeys(names, Contents("safetensors", {}))
    first = {name: open_shard(name) for name in names[:1]}

    def read_one(name: str) -> None:
        shard = first.get(name) or open_shard(name)
        if _is_json(shard):
            raise FormatError(shard.label, "a shard is JSON, not weights. Correct the index.")
        shards[name] = table.read(shard)

    threads = max((shard.source.root.threads for shard in first.values()), default=0)
    run_all(read_one, names, threads or 1)
    return shards


def _open_shard(index: Input, name: str) -> Input:
    try:
        shard = index.companion(name)
    except MissingFileError as error:
        raise MissingPartError(error._file, error._cause) from error
    shard.usage = index.usage.for_part()
    return shard


def _require_all_numbers(
    file: Input, names: list[str], tensors: dict[str, Tensor], stated: Any
) -> None:
    """An index that has lost a whole shard's entries still states the old total."""
    shards = [shard for shard in map(parse_shard, names) if shard]
    if type(stated) is not int or len(shards) < len(names) or len({s.total for s in shards}) != 1:
        return
    whole, _, total = shards[0]
    missing = missing_shards((shard.number for shard in shards), total)
    if missing and (size := sum(tensor.nbytes for tensor in tensors.values())) < stated:
        raise MissingPartError(
            file.label,
            f"it lists nothing in {quoted(shard_name(whole, missing[0], total))}, and its tensors "
            f"take {size:,} of the {stated:,} bytes that it states. Download it again or, if that "
            "is meant, correct its total_size.",
        )


def read(file: Input) -> Contents | None:
    index = parse_index(file)
    if index is None:
        return None
    places: dict[str, str] = index["weight_map"]
    shards = read_shards(sorted(set(places.values())), lambda name: _open_shard(file, name))
    tensors: dict[str, Tensor] = {}
    unlisted: dict[str, None] = {}
    metadata: dict[str, Any] = {}
    for shard, contents in shards.items():
        for name, tensor in name_tensors(contents.tree, file.limits, file.label).items():
            if places.get(name) == shard:
                tensors[name] = tensor
            elif name not in places:
                unlisted[name] = None
        metadata = {**contents.metadata, **metadata}
    if len(tensors) < len(places):
        absent = [name for name in places if name not in tensors]
        raise DamagedError(
            file.label,
            f"it puts {some(absent, 3)} in {quoted(places[absent[0]])}, where there is no such "
            "tensor. The shards and the index are from different saves; download them again.",
        )
    if unlisted:
        warn(f"{file.label}: the index does not list {some(unlisted)}, so they are left out.")
    own = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    _require_all_numbers(file, list(shards), tensors, own.get("total_size"))
    text = own.get(entry.KEY)
    tree = tensors if text is None else entry.tree_of(entry.parse(text, file), tensors, file)
    records = [record for contents in shards.values() for record in contents.records]
    return Contents(
        next((c.format for c in shards.values()), "safetensors"), tree, metadata, records
    )


def split(document: Document, most: int) -> list[Document]:
    """Fill shards in order, up to `most` bytes of tensors each. A larger tensor goes alone."""
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in document.stored.items():
        if groups[-1] and size + tensor.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return [Document(group, group, {}, document.metadata, document.checksums) for group in groups]


def render_index(document: Document, shards: dict[str, Document]) -> bytes:
    metadata: dict[str, Any] = {"total_size": sum(t.nbytes for t in document.stored.values())}
    if fields := entry.describe(document):
        metadata[entry.KEY] = entry.render(fields)
    files = {path.rpartition("/")[2]: shard for path, shard in shards.items()}
    places = {name: file for file, shard in files.items() for name in shard.tensors}
    index = {"metadata": metadata, "weight_map": places}
    data = (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()
    if len(data) > DEFAULT_LIMITS.names:  # a shorter one is within every limit
        _require_readable(data)
    return data


def _require_readable(index: bytes) -> None:
    file = Input(Memory(index), "index", Folder("index"), LimitUsage(DEFAULT_LIMITS), [])
    try:
        file.json(file.index_text("the index"), "the index")
    except LimitError as error:
        cause = str(error._cause).partition(". If you trust")[0]
        raise MismatchError(
            f"the shards could not be read back: {cause}. Shorten the names, or store the large "
            "values as arrays."
        ) from None
