"""Flax's msgpack: nested maps, with each array in an extension that holds its raw bytes."""

from __future__ import annotations

import struct
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, UINT8
from loadstone._engine.node import Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape
from loadstone._errors import DamagedError, FormatError
from loadstone._formats.reading import Input
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
# What Flax and Orbax leave in place of an array that they stored somewhere else.
_PLACEHOLDERS = ("//GDAPlaceholder:", "PLACEHOLDER://")

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: struct.Struct(f">{code}") for at, code in enumerate("fdBHIQbhiq")}
# The kind of value, and the width of the size that follows.
_SIZED = {
    **{0xC4: ("bin", 1), 0xC5: ("bin", 2), 0xC6: ("bin", 4)},
    **{0xC7: ("ext", 1), 0xC8: ("ext", 2), 0xC9: ("ext", 4)},
    **{0xD9: ("str", 1), 0xDA: ("str", 2), 0xDB: ("str", 4)},
    **{0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)},
}
# The kind of value and its size, for the tags that hold both.
_FIXED = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("str", size) for size in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
}


def read(file: Input) -> Contents | None:
    """Msgpack has no signature. A file is Flax's once an array turns up, or if all of it parses."""
    tag = file.head[0] if file.head else 0
    if (_FIXED.get(tag) or _SIZED.get(tag) or ("",))[0] not in ("map", "list", "ext"):
        return None
    walker = _Walker(file)
    try:
        tree = walker.value(1)
        if walker.at != file.source.size:
            raise file.damaged(f"{file.source.size - walker.at:,} bytes follow its last value")
    except RecursionError as error:
        raise file.limits._exceeded("depth", file.label, "its values nest too deeply") from error
    except DamagedError:
        if walker.sure:
            raise
        return None
    return Contents("flax", tree) if walker.sure or type(tree) is dict else None


class _Walker:
    """Reads msgpack a block at a time, and steps over the bytes of arrays."""

    def __init__(self, file: Input) -> None:
        self._file, self._source, self._limits = file, file.source, file.limits
        self._block, self._start = file.head, 0
        self._values = self._text = 0
        self.at, self.sure = 0, False

    def _take(self, size: int) -> bytes:
        at, source = self.at - self._start, self._source
        if at + size > len(self._block):
            source.require(self.at, size, "a value")
            ahead = min(source.root.run, 1 << 16, source.size - self.at)
            self._block, self._start, at = source.read(self.at, max(size, ahead)), self.at, 0
        self.at += size
        return self._block[at : at + size]

    def _garbled(self) -> DamagedError:
        return self._file.damaged(f"its msgpack is garbled at byte {self.at:,}")

    def _head(self) -> tuple[str, Any]:
        """The kind and size of the next value; or no kind, and the value itself."""
        tag = self._take(1)[0]
        if tag in _FIXED:
            return _FIXED[tag]
        if not 0x80 <= tag < 0xE0:
            return "", tag if tag < 0x80 else tag - 256
        if tag in _SIZED:
            kind, width = _SIZED[tag]
            return kind, int.from_bytes(self._take(width), "big")
        if tag in _NUMBERS:
            return "", _NUMBERS[tag].unpack(self._take(_NUMBERS[tag].size))[0]
        if tag in _CONSTANTS:
            return "", _CONSTANTS[tag]
        raise self._garbled()

    def _count(self, values: int) -> None:
        """Values are weighted by the time that they take."""
        self._values += values
        if self._values > self._limits.names:
            raise self._limits._exceeded("names", self._file.label, "it has too many values")

    def _bytes(self, size: int) -> bytes:
        self._source.require(self.at, size, "a value")
        self._text += size
        self._limits._check("header_bytes", self._text, self._file.label, "the size of its text")
        return self._take(size)

    def value(self, depth: int) -> Any:
        kind, size = self._head()
        if not kind:
            return size
        if kind == "bin":
            return self._bytes(size)
        if kind == "str":
            return self._string(size)
        self._limits._check("depth", depth, self._file.label, "the nesting of its values")
        if kind == "ext":
            return self._extension(size, depth)
        self._source.require(self.at, size, "a container")
        self._count(size * (1 if kind == "list" else 2) + 2)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        items = {}
        for _ in range(size):
            key = self.value(depth + 1)
            if type(key) not in (str, bytes, int, float, bool, type(None)) or key in items:
                raise self._garbled()
            items[key] = self.value(depth + 1)
        return self._rejoin(items) if _CHUNKED in items else items

    def _string(self, size: int) -> Any:
        self._count(2)
        try:
            text = self._bytes(size).decode()
        except UnicodeDecodeError as error:
            raise self._garbled() from error
        if text.startswith(_PLACEHOLDERS):
            return self._unreadable((), "its values are in a TensorStore beside this file")
        return text

    def _unreadable(self, shape: tuple[int, ...], why: str) -> Tensor:
        self._count(12)
        cause = f"{why}, which loadstone does not read. Leave the tensor out."
        return Tensor(Unreadable(shape, UINT8, FormatError(self._file.label, cause)))

    def _extension(self, size: int, depth: int) -> Any:
        code = self._take(1)[0]
        end = self.at + size
        self._count(6)
        if code in (_ARRAY, _SCALAR):
            value = self._array(depth, scalar=code == _SCALAR)
        elif code == _COMPLEX:
            match self.value(depth + 1):
                case [float(real), float(imaginary)]:
                    value = complex(real, imaginary)
                case _:
                    raise self._garbled()
        else:
            value = Opaque("msgpack.ExtType", (code, self._bytes(size)))
        if self.at != end:
            raise self._garbled()
        return value

    def _array(self, depth: int, *, scalar: bool) -> Any:
        if self._head() != ("list", 3):
            raise self._garbled()
        shape = self._file.usage.shape(self.value(depth + 1), self._file.label, "an array")
        self._count(len(shape))
        name, (kind, size) = self.value(depth + 1), self._head()
        if type(name) is not str or kind not in ("bin", "str"):
            raise self._garbled()
        self.sure, dtype = True, DTYPES.get(name)
        self._source.require(self.at, size, "an array")
        if dtype and size != prod(shape) * dtype.itemsize:
            raise self._file.damaged("an array's data does not fit its shape")
        if dtype and scalar and not shape:
            return np.frombuffer(self._take(size), dtype.numpy)[0]
        if not dtype and (scalar or name.startswith(("str", "bytes"))):
            return Opaque("numpy.ndarray", (name, shape, self._bytes(size)))
        self.at += size
        if not dtype:
            return self._unreadable(shape, f"it has the dtype {quoted(name)}")
        return Tensor(Stored(self._source, self.at - size, dtype, shape))

    def _rejoin(self, items: dict[Any, Any]) -> Tensor:
        """An array of over a gibibyte is saved as flat pieces."""
        sizes, chunks = (self._numbered(items.get(key)) for key in ("shape", "chunks"))
        shape = self._file.usage.shape(sizes, self._file.label, "an array")
        tiles: list[Tile] = []
        start = 0
        for chunk in chunks:
            if type(chunk) is not Tensor or type(node_of(chunk)) not in (Stored, Unreadable):
                raise self._garbled()
            tiles.append(((start,), node_of(chunk)))
            start += prod(chunk.shape)
        if not tiles:
            raise self._garbled()
        flat = Tiled((prod(shape),), tiles[0][1].dtype, tiles, self._file.label, "an array")
        return Tensor(reshape(flat, shape))

    def _numbered(self, items: Any) -> list[Any]:
        if type(items) is not dict or not all(str(at) in items for at in range(len(items))):
            raise self._garbled()
        return [items[str(at)] for at in range(len(items))]
