"""Sets of shards with a JSON index, as on the Hugging Face Hub."""

from __future__ import annotations

import json
import re
from typing import Any

from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError, FormatError, warn
from loadstone._formats import entry, table
from loadstone._formats.reading import Input, decode_text
from loadstone._formats.writing import Document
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
    text = file.text("the index")
    if '"weight_map"' not in text and not file.name.endswith(".index.json"):
        return None
    index: dict[str, Any] = file.json(text, "the index")
    if "weight_map" not in index:
        return None
    places = index["weight_map"]
    if not isinstance(places, dict) or not all(type(name) is str for name in places.values()):
        raise file.damaged("its weight_map does not map tensor names to file names")
    return index


def read(file: Input) -> Contents | None:
    index = parse_index(file)
    if index is None:
        return None
    places: dict[str, str] = index["weight_map"]
    shards = dict.fromkeys(sorted(set(places.values())), Contents("safetensors", {}))

    def open_shard(name: str) -> None:
        shard = file.companion(name)
        if _is_json(shard):
            raise FormatError(shard.label, "a shard is JSON, not weights. Correct the index.")
        shards[name] = table.read(shard)

    run_all(open_shard, list(shards), file.source.root.threads or 1)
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
    if absent := [name for name in places if name not in tensors]:
        raise DamagedError(
            file.label,
            f"it puts {some(absent, 3)} in {quoted(places[absent[0]])}, where there is no such "
            "tensor. The shards and the index are from different saves; download them again.",
        )
    if unlisted:
        warn(f"{file.label}: the index does not list {some(unlisted)}, so they are left out.")
    own = index.get("metadata")
    text = own.get(entry.KEY) if isinstance(own, dict) else None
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
    places = {name: file for file, shard in shards.items() for name in shard.tensors}
    index = {"metadata": metadata, "weight_map": places}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()
