"""One rank's file of a distributed checkpoint, which stands for the whole.

Its content is that of a plain torch or safetensors file, so only its name tells.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from loadstone._errors import FormatError, MissingPartError
from loadstone._formats.reading import Input
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted
from loadstone._trees.contents import Contents

SHARD = re.compile(r"shard-([0-9]{5})-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_DATA = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_METADATA = re.compile(r"(__[0-9]+)?\.metadata")
_RANKS_IN_LIMIT = 32  # one .metadata describes every rank's chunks, so its limits grow with them
_PLACES = "DCP_SHARDING_INFO"


def read(file: Input) -> Contents | None:
    if found := _DATA.fullmatch(file.name):
        return _through_metadata(file, found[1])
    if _METADATA.fullmatch(file.name) and b"checkpoint.metadata" in file.head:
        return read_metadata(file)
    if SHARD.fullmatch(file.name) and f'"{_PLACES}"'.encode() in file.head:
        return _join_shards(file)
    return None


def _through_metadata(file: Input, rank: str) -> Contents:
    name = next(filter(file.folder.has, (".metadata", f"__{rank}.metadata")), None)
    if name is None:
        raise MissingPartError(
            file.label,
            "it is one part of a distributed checkpoint, whose '.metadata' is missing. Copy that "
            "hidden file into the same folder; without it, the save may never have finished.",
        )
    return read_metadata(file.companion(name))


def read_metadata(file: Input) -> Contents:
    """The whole checkpoint that a `.metadata` describes."""
    from loadstone._filesets.dcp.metadata import from_metadata
    from loadstone._formats import table

    file = _with_limits_for_ranks(file)
    contents = from_metadata(file, table.read(file).tree)
    if contents is None:
        raise file.damaged("it is not the .metadata that torch writes")
    return contents


def _with_limits_for_ranks(file: Input) -> Input:
    if file.source.size < file.limits.opcodes // 64:  # too small to come near them: no listing
        return file
    ranks = {found[1] for name in file.folder.names() if (found := _DATA.fullmatch(name))}
    times, limits = 1 + len(ranks) // _RANKS_IN_LIMIT, file.limits
    usage = file.usage.for_part()
    usage.limits = replace(
        limits, opcodes=limits.opcodes * times, pickle_bytes=limits.pickle_bytes * times
    )
    return Input(file.source, file.name, file.folder, usage, file.roots)


def _join_shards(file: Input) -> Contents:
    """Torch's Hugging Face writer leaves no index, so a shape is as far as its chunks reach."""
    from loadstone._formats import safetensors

    names = [name for name in file.folder.names() if SHARD.fullmatch(name)]
    if not names:
        raise FormatError(
            file.label,
            "it holds one rank's parts of a distributed checkpoint, and its folder cannot be "
            "listed to find the rest. Download the folder and open that.",
        )
    parts: dict[str, dict[tuple[int, ...], Tensor]] = {}
    for shard in (file if name == file.name else file.companion(name) for name in names):
        contents = safetensors.read(shard)
        if contents is None or type(contents.tree) is not dict:
            raise shard.damaged("it is not a safetensors file")
        places = _places(shard, contents.metadata.get(_PLACES))
        for name, tensor in contents.tree.items():
            match places.get(name):
                case {"saved_offsets": list(at)} if (
                    type(tensor) is Tensor and len(at) == tensor.ndim
                ):
                    chunks = parts.setdefault(name, {})
                    origin = file.usage.shape(at, shard.label)
                    if origin not in chunks or not chunks[origin].nbytes:
                        chunks[origin] = tensor
                case _:
                    raise shard.damaged(f"its {_PLACES} does not place tensor {quoted(name)}")
    return Contents("torch-dcp", {name: _whole(file, name, parts[name]) for name in parts})


def _places(file: Input, text: Any) -> dict[str, Any]:
    places = file.json(text, f"its {_PLACES}") if type(text) is str else None
    return places if type(places) is dict else {}


def _whole(file: Input, name: str, chunks: dict[tuple[int, ...], Tensor]) -> Tensor:
    tiles: list[Tile] = [(origin, node_of(tensor)) for origin, tensor in chunks.items()]
    ends = [[at + n for at, n in zip(origin, node.shape, strict=True)] for origin, node in tiles]
    shape = file.usage.shape([max(axis) for axis in zip(*ends, strict=False)], file.label)
    node = Tiled(shape, tiles[0][1].dtype, tiles, file.label, f"tensor {quoted(name)}")
    return Tensor(node, next(iter(chunks.values())).encoding)
