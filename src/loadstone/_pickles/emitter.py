"""Writing a pickle, with holes where array data is to be streamed in.

The standard pickler needs the real classes and all the data in memory, and its bytes depend on
which objects happen to be shared.
"""

from __future__ import annotations

import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from loadstone._tensors.tensor import Tensor

MOST_INT_BITS = 255 * 8 - 1
"""The largest integers that the instructions used here can hold."""

_SMALL_TUPLES = (b")", b"\x85", b"\x86", b"\x87")


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(slots=True)
class Call:
    function: Global
    args: tuple[Any, ...]
    state: Any = None


@dataclass(slots=True)
class Persistent:
    key: Any


@dataclass(slots=True)
class Shared:
    """Written in full the first time that its key is met, and as a reference after that."""

    key: Hashable
    value: Any


@dataclass(slots=True)
class Hole:
    """A bytes object whose content the caller writes. It needs protocol 4."""

    size: int


ORDERED_DICT = Global("collections", "OrderedDict")


def emit(tree: Any, protocol: int, spell: Callable[[Tensor], Any]) -> list[bytes]:
    """The pieces of a pickle of protocol 2 or 4. Between each two goes the content of a Hole.

    `spell` is called on each tensor in the order of naming, and gives what stands for it.
    """
    emitter = _Emitter(protocol, spell)
    emitter.write(tree)
    return [*emitter.pieces, bytes(emitter.out + b".")]


class _Emitter:
    """Under protocol 2 it keeps to the instructions that torch's weights_only reader knows."""

    def __init__(self, protocol: int, spell: Callable[[Tensor], Any]) -> None:
        self.pieces: list[bytes] = []
        self.out = bytearray([0x80, protocol])
        self._protocol, self._spell = protocol, spell
        self._builtins = "builtins" if protocol > 2 else "__builtin__"
        self._memo: dict[Hashable, bytes] = {}

    def write(self, value: Any) -> None:
        _WRITERS[Tensor if isinstance(value, Tensor) else type(value)](self, value)

    def tensor(self, tensor: Tensor) -> None:
        self.write(self._spell(tensor))

    def constant(self, value: bool | None) -> None:
        self.out += b"N" if value is None else b"\x88" if value else b"\x89"

    def integer(self, value: int) -> None:
        if 0 <= value < 1 << 8:
            self.out += b"K%c" % value
        elif 0 <= value < 1 << 16:
            self.out += struct.pack("<cH", b"M", value)
        elif -(1 << 31) <= value < 1 << 31:
            self.out += struct.pack("<ci", b"J", value)
        else:
            size = value.bit_length() // 8 + 1
            self.out += b"\x8a%c" % size + value.to_bytes(size, "little", signed=True)

    def real(self, value: float) -> None:
        self.out += struct.pack(">cd", b"G", value)

    def text(self, value: str) -> None:
        data = value.encode("utf-8", "surrogatepass")
        self.out += struct.pack("<cI", b"X", len(data)) + data

    def data(self, value: bytes) -> None:
        if self._protocol > 2:
            self.out += struct.pack("<cI", b"B", len(value)) + value
        else:
            self.call(Call(Global("_codecs", "encode"), (value.decode("latin-1"), "latin1")))

    def hole(self, hole: Hole) -> None:
        large = hole.size >= 1 << 32
        self.out += (b"\x8e" if large else b"B") + hole.size.to_bytes(8 if large else 4, "little")
        self.pieces.append(bytes(self.out))
        self.out.clear()

    def builtin(self, name: str, *args: Any) -> None:
        self.call(Call(Global(self._builtins, name), args))

    def sequence(self, values: tuple[Any, ...]) -> None:
        small = len(values) < len(_SMALL_TUPLES)
        self.out += b"" if small else b"("
        for value in values:
            self.write(value)
        self.out += _SMALL_TUPLES[len(values)] if small else b"t"

    def filled(self, empty: bytes, values: Iterable[Any], fill: bytes) -> None:
        self.out += empty + b"("
        for value in values:
            self.write(value)
        self.out += fill

    def mapping(self, mapping: dict[Any, Any]) -> None:
        ordered = type(mapping) is OrderedDict
        if ordered:
            self.call(Call(ORDERED_DICT, ()))
        flat = (part for item in mapping.items() for part in item)
        self.filled(b"" if ordered else b"}", flat, b"u")
        if ordered and vars(mapping):
            self.write(vars(mapping))
            self.out += b"b"

    def reference(self, name: Global) -> None:
        if not self._recall(name):
            self.out += f"c{name.module}\n{name.name}\n".encode()
            self._remember(name)

    def call(self, call: Call) -> None:
        self.reference(call.function)
        self.sequence(call.args)
        self.out += b"R"
        if call.state is not None:
            self.write(call.state)
            self.out += b"b"

    def persistent(self, persistent: Persistent) -> None:
        self.write(persistent.key)
        self.out += b"Q"

    def shared(self, shared: Shared) -> None:
        if not self._recall(shared.key):
            self.write(shared.value)
            self._remember(shared.key)

    def _recall(self, key: Hashable) -> bool:
        instruction = self._memo.get(key, b"")
        self.out += instruction
        return bool(instruction)

    def _remember(self, key: Hashable) -> None:
        small = len(self._memo) < 1 << 8
        index = len(self._memo).to_bytes(1 if small else 4, "little")
        self.out += (b"q" if small else b"r") + index
        self._memo[key] = (b"h" if small else b"j") + index


_WRITERS: dict[type, Callable[[_Emitter, Any], None]] = {
    **dict.fromkeys((type(None), bool), _Emitter.constant),
    int: _Emitter.integer,
    float: _Emitter.real,
    complex: lambda e, value: e.builtin("complex", value.real, value.imag),
    str: _Emitter.text,
    bytes: _Emitter.data,
    bytearray: lambda e, value: e.builtin("bytearray", bytes(value)),
    tuple: _Emitter.sequence,
    list: lambda e, values: e.filled(b"]", values, b"e"),
    set: lambda e, members: e.builtin("set", sorted(members, key=repr)),
    **dict.fromkeys((dict, OrderedDict), _Emitter.mapping),
    Counter: lambda e, counts: e.call(Call(Global("collections", "Counter"), (dict(counts),))),
    Tensor: _Emitter.tensor,
    Global: _Emitter.reference,
    Call: _Emitter.call,
    Persistent: _Emitter.persistent,
    Shared: _Emitter.shared,
    Hole: _Emitter.hole,
}
