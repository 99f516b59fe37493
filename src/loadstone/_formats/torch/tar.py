"""PyTorch's first container: a tar of storages, a table of tensors, and the pickle."""

from __future__ import annotations

import re
import struct
from typing import Any

from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH, storage_view
from loadstone._formats.torch.storages import make_storage, storage_kind, unknown_kind
from loadstone._formats.torch.tensors import first_tensor
from loadstone._pickles.machine import unpickle
from loadstone._pickles.objects import Builder
from loadstone._storage.base import Source, Window
from loadstone._tensors.tensor import Tensor
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

_BLOCK = 512
_NEEDED = ("storages", "tensors", "pickle")
_MOST_HEADERS = 32  # torch wrote four members, each perhaps after an extended header


def read(file: Input) -> Contents | None:
    if file.head[257:262] != b"ustar":
        return None
    members = _members(file)
    if not all(name in members for name in _NEEDED):
        if "storages" in members or "sys_info" in members:
            raise file.damaged("the tar lacks its storages, its tensors or its pickle")
        return None
    objects = _storages(file, _Table(file, members["storages"]))
    objects |= _tensors(file, _Table(file, members["tensors"]), objects)

    def persistent(key: Any) -> Any:
        match key:
            case (Opaque() as kind, *_):
                return kind
            case int() | str() if len(str(key)) <= 20 and int(key) in objects:
                return objects[int(key)]
        raise file.damaged("the pickle refers to a tensor that is not in the file")

    return Contents("torch-tar", unpickle(members["pickle"], 0, file.usage, TORCH, persistent)[0])


def _members(file: Input) -> dict[str, Source]:
    """The standard tarfile would trust the sizes of extended headers."""
    members: dict[str, Source] = {}
    at, long_size = 0, None
    for _ in range(_MOST_HEADERS):
        if all(name in members for name in _NEEDED):
            break
        header = file.source.read(at, _BLOCK, "a header of the tar")
        if not any(header):
            break
        if _number(file, header[148:156]) != sum(header[:148] + b" " * 8 + header[156:]):
            raise file.damaged("a header of the tar fails its checksum")
        size = _number(file, header[124:136]) if long_size is None else long_size
        name, long_size = header[:100].partition(b"\0")[0].decode("latin-1"), None
        member = Window(file.source, at + _BLOCK, size, "a member of the tar")
        if header[156:157] == b"x":
            found = re.search(rb"\d+ size=(\d{1,19})\n", member.read(0, min(size, 4096)))
            long_size = int(found[1]) if found else None
        else:
            members[name.removeprefix("./")] = member
        at += _BLOCK + size + -size % _BLOCK
    return members


def _number(file: Input, field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if not re.fullmatch(rb"[0-7]*", digits):
        raise file.damaged("a header of the tar is garbled")
    return int(digits or b"0", 8)


class _Table:
    """A member in which pickles and raw numbers take turns."""

    def __init__(self, file: Input, source: Source) -> None:
        self._file, self._source, self._at = file, source, 0

    def value(self) -> Any:
        value, self._at = unpickle(self._source, self._at, self._file.usage, TORCH)
        return value

    def count(self) -> range:
        count = self.value()
        if type(count) is not int or not 0 <= count <= self._source.size:
            raise self._file.damaged("a table in the tar has no count")
        return range(count)

    def window(self, size: int) -> Window:
        window = Window(self._source, self._at, size, "a storage")
        self._at += size
        return window

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.window(struct.calcsize(layout)).read_all())


def _storages(file: Input, table: _Table) -> dict[int, Tensor]:
    storages: dict[int, Tensor] = {}
    for _ in table.count():
        match table.value():
            case (int(key), _, kind):
                known = storage_kind(kind)
                if known is None:
                    raise unknown_kind(file.label, kind)
                (count,) = table.numbers("<q")
                storages[key] = make_storage(table.window(count * known[0].itemsize), kind)
            case _:
                raise file.damaged("its table of storages is garbled")
    views = table.value()
    for view in views if type(views) is list else [None]:
        match view:
            case (int(key), int(root), offset, count) if root in storages:
                storages[key] = storage_view(storages[root], offset, count, file.label)
            case _:
                raise file.damaged("its table of storage views is garbled")
    return storages


def _tensors(file: Input, table: _Table, storages: dict[int, Tensor]) -> dict[int, Tensor]:
    builder, tensors = Builder(file.label, file.usage, TORCH), {}
    for _ in table.count():
        match table.value():
            case (int(key), None | int() as storage, _) if storage is None or storage in storages:
                (rank,) = table.numbers("<I4x")
                file.limits._check("rank", rank, file.label, "the rank of a tensor")
                *layout, offset = table.numbers(f"<{2 * rank + 1}q")
                base = None if storage is None else storages[storage]
                tensors[key] = first_tensor(builder, (base, offset, layout[:rank], layout[rank:]))
            case _:
                raise file.damaged("its table of tensors is garbled")
    return tensors
