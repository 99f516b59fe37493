"""The parts of a tar and of a distributed checkpoint, as torch's loaders see them."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator

from loadstone._errors import FormatError
from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH
from loadstone._limits import LimitUsage
from loadstone._pickles.machine import unpickle
from loadstone._storage import zstd
from loadstone._storage.base import Source, Window
from loadstone._storage.memory import Memory
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque, attributes

_HEADERS = 1 << 18  # bytes in all; torch's own take a few thousand


class _Headers(io.RawIOBase):
    """tarfile trusts the sizes of extended headers, so what it may read is capped."""

    def __init__(self, source: Source) -> None:
        self._source, self._at, self._left = source, 0, _HEADERS

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset
        return offset

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> bytes:
        self._left -= abs(size)
        if self._left < 0 or size < 0:
            raise FormatError(self._source.name, "the tar has more headers than a checkpoint's.")
        size = min(size, self._source.size - self._at)
        if size <= 0:
            return b""
        self._at += size
        return self._source.read(self._at - size, size)


def tar_members(file: Input) -> list[tuple[str, Source]]:
    """By the standard tarfile, as in torch. Repeats are included; none if it is not a tar."""
    infos: list[tarfile.TarInfo] = []
    try:
        with tarfile.open(fileobj=_Headers(file.source), mode="r:") as archive:
            infos += archive
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        if infos or not isinstance(error, tarfile.ReadError):
            raise file.damaged("a header of the tar is garbled") from error
    for info in infos:
        if not info.isdir() and (not info.isreg() or info.issparse()):
            raise FormatError(file.label, f"the tar's {quoted(info.name)} is not a plain file.")
    return [(info.name, Window(file.source, info.offset_data, info.size)) for info in infos]


def distributed_items(file: Input) -> Iterator[Source]:
    """All that a `.metadata` points to, used by a tensor or not. Each goes to torch.load."""
    record = unpickle(file.source, 0, LimitUsage(file.limits), TORCH)[0]
    places = (attributes(record) or {}).get("storage_data") if type(record) is Opaque else None
    if type(places) is not dict:
        raise file.damaged("it is not the .metadata that torch writes")
    files: dict[str, Source] = {}
    for place in places.values():
        match attributes(place) if type(place) is Opaque else None:
            case {"relative_path": str(path), "offset": int(at), "length": int(size), **rest}:
                if path not in files:
                    files[path] = file.companion(path).source
                item = Window(files[path], at, size, "an item")
                yield _unpacked(file, item) if rest.get("transform_descriptors") else item
            case _:
                raise file.damaged("it does not say where an item is")


def _unpacked(file: Input, item: Source) -> Source:
    most = max(file.limits.pickle_bytes, 4 * item.size)
    data = zstd.decompress(item, most)
    if data is None:
        raise file.limits._exceeded("pickle_bytes", item.name, "a compressed item is too large")
    return Memory(data, item.name)
