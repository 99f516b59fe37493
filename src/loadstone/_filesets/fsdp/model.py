"""The whole state of an FSDP checkpoint, nested as each rank's is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loadstone._errors import DamagedError, FormatError
from loadstone._filesets.fsdp import RANK_FILE, WORLD_SIZE, is_flat_parameter, sharded_kind
from loadstone._filesets.fsdp.shards import GATHER, Shards
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import ONE_SAVE, RankFile, RankReader
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents

Path = tuple[Any, ...]


def read_model(listing: Listing, parts: list[str]) -> Contents:
    reader = RankReader(listing, "an FSDP checkpoint")
    names = _rank_files(reader, parts)
    first = reader.read(names[0])
    tensors: dict[Path, Shards] = {}
    for path, value in _leaves(reader, first).items():
        tensors[path] = Shards(reader, _dotted(path))
        tensors[path].add(value)
    for file in reader.read_each(names[1:]):
        leaves = _leaves(reader, file)
        if odd := leaves.keys() ^ tensors.keys():
            shown = some(sorted(map(_dotted, odd)), 3)
            raise file.damaged(f"only one of this rank and rank 0 holds {shown}")
        for path, value in leaves.items():
            tensors[path].add(value)
    world_size = max((shards.world_size for shards in tensors.values()), default=0)
    if world_size > len(names):
        raise reader.missing(f"there are files of {len(names):,} of its {world_size:,} ranks")
    if len(names) > 1 and not any(shards.is_sharded for shards in tensors.values()):
        raise reader.unknown("plain tensors that do not say whether they are parts", GATHER)
    tree = _map_tensors(reader, first, lambda path, _: tensors[path].whole())
    return Contents("torch-fsdp", tree, {"ranks": len(names)}, reader.records)


def _rank_files(reader: RankReader, parts: list[str]) -> list[str]:
    """Every rank's file, in order."""
    found = [match for name in parts if (match := RANK_FILE.fullmatch(name))]
    start, end = found[0][1], found[0][3]
    by_rank = {int(match[2]): match[0] for match in found if (match[1], match[3]) == (start, end)}
    world = WORLD_SIZE.search(start)
    count = int(world[1]) if world else max(by_rank) + 1
    if len(by_rank) < len(found) or max(by_rank) >= count:
        raise DamagedError(
            reader.label, f"its FSDP rank files are not one set: {some(parts, 4)}. {ONE_SAVE}"
        )
    return reader.require(by_rank.get(rank, f"{start}{rank}{end}") for rank in range(count))


def _leaves(reader: RankReader, file: RankFile) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    _map_tensors(reader, file, leaves.setdefault)
    return leaves


def _map_tensors(reader: RankReader, file: RankFile, change: Callable[[Path, Any], Any]) -> Any:
    """A rank's state, with each tensor or shard replaced."""
    usage = reader.listing.usage.for_part()

    def visit(value: Any, path: Path) -> Any:
        usage.charge(16 + len(path), file.label, "it spells out to too many values")
        usage.limits._check("depth", len(path), file.label, "the nesting of its containers")
        if type(value) is Tensor or sharded_kind(value):
            if path and is_flat_parameter(path[-1]):
                raise _flat(reader, path)
            return change(path, value)
        if isinstance(value, dict):
            return {key: visit(child, (*path, key)) for key, child in value.items()}
        if type(value) in (list, tuple):
            return type(value)([visit(child, (*path, at)) for at, child in enumerate(value)])
        return value

    return visit(file.state, ())


def _flat(reader: RankReader, path: Path) -> FormatError:
    return FormatError(
        reader.label,
        f"this is an FSDP local state dict. It holds flat parameters ({quoted(_dotted(path))}) "
        "with no names or shapes, so the model cannot be rebuilt from it. Load it with the "
        "program that wrote it, and save a SHARDED_STATE_DICT or a FULL_STATE_DICT.",
    )


def _dotted(path: Path) -> str:
    return ".".join(str(key) if type(key) in (str, int) else "?" for key in path)
