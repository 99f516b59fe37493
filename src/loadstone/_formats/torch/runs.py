"""Taking a state dict's entries many at a time, where torch.save spelled them in its usual way.

An entry is some 35 instructions. Here one regular expression cuts a run of entries into columns,
and what repeats from entry to entry, such as a shape, is worked out once.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape, c_strides
from loadstone._engine.stored import Stored
from loadstone._formats.torch.storages import storage_kind
from loadstone._pickles.machine import Progress, ShortcutError
from loadstone._pickles.objects import Builder
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor
from loadstone._trees.opaque import is_reference

_NUMBER = rb"(?:K.|M..|J....|\x8a\x05.{5})"
_PUT = rb"r(....)"
_GET = rb"(?:h.|j....)"
_TUPLE = rb"(%b++[\x85-\x87]|\(%b++t|\))(?:%b)?" % (_NUMBER, _NUMBER, _PUT)
_ENTRY = b"".join(
    (
        _PUT,  # of the value before
        rb"X(.)\0\0\0([ -~]+)" + _PUT,  # the name
        rb"(%b\(\(%b%b)" % (_GET, _GET, _GET),  # the function, "storage", the storage's class
        rb"X(.)\0\0\0([0-9]++)" + _PUT,  # the storage's key
        rb"(%b)%bt%bQ" % (_GET, _NUMBER, _PUT),  # its device and length
        rb"(%b)%b%b" % (_NUMBER, _TUPLE, _TUPLE),  # the offset, the shape, the strides
        rb"\x89(%b)\)R%bt%bR" % (_GET, _PUT, _PUT),  # no gradient, and no hooks
    )
)
_SIZE_OF_PUT = 4
_ENTRY_COST, _AXIS_COST = 52, 3  # in opcodes, as if it were taken one instruction at a time
_REBUILD = "torch._utils._rebuild_tensor_v2"


class _Layout(NamedTuple):
    """What entries share when they differ only in their names and storages."""

    function: Any
    kind: Any
    location: Any
    arguments: tuple[int, Shape, Shape]
    dtype: DType | None
    """None unless the tensor is plain values, in C order from the start of its storage."""
    nbytes: int


class EntryRuns:
    """The shortcut for one pickle. `sources` gives the records of storages by their keys."""

    def __init__(
        self, sources: Callable[[list[str]], list[Source]], persistent: Callable[[Any], Any]
    ) -> None:
        self._sources, self._persistent = sources, persistent
        self._entry = re.compile(_ENTRY, re.DOTALL)
        self._entries = re.compile(b"(%b)|.+" % _ENTRY, re.DOTALL)

    def __call__(
        self, builder: Builder, data: bytes, at: int, stack: list[Any], memo: dict[int, Any]
    ) -> Progress | None:
        first = self._entry.match(data, at)
        if first is None or not self._entry.match(data, first.end()):
            return None
        rows = self._entries.findall(data, at)
        if not rows[-1][0]:  # all that follows the run
            rows.pop()
        (
            entries, value_puts, name_sizes, names, name_puts, heads, key_sizes, keys, key_puts,
            devices, id_puts, offsets, shapes, shape_puts, strides, stride_puts, hooks, *other_puts,
        ) = zip(*rows, strict=True)  # fmt: skip
        if bytes(map(len, names + keys)) != b"".join(name_sizes + key_sizes):
            raise ShortcutError
        texts, key_texts = list(map(bytes.decode, names)), list(map(bytes.decode, keys))
        spellings = list(zip(heads, devices, hooks, offsets, shapes, strides, strict=True))
        layouts = {spelling: _layout(builder, memo, *spelling) for spelling in set(spellings)}
        tensors = self._tensors(builder, key_texts, [layouts[spelling] for spelling in spellings])

        # Python refers again to names, keys and tensors. If it does to the rest, which is not
        # kept, the machine starts over.
        kept = _indexes(value_puts, name_puts, key_puts)
        before = len(memo)
        memo.update(zip(kept, [stack[-1], *tensors[:-1], *texts, *key_texts], strict=True))
        skipped = _indexes(id_puts, shape_puts, stride_puts, *other_puts)
        if len(memo) - before != len(kept) or not memo.keys().isdisjoint(skipped):
            raise ShortcutError
        pairs: list[Any] = [None] * (2 * len(texts))
        pairs[::2], pairs[1::2] = texts, tensors
        stack += pairs
        axes = max(len(layout.arguments[1]) for layout in layouts.values())
        return Progress(sum(map(len, entries)), len(rows) * (_ENTRY_COST + _AXIS_COST * axes))

    def _tensors(self, builder: Builder, keys: list[str], layouts: list[_Layout]) -> list[Any]:
        tensors = []
        for key, source, layout in zip(keys, self._sources(keys), layouts, strict=True):
            function, kind, location, arguments, dtype, nbytes = layout
            if location != "cpu":
                builder.usage.note_device(source, location)
            if dtype and nbytes <= source.size:
                tensors.append(Tensor(Stored(source, 0, dtype, arguments[1])))
            else:
                storage = self._persistent(("storage", kind, key, "cpu", 0))
                tensors.append(builder.call(function, (storage, *arguments, False, {})))
        return tensors


def _indexes(*columns: Sequence[bytes]) -> tuple[int, ...]:
    data = b"".join(map(b"".join, columns))
    return struct.unpack(f"<{len(data) // _SIZE_OF_PUT}I", data)


def _layout(
    builder: Builder,
    memo: dict[int, Any],
    head: bytes,
    device: bytes,
    hooks: bytes,
    *numbers: bytes,
) -> _Layout:
    gets = re.findall(_GET, head + device + hooks, re.DOTALL)
    function, tag, kind, location, table = (memo[int.from_bytes(get[1:], "little")] for get in gets)
    is_usual = is_reference(function, _REBUILD) and is_reference(table, "collections.OrderedDict")
    if not is_usual or type(tag) is not str or tag != "storage":
        raise ShortcutError
    (offset,), sizes, steps = (
        tuple(map(_number, re.findall(_NUMBER, n, re.DOTALL))) for n in numbers
    )
    shape = builder.usage.shape(sizes, builder.file)
    dtype, encoding = storage_kind(kind) or (None, None)
    if dtype is None or encoding or offset or steps != c_strides(shape, 1):
        return _Layout(function, kind, location, (offset, shape, steps), None, 0)
    nbytes = prod(shape) * dtype.itemsize
    return _Layout(function, kind, location, (offset, shape, steps), dtype, nbytes)


def _number(instruction: bytes) -> int:
    if instruction.startswith(b"\x8a"):  # LONG1, which has a length first
        return int.from_bytes(instruction[2:], "little", signed=True)
    return int.from_bytes(instruction[1:], "little", signed=instruction.startswith(b"J"))
