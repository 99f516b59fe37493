"""The items of a distributed checkpoint. Each is a whole torch file inside a rank's file."""

from __future__ import annotations

from math import prod

from loadstone._dtypes import UINT8, DType
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._formats.reading import Input
from loadstone._formats.torch import legacy, zip
from loadstone._limits import Limits, LimitUsage
from loadstone._numpy import Array
from loadstone._storage import zstd
from loadstone._storage.base import Source, Window
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._trees.contents import Contents

_WRAPPING = 1 << 20  # far more than the zip adds to a chunk


def _open(source: Source, usage: LimitUsage) -> Contents:
    file = Input(source, "", Folder(source.name), usage, [])
    contents = zip.read(file) or legacy.read(file)
    if contents is None:
        raise file.damaged("an item is not where the checkpoint's .metadata says it is")
    usage.opcodes += 16 * len(file.archive.entries) if file.archive else 0  # items may overlap
    return contents


def read_value(stored: Source, usage: LimitUsage, *, compressed: bool) -> Contents:
    """An item that is not a tensor, though it may hold some."""
    if compressed:
        limits, file = usage.limits, stored.name
        data = zstd.decompress(stored, max(0, limits.pickle_bytes - usage.pickle_bytes))
        if data is None:
            raise limits._exceeded("pickle_bytes", file, "its compressed values are too large")
        usage.pickle_bytes += len(data)
        verify, stored = stored.root.verify, Memory(data, file)
        stored.root.verify = verify
    return _open(stored, usage)


class Chunk(Window):
    """The bytes of an item that should hold a tensor. It is opened when first read."""

    __slots__ = ("_compressed", "_dtype", "_limits", "_opened", "_shape")

    def __init__(
        self, place: Window, shape: Shape, dtype: DType, limits: Limits, *, compressed: bool
    ) -> None:
        super().__init__(place.parent, place.start, place.size)
        self._shape, self._dtype, self._limits = shape, dtype, limits
        self._compressed = compressed
        self._opened: dict[None, tuple[Node, Contents]] = {}

    def opened(self) -> tuple[Node, Contents]:
        # Threads must agree on one result, or their reads would not add up to its checksum.
        return self._opened.get(None) or self._opened.setdefault(None, self._read())

    def _read(self) -> tuple[Node, Contents]:
        source: Source = Window(self.parent, self.start, self.size)
        if self._compressed:
            size = prod(self._shape) * self._dtype.itemsize
            decoded = zstd.Zstandard.of_unknown_size(source, 2 * size + _WRAPPING)
            if decoded is None:
                raise DamagedError(
                    self.name, f"a chunk does not decompress to its size. {GET_AGAIN}"
                )
            source = decoded
        contents = _open(source, LimitUsage(self._limits))
        tensor = contents.tree
        if type(tensor) is not Tensor or (tensor.shape, dtype_of(tensor)) != self._kind():
            raise DamagedError(
                self.name, f"a chunk is not what the checkpoint's .metadata says. {GET_AGAIN}"
            )
        return node_of(tensor), contents

    def _kind(self) -> tuple[Shape, DType]:
        return self._shape, self._dtype

    def guard(self) -> Source | None:
        leaf = next(self.opened()[0].leaves())
        return leaf.source.guard() if isinstance(leaf, Stored) else None

    def records(self) -> list[Source]:
        return [source for records in self.opened()[1].records for source in records()]


class Chunked(Node):
    """The tensor in a chunk."""

    __slots__ = ("_chunk",)

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self.shape, self.dtype = chunk._kind()

    def inputs(self) -> tuple[Node, ...]:
        return (Stored(self._chunk, 0, UINT8, (self._chunk.size,)),)

    def weight(self) -> int:
        return self.dtype.itemsize

    def problem(self) -> None:
        return None

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        self._chunk.opened()[0].fill(box, out, reader)
