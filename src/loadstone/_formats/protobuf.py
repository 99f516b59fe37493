"""The protobuf wire format, read in place.

The protobuf library needs a whole message in memory, and does not tell where a field lies.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._formats.reading import decode_name
from loadstone._limits import LimitUsage
from loadstone._storage.base import Source
from loadstone._storage.memory import Memory

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
Value = int | range
"""A number, or the place of a string, a message or packed numbers."""

_STARTS_WITH_VARINT = VARINT, BYTES
_LONGEST = 10  # bytes in a varint
_U64 = (1 << 64) - 1
_FIELD_COST = 5  # in opcodes, by the time that each takes
_FIRST_READ, _LARGEST_READ = 512, 1 << 18


class Budget:
    """Holds the messages of one checkpoint, over all its files, to the limits."""

    def __init__(self, usage: LimitUsage, file: str) -> None:
        self.usage, self.file, self._held = usage, file, 0

    def spend(self, fields: int) -> None:
        self.usage.charge(fields * _FIELD_COST, self.file, "its index has too many fields")

    def name(self, data: bytes) -> str:
        return decode_name(data, self.usage, self.file)

    def hold(self, size: int) -> None:
        """Count bytes that are about to be kept in memory."""
        self._held += size
        if self._held > self.usage.limits.header_bytes:
            raise self.usage.limits._exceeded(
                "header_bytes", self.file, "its index and strings are too large"
            )


class Wire:
    """Parses a source, skipping what is not asked for. `data` is its start, if at hand."""

    def __init__(self, source: Source, budget: Budget, what: str, data: bytes = b"") -> None:
        self.source, self.budget, self.what = source, budget, what
        self._data, self._start, self._end = data, 0, len(data)

    def damaged(self, fault: str = "is garbled") -> DamagedError:
        return DamagedError(self.source.name, f"{self.what} {fault}. {GET_AGAIN}")

    def _load(self, at: int, size: int) -> None:
        """Reads grow while they follow one another, and start small again after a skip."""
        near = self._start <= at <= self._end + _FIRST_READ // 8
        step = min(2 * len(self._data), _LARGEST_READ) if near else 0
        size = min(max(size, step, _FIRST_READ), self.source.size - at)
        self._data, self._start, self._end = self.source.read(at, size), at, at + size

    def varint(self, at: int, end: int) -> tuple[int, int]:
        """The number at an offset, and the offset after it."""
        index = at - self._start
        if index >= 0 and at < end and at < self._end and (value := self._data[index]) < 0x80:
            return value, at + 1
        value = shift = 0
        for byte in self.peek(range(at, min(end, at + _LONGEST))):
            at += 1
            if byte < 0x80:
                self.budget.usage.opcodes += shift // 4
                return (value | byte << shift) & _U64, at
            value |= (byte & 0x7F) << shift
            shift += 7
        raise self.damaged("is cut short" if at == self.source.size else "is garbled")

    def peek(self, span: range) -> bytes:
        if span and not (self._start <= span.start and span.stop <= self._end):
            if len(span) > _LARGEST_READ:
                return self.source.read(span.start, len(span))
            self._load(span.start, len(span))
        return self._data[span.start - self._start : span.stop - self._start]

    def keep(self, span: range) -> bytes:
        self.budget.hold(len(span))
        return self.peek(span)

    def within(self, at: int, size: int, end: int) -> range:
        if size > end - at:
            if end == self.source.size:
                self.source.require(at, size, self.what)
            raise self.damaged()
        return range(at, at + size)

    def fields(self, span: range) -> Iterator[tuple[int, Value]]:
        at, end, usage = span.start, span.stop, self.budget.usage
        value: Value
        while at < end:
            usage.opcodes += _FIELD_COST
            if usage.opcodes > usage.most_opcodes:
                self.budget.spend(0)
            data, index = self._data, at - self._start
            # Most fields start with two one-byte numbers, and calls would take most of the time.
            if 0 <= index < len(data) - 1 and 8 <= (tag := data[index]) < 0x80:
                value, at = data[index + 1], at + 1
            else:
                value, (tag, at) = 0x80, self.varint(at, end)
                usage.opcodes += _FIELD_COST
                if not 8 <= tag < 1 << 32:
                    raise self.damaged()
            kind = tag & 7
            if kind in _STARTS_WITH_VARINT:
                if value < 0x80 and at < end:
                    at += 1
                else:
                    value, at = self.varint(at, end)
                if kind == BYTES:
                    stop = at + value
                    value = range(at, stop) if stop <= end else self.within(at, value, end)
                    at = stop
            elif kind in (FIXED32, FIXED64):
                place = self.within(at, 4 if kind == FIXED32 else 8, end)
                value, at = int.from_bytes(self.peek(place), "little"), place.stop
                usage.opcodes += _FIELD_COST
            else:
                raise self.damaged()
            yield tag >> 3, value

    def spans(self, span: range, *numbers: int) -> Iterator[tuple[int, range]]:
        """The strings or messages with those numbers, each as it is reached."""
        for number, value in self.fields(span):
            if number in numbers:
                if not isinstance(value, range):
                    raise self.damaged()
                self.budget.spend(1)
                yield number, value


class Message:
    """The fields of one message by number. One that is absent reads as zero or empty."""

    __slots__ = ("_fields", "wire")

    def __init__(self, wire: Wire, span: range) -> None:
        self.wire = wire
        self._fields: dict[int, list[Value]] = {}
        for number, value in wire.fields(span):
            self._fields.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        value = self._fields.get(number, (0,))[-1]
        if isinstance(value, range):
            raise self.wire.damaged()
        return _signed(value)

    def integers(self, number: int) -> list[int]:
        found = []
        for value in self._fields.get(number, ()):
            if isinstance(value, range):
                at = value.start
                while at < value.stop:
                    self.wire.budget.spend(1)
                    item, at = self.wire.varint(at, value.stop)
                    found.append(_signed(item))
            else:
                found.append(_signed(value))
        return found

    def spans(self, number: int) -> list[range]:
        values = self._fields.get(number, ())
        spans = [value for value in values if isinstance(value, range)]
        if len(spans) != len(values):
            raise self.wire.damaged()
        return spans

    def span(self, number: int) -> range:
        return (self.spans(number) or [range(0)])[-1]

    def child(self, number: int) -> Message:
        return Message(self.wire, self.span(number))

    def children(self, number: int) -> Iterator[Message]:
        self.wire.budget.spend(2 * len(self._fields.get(number, ())))
        return (Message(self.wire, span) for span in self.spans(number))

    def text(self, number: int) -> str:
        return self.wire.budget.name(self.wire.keep(self.span(number)))

    def packed(self, number: int, width: int) -> range | Source:
        """Repeated numbers of that width (0 for varints): their place, or a copy if strewn."""
        values = self._fields.get(number, [range(0)])
        if len(values) == 1 and isinstance(values[0], range):
            return values[0]
        data = bytearray()
        for value in values:
            if isinstance(value, range):
                data += self.wire.keep(value)
            elif not width:
                data += _encode(value)
            elif value >> 8 * width:
                raise self.wire.damaged()
            else:
                data += value.to_bytes(width, "little")
        return Memory(data, self.wire.source.name)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _encode(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def as_strings(items: list[bytes], shape: tuple[int, ...], budget: Budget) -> Any:
    """A string tensor as nested lists, of text if all of it is UTF-8 and else of bytes."""
    values: list[Any]
    try:
        values = [item.decode() for item in items]
    except UnicodeDecodeError:
        values = items
    if not shape:
        return values[0]
    for size in reversed(shape[1:] if values else ()):
        budget.spend(2 * len(values) // size)
        values = [values[start : start + size] for start in range(0, len(values), size)]
    return values
