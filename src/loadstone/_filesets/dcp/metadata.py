"""Distributed checkpoints: `.metadata` says where each rank put its chunks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.threads import run_all
from loadstone._errors import FormatError
from loadstone._filesets.dcp.chunks import Chunk, Chunked, read_value
from loadstone._formats import safetensors
from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH
from loadstone._formats.torch.tensors import dtype_name, stored_dtype, typed, unknown_dtype
from loadstone._pickles.machine import unpickle
from loadstone._pickles.objects import Builder
from loadstone._storage.base import Source, Window
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._tensors.tiled import Tiled
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique
from loadstone._trees.opaque import Opaque, attributes

_METADATA = re.compile(r"torch\.distributed\.(_shard\.)?checkpoint\.metadata\.Metadata")
_TOGETHER = 1 << 18
_OF_RANK = re.compile(r"__([0-9]{1,9})\.metadata")


class _Place(NamedTuple):
    path: str
    offset: int
    length: int
    compressed: bool


@dataclass
class _Entry:
    """A tensor and its chunks by origin, or, with no shape, a value and its one place."""

    name: str
    path: Any
    shape: Shape | None = None
    dtype: str = ""
    chunks: dict[Shape, tuple[Shape, _Place]] = field(default_factory=dict)


def _is_metadata(tree: Any) -> bool:
    return type(tree) is Opaque and bool(_METADATA.fullmatch(tree._type_name))


def from_metadata(file: Input, tree: Any) -> Contents | None:
    """The checkpoint that a plain pickle describes, if it is such a `.metadata`."""
    if not _is_metadata(tree):
        return None
    entries: dict[tuple[str, Shape | None, str], _Entry] = {}
    for part, metadata in [(file, tree), *_other_ranks(file)]:
        for entry in _Metadata(part, metadata).entries():
            # Ranks that do not coordinate each write what they all hold. The first copy serves.
            known = entries.setdefault((entry.name, entry.shape, entry.dtype), entry)
            known.chunks = {**entry.chunks, **known.chunks}
    files = _Files(file, list(entries.values()))
    values = files.read(list(entries.values()))
    return Contents("torch-dcp", _nest(list(entries.values()), values), records=files.records)


def _other_ranks(file: Input) -> list[tuple[Input, Any]]:
    own = _OF_RANK.fullmatch(file.name.rpartition("/")[2])
    if not own:
        return []
    ranks = {int(found[1]) for name in file.folder.names() if (found := _OF_RANK.fullmatch(name))}
    if not ranks:  # a folder that cannot be listed
        while file.folder.has(f"__{len(ranks)}.metadata"):
            ranks.add(len(ranks))
    # A gap means that a rank's file is missing, and asking for it says so.
    parts = [
        file.companion(f"__{rank}.metadata") for rank in range(len(ranks)) if rank != int(own[1])
    ]
    return [(part, unpickle(part.source, 0, file.usage, TORCH)[0]) for part in parts]


class _Metadata:
    """One pickled `Metadata`, with nothing in it taken on trust."""

    def __init__(self, file: Input, record: Any) -> None:
        self._file, self._record = file, record
        self._charge = Builder(file.label, file.usage, TORCH).charge
        self._places: dict[tuple[str, Shape], Any] = {}
        for index, info in self._get(record, "storage_data", dict).items():
            origin = self._get(index, "offset", tuple, type(None)) or ()
            self._places[self._get(index, "fqn", str), self._shape(origin)] = info

    def _garbled(self) -> Exception:
        return self._file.damaged("it is not the .metadata that torch writes")

    def _get(self, record: Any, name: str, *kinds: type) -> Any:
        state = attributes(record) if type(record) is Opaque else None
        if state is None or type(state.get(name)) not in kinds:
            raise self._garbled()
        return state.get(name)

    def _shape(self, sizes: Any) -> Shape:
        return self._file.usage.shape(sizes, self._file.label)

    def _place(self, name: str, origin: Shape) -> _Place:
        info = self._places.get((name, origin))
        if info is None:
            raise self._file.damaged(f"it does not say where a part of {quoted(name)} is")
        steps = self._get(info, "transform_descriptors", list, tuple, type(None)) or ()
        if steps and (len(steps) > 1 or type(steps[0]) is not str):
            raise self._unknown("several transforms")
        if steps and not re.fullmatch(r"stream\.zstd(/1(\..*)?)?", steps[0]):
            raise self._unknown(f"the transform {quoted(steps[0])}")
        offset, length = self._get(info, "offset", int), self._get(info, "length", int)
        return _Place(self._get(info, "relative_path", str), offset, length, bool(steps))

    def _unknown(self, what: str) -> FormatError:
        return FormatError(
            self._file.label,
            f"its data went through {what}, and loadstone can undo only Zstandard. Save it again "
            "without that extension.",
        )

    def entries(self) -> list[_Entry]:
        paths = attributes(self._record) or {}
        paths = paths["planner_data"] if type(paths.get("planner_data")) is dict else {}
        entries = []
        for name, item in self._get(self._record, "state_dict_metadata", dict).items():
            if type(name) is not str or type(item) is not Opaque:
                raise self._garbled()
            self._charge(64)
            entry = _Entry(name, paths.get(name))
            if item._type_name.endswith(".BytesStorageMetadata"):
                entry.chunks[()] = (), self._place(name, ())
            else:
                self._describe(entry, item)
            entries.append(entry)
        return entries

    def _describe(self, entry: _Entry, item: Opaque) -> None:
        properties = self._get(item, "properties", Opaque)
        state = properties._state
        dtype = (
            state[0] if type(state) is tuple and state else self._get(properties, "dtype", Opaque)
        )
        entry.shape, entry.dtype = self._shape(self._get(item, "size", tuple)), dtype_name(dtype)
        for chunk in self._get(item, "chunks", list):
            self._charge(8)
            origin, sizes = (
                self._shape(self._get(chunk, key, tuple, list)) for key in ("offsets", "sizes")
            )
            if 0 not in sizes:  # a rank left with nothing may share its origin with another
                known = entry.chunks.setdefault(origin, (sizes, self._place(entry.name, origin)))
                if known[0] != sizes:
                    raise self._file.damaged(f"the chunks of {quoted(entry.name)} overlap")


class _Files:
    """The ranks' files."""

    def __init__(self, file: Input, entries: list[_Entry]) -> None:
        self._file, self._builder = file, Builder(file.label, file.usage, TORCH)
        self.records: list[Callable[[], Sequence[Source]]] = []
        self._tables: dict[tuple[str, int], Any] = {}
        self._files = {place.path: file for entry in entries for _, place in entry.chunks.values()}

        def find(path: str) -> None:
            self._files[path] = file.companion(path)

        run_all(find, list(self._files), file.source.root.threads or 1)

    def _window(self, name: str, place: _Place) -> Window:
        source = self._files[place.path].source
        return Window(source, place.offset, place.length, f"a part of {quoted(name)}")

    def read(self, entries: list[_Entry]) -> list[Any]:
        values = {}
        places = sorted((e.chunks[()][1], at) for at, e in enumerate(entries) if e.shape is None)
        for run in _neighbours(places):
            first, last = run[0][0], run[-1][0]
            span = first._replace(length=last.offset + last.length - first.offset)
            root, start, end = self._window(entries[run[-1][1]].name, span).extent(0, span.length)
            with root.holding(start, end) if span.length <= _TOGETHER else nullcontext():
                for place, at in run:
                    values[at] = self._value(entries[at].name, place)
        return [
            values[at] if entry.shape is None else self._tensor(entry, entry.shape)
            for at, entry in enumerate(entries)
        ]

    def _value(self, name: str, place: _Place) -> Any:
        self._builder.charge(64)
        stored = self._window(name, place)
        contents = read_value(stored, self._file.usage, compressed=place.compressed)
        self.records += contents.records
        return contents.tree

    def _tensor(self, entry: _Entry, whole: Shape) -> Tensor:
        dtype = stored_dtype(entry.dtype)
        if dtype is None:
            return unknown_dtype(self._builder, whole, entry.dtype)
        tiles = [
            (origin, self._chunk(entry, shape, dtype, place))
            for origin, (shape, place) in entry.chunks.items()
        ]
        shapes = zip(whole, *(part.shape for _, part in tiles), strict=False)
        cut = sum(len(set(sizes)) > 1 for sizes in shapes)
        self._builder.charge(len(tiles) * 4 << min(cut, 8))  # the check of the tiles' corners
        node = Tiled(whole, dtype, tiles, self._file.label, f"tensor {quoted(entry.name)}")
        return typed(tiles[0][1] if len(tiles) == 1 else node, entry.dtype)

    def _chunk(self, entry: _Entry, shape: Shape, dtype: DType, place: _Place) -> Node:
        file, stored = self._file, self._window(entry.name, place)
        size = prod(shape) * dtype.itemsize
        if size == place.length and not place.compressed:  # no room for a zip around it
            return self._from_table(entry.name, shape, dtype, place)
        what = f"a chunk of {quoted(entry.name)}"
        if error := file.usage.expand(place.length, size, file.label, what):
            return Unreadable(shape, dtype, error)
        chunk = Chunk(stored, shape, dtype, file.limits, compressed=place.compressed)
        self.records.append(chunk.records)
        return Chunked(chunk)

    def _from_table(self, name: str, shape: Shape, dtype: DType, place: _Place) -> Node:
        """With the safetensors option, all of a file's chunks give the offset of one table."""
        key, file = place[:2], self._files[place.path]
        if key not in self._tables:
            rest = Window(file.source, place.offset, file.source.size - place.offset)
            contents = safetensors.read(file.inner(rest))
            self._tables[key] = contents.tree if contents and type(contents.tree) is dict else {}
        tensor = self._tables[key].get(name)
        if type(tensor) is not Tensor or (tensor.shape, dtype_of(tensor)) != (shape, dtype):
            raise file.damaged(f"a chunk of {quoted(name)} is not what the .metadata says")
        return node_of(tensor)


def _neighbours(places: list[tuple[_Place, int]]) -> list[list[tuple[_Place, int]]]:
    """Runs of small values that follow one another, so that each run takes one read."""
    runs: list[list[tuple[_Place, int]]] = []
    follows = None
    for place, at in places:
        end = place.offset + place.length
        if place[:2] != follows or end - runs[-1][0][0].offset > _TOGETHER:
            runs.append([])
        runs[-1].append((place, at))
        follows = place.path, end
    return runs


def _nest(entries: list[_Entry], values: list[Any]) -> dict[Any, Any]:
    """Undo the planner's flattening, wherever that keeps the name."""
    tree: dict[Any, Any] = {}
    made: dict[int, tuple[dict[Any, Any], Any]] = {}  # each new dict's parent and key there
    repeats: dict[str, int] = {}
    for entry, value in zip(entries, values, strict=True):
        *folders, last = entry.path if _spells(entry.path, entry.name) else (entry.name,)
        node = tree
        for key in folders:
            if key not in node:
                node[key] = {}
                made[id(node[key])] = node, key
            elif id(node[key]) not in made:
                node, last = tree, entry.name
                break
            node = node[key]
        node[unique(str(last), repeats, node) if last in node else last] = value
    for parent, key in reversed(made.values()):
        items = parent[key]
        if all(type(index) is int and 0 <= index < len(items) for index in items):
            parent[key] = [items[index] for index in range(len(items))]
    return tree


def _spells(path: Any, name: str) -> bool:
    if type(path) is not tuple or not 0 < len(path) <= min(len(name) + 1, 64):
        return False
    if not all(type(key) is str or (type(key) is int and 0 <= key < 1 << 32) for key in path):
        return False
    keys = list(map(str, path))
    return sum(map(len, keys)) <= len(name) and ".".join(keys) == name
