"""The container before PyTorch 1.6: five pickles, then each storage after its length."""

from __future__ import annotations

from typing import Any

from loadstone._engine.stored import Stored
from loadstone._errors import GET_AGAIN, DamagedError, FormatError
from loadstone._formats.reading import Input
from loadstone._formats.torch.storages import make_storage, storage_kind, unknown_kind
from loadstone._formats.torch.vocabulary import VALUES
from loadstone._limits import LimitUsage
from loadstone._pickles.arrays import data_source
from loadstone._pickles.machine import unpickle
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._storage.base import Extent, Source, Window
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

_MAGIC = 0x1950A86A20F9469CFC6C
_SPELLINGS = (b"\x8a\x0a" + _MAGIC.to_bytes(10, "little"), b"L%dL\n" % _MAGIC)
_VERSION = 1001
# The magic number, the version and a description of the system, as torch nearly always writes them.
_PREAMBLE = (
    b"\x80\2%b.\x80\2M\xe9\3.\x80\2}q\0(X\x10\0\0\0protocol_versionq\1M\xe9\3"
    b"X\r\0\0\0little_endianq\2\x88X\n\0\0\0type_sizesq\3}q\4("
    b"X\5\0\0\0shortq\5K\2X\3\0\0\0intq\6K\4X\4\0\0\0longq\7K\4uu." % _SPELLINGS[0]
)
_FILE_COST, _PREAMBLE_COST, _STORAGE_COST = 350, 250, 12  # in opcodes, by the time that each takes


class _Data(Window):
    """A storage, placed once the pickles have been read. Its length is checked on first use."""

    __slots__ = ("_checked", "count")

    def __init__(self, parent: Source, count: int, itemsize: int) -> None:
        super().__init__(parent, 0, count * itemsize, "a storage")
        self.count, self._checked = count, False

    def origin(self) -> int:
        if not self._checked:
            if int.from_bytes(self.parent.read(self.start - 8, 8), "little") != self.count:
                raise DamagedError(
                    self.name, f"a storage's length is not what its pickle says. {GET_AGAIN}"
                )
            self._checked = True
        return self.start

    def extent(self, start: int, end: int) -> Extent:
        return super().extent(start or -8, end)


def storage_view(storage: Tensor, offset: Any, count: Any, file: str) -> Tensor:
    """A part of a storage, which PyTorch before 0.4 treated as a storage of its own."""
    if type(offset) is not int or type(count) is not int or type(node_of(storage)) is not Stored:
        raise DamagedError(file, f"a view of a storage makes no sense. {GET_AGAIN}")
    if not 0 <= offset <= offset + count <= len(storage):
        raise DamagedError(file, f"a view reaches outside its storage. {GET_AGAIN}")
    return storage[offset : offset + count]


def is_legacy(head: bytes) -> bool:
    # The magic number follows nothing, a protocol, or a protocol and a frame.
    return any(head.startswith(_SPELLINGS, skip) for skip in (0, 2, 11))


def _skip_preamble(source: Source, usage: LimitUsage, vocabulary: Vocabulary) -> int:
    """The offset of the main pickle. A plain pickle holds a preamble for each of its storages."""
    if source.read(0, min(len(_PREAMBLE), source.size)) == _PREAMBLE:
        return len(_PREAMBLE)
    usage.opcodes += _PREAMBLE_COST
    _, at = unpickle(source, 0, usage, vocabulary)
    version, at = unpickle(source, at, usage, vocabulary)
    if type(version) is not int or version != _VERSION:
        raise FormatError(source.name, f"its version of PyTorch's format is unknown. {GET_AGAIN}")
    return unpickle(source, at, usage, vocabulary)[1]


def _load(source: Source, usage: LimitUsage, vocabulary: Vocabulary) -> tuple[Any, int]:
    """The saved value, and the offset after its storages."""

    def damaged(what: str) -> DamagedError:
        return DamagedError(source.name, f"{what}. {GET_AGAIN}")

    data: dict[str, _Data] = {}

    def persistent(key: Any) -> Any:
        match key:
            case ("module", Opaque() as kind, *_):
                return kind
            case ("storage", kind, str(name), location, int(count), *rest):
                known = storage_kind(kind)
                if known is None:  # without its item size, no later storage can be found
                    raise unknown_kind(source.name, kind)
                if name in data:  # the memo can name one again in two instructions
                    usage.opcodes += _STORAGE_COST + len(name) // 64
                else:
                    data[name] = _Data(source, count, known[0].itemsize)
                    usage.note_device(data[name], location)
                    if source is source.root:  # else the pickle around it has counted its bytes
                        usage.earn(data[name].size)
                storage = make_storage(data[name], kind)
                match rest:
                    case [] | [None]:
                        return storage
                    case [(_, offset, length)]:
                        usage.opcodes += 4 * _STORAGE_COST
                        return storage_view(storage, offset, length, source.name)
        raise damaged("a storage is not described as torch describes one")

    at = _skip_preamble(source, usage, vocabulary)
    tree, at = unpickle(source, at, usage, vocabulary, persistent)
    keys, at = unpickle(source, at, usage, vocabulary)
    if type(keys) is not list or sorted(key for key in keys if type(key) is str) != sorted(data):
        raise damaged("its list of storages does not match its tensors")
    if len(keys) != len(data):
        raise damaged("its list of storages makes no sense")
    for key in keys:
        data[key].start = at + 8
        at += 8 + data[key].size
    source.require(0, at, "the last storage")
    return tree, at


def _from_bytes(builder: Builder, args: tuple[Any, ...]) -> Any:
    """Under a plain pickle.dump, each storage is a whole file of this format."""
    builder.charge(_FILE_COST)
    source = data_source(builder, args[0] if len(args) == 1 else None)
    storage = None
    if is_legacy(source.read(0, min(64, source.size))):
        storage, _ = _load(source, builder.usage, VALUES)
    if type(storage) is not Tensor:
        raise builder.damaged("a pickled storage is not one")
    return storage


_FROM_BYTES = "torch.storage._load_from_bytes"
TORCH = VALUES | Vocabulary({_FROM_BYTES: _from_bytes}, takes_data=frozenset({_FROM_BYTES}))


def read(file: Input) -> Contents | None:
    if not is_legacy(file.head):
        return None
    tree, end = _load(file.source, file.usage, TORCH)
    file.span = range(end)
    return Contents("torch-legacy", tree)
