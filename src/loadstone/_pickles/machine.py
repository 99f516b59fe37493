"""Every opcode of pickle protocols 0 to 5."""

from __future__ import annotations

import codecs
import contextlib
import re
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from loadstone._errors import CUT_SHORT, DamagedError, FormatError
from loadstone._limits import LimitUsage
from loadstone._pickles import embedded
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._pickles.tape import Blob, FileBlob, Tape
from loadstone._storage.base import Source
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor
from loadstone._trees.opaque import Opaque, is_reference

_LAZY = 256  # array data of this many bytes stays in the file
_U32, _I32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_ODD_ESCAPE = re.compile(rb"\\[^x0-3abfnrtv'\"]")
_F64 = struct.Struct(">d").unpack_from
_TEXT_HEAD = 2 * embedded.HEAD
_RUNS = {
    0x4A: (re.compile(rb"(?:J.{4})++", re.DOTALL), struct.Struct("<xi")),
    0x47: (re.compile(rb"(?:G.{8})++", re.DOTALL), struct.Struct(">xd")),
}
_LONG_LIST = 16  # from so many values after a MARK on, numbers are likely to come in runs
# An empty stack, a gap in the memo, text or a number that does not parse, or no more bytes.
_GARBLED = (LookupError, ValueError, OverflowError, struct.error)
_Spelled = Literal["array", "scalar", "bytes"]


class Progress(NamedTuple):
    size: int
    opcodes: int


Shortcut = Callable[[Builder, bytes, int, list[Any], dict[int, Any]], Progress | None]
"""After a tensor, may take many instructions at once: given the bytes, the place in them, the
stack and the memo. It may leave out of the memo what is unlikely to be asked for."""


class ShortcutError(Exception):
    """The pickle is not what a shortcut took it for, and has to be read again without."""


def unpickle(
    source: Source,
    offset: int,
    usage: LimitUsage,
    vocabulary: Vocabulary,
    persistent: Callable[[Any], Any] | None = None,
    shortcut: Shortcut | None = None,
) -> tuple[Any, int]:
    """The value of the pickle at that offset, and the offset after it."""
    if shortcut:
        counts = usage.opcodes, usage.most_opcodes, usage.pickle_bytes, usage.opaque_bytes
        machine = _Machine(source, offset, usage, vocabulary, persistent)
        with contextlib.suppress(ShortcutError, *_GARBLED):
            return machine.run(shortcut), machine.tape.offset
        usage.opcodes, usage.most_opcodes, usage.pickle_bytes, usage.opaque_bytes = counts
    machine = _Machine(source, offset, usage, vocabulary, persistent)
    tape = machine.tape
    try:
        return machine.run(), tape.offset
    except _GARBLED as error:
        if tape.offset + 8 >= source.size and source is source.root:
            raise DamagedError(
                source.name, f"the pickle stops unfinished after {source.size:,} bytes. {CUT_SHORT}"
            ) from error
        raise machine.builder.damaged(f"the pickle is garbled at byte {tape.offset:,}") from error


class _Machine:
    def __init__(
        self,
        source: Source,
        offset: int,
        usage: LimitUsage,
        vocabulary: Vocabulary,
        persistent: Callable[[Any], Any] | None,
    ) -> None:
        self.tape = Tape(source, offset, usage)
        self.builder = Builder(source.name, usage, vocabulary, self.tape)
        self.persistent = persistent or (lambda key: Opaque("persistent_id", (key,)))
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []  # the stacks that MARK set aside
        self.memo: dict[int, Any] = {}

    def run(self, shortcut: Shortcut | None = None) -> Any:
        """The opcodes that make up a state dict are inline, most frequent first, for speed."""
        tape, builder, marks, memo = self.tape, self.builder, self.marks, self.memo
        call, persistent, replaced = builder.call, self.persistent, builder.replaced
        stack, data, at, refill_at, steps, kept = self.stack, b"", 0, 0, 0, 0
        has_gaps = False  # in the memo
        try:
            while True:
                if at >= refill_at:
                    builder.charge(steps + 2 * (len(memo) - kept))
                    tape.at, steps, kept = at, 0, len(memo)
                    refill_at = tape.refill()
                    data, at = tape.data, tape.at
                op = data[at]
                at += 1
                steps += 1
                if op == 0x72:  # LONG_BINPUT
                    memo[_U32(data, at)[0]] = stack[-1]
                    at += 4
                elif op == 0x68:  # BINGET
                    value = memo[data[at]]
                    if replaced and id(value) in replaced:
                        value = replaced[id(value)][1]
                    stack.append(value)
                    at += 1
                elif op == 0x4B:  # BININT1
                    stack.append(data[at])
                    at += 1
                elif op == 0x94:  # MEMOIZE
                    if has_gaps:
                        raise ShortcutError
                    memo[len(memo)] = stack[-1]
                elif op == 0x28:  # MARK
                    marks.append(stack)
                    stack = []
                    steps += 1
                elif op == 0x74:  # TUPLE
                    value = tuple(stack)
                    stack = marks.pop()
                    stack.append(value)
                elif op == 0x52:  # REDUCE
                    value = stack.pop()
                    value = stack[-1] = call(stack[-1], value)
                    if shortcut and type(value) is Tensor:
                        if progress := shortcut(builder, data, at, stack, memo):
                            at, steps, has_gaps = at + progress.size, steps + progress.opcodes, True
                elif (
                    op == 0x58  # BINUNICODE
                    and (size := _U32(data, at)[0]) < _LAZY
                    and (size < embedded.SHORTEST or not self.follows_encode(stack))
                ):
                    at += 4 + size
                    stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                    steps += 1
                elif op == 0x86:  # TUPLE2
                    value = stack.pop()
                    stack[-1] = (stack[-1], value)
                    steps += 1
                elif op == 0x4D:  # BININT2
                    stack.append(data[at] | data[at + 1] << 8)
                    at += 2
                elif op == 0x51:  # BINPERSID
                    stack[-1] = persistent(stack[-1])
                    steps += 4
                elif op == 0x89:  # NEWFALSE
                    stack.append(False)
                elif op == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif op == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif op == 0x8C:  # SHORT_BINUNICODE
                    size = data[at]
                    at += 1 + size
                    stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                elif (
                    op in _RUNS
                    and len(stack) >= _LONG_LIST
                    and data[at + _RUNS[op][1].size - 1] == op
                ):
                    tape.at, self.stack = at, stack
                    steps += 2 + self.numbers(op)
                    at = tape.at
                elif op == 0x4A:  # BININT
                    stack.append(_I32(data, at)[0])
                    steps += 1
                    at += 4
                elif op == 0x47:  # BINFLOAT
                    stack.append(_F64(data, at)[0])
                    at += 8
                    steps += 1
                elif op == 0x6A:  # LONG_BINGET
                    value = memo[_U32(data, at)[0]]
                    stack.append(replaced[id(value)][1] if id(value) in replaced else value)
                    at += 4
                    steps += 1
                elif op == 0x7D:  # EMPTY_DICT
                    stack.append({})
                    steps += 2
                elif op == 0x4E:  # NONE
                    stack.append(None)
                    steps += 1
                elif op == 0x81:  # NEWOBJ
                    value = stack.pop()
                    stack[-1] = call(stack[-1], value)
                elif op == 0x62:  # BUILD
                    value = stack.pop()
                    tape.at = at  # joblib's raw data follows this instruction
                    stack[-1] = builder.build(stack[-1], value)
                    at = tape.at
                    steps += 4
                    if tape.data is not data:
                        data, refill_at = tape.data, 0
                elif op == 0x2E:  # STOP
                    builder.charge(steps)
                    if marks or len(stack) != 1:
                        raise ValueError("values are left over")
                    return stack[0]
                else:
                    tape.at, self.stack = at, stack
                    _OTHERS[op](self)
                    stack, at = self.stack, tape.at
                    steps += 6
                    if tape.data is not data:
                        data, refill_at = tape.data, 0
        finally:
            if tape.data is data:
                tape.at = at

    def follows_encode(self, stack: list[Any]) -> bool:
        below = stack or (self.marks[-1] if self.marks else stack)
        return (
            bool(below) and type(below[-1]) is Opaque and below[-1]._type_name == "_codecs.encode"
        )

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def marked(self) -> list[Any]:
        """The values since the last MARK, which they replace."""
        values, self.stack = self.stack, self.marks.pop()
        return values

    def last(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise IndexError("the stack is too short")
        values = self.stack[-count:]
        del self.stack[-count:]
        return values

    def get(self, index: int) -> None:
        value = self.memo[index]
        self.push(self.builder.replaced.get(id(value), (None, value))[1])

    def put(self, index: int) -> None:
        if not 0 <= index < 1 << 32:  # larger ones could be chosen to collide in the dict
            raise ValueError("memo index out of range")
        self.memo[index] = self.stack[-1]

    def pop(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.marked()

    def protocol(self) -> None:
        if (number := self.tape.number(1)) > 5:
            raise FormatError(
                self.builder.file,
                f"its pickle has protocol {number}, and loadstone knows 0 to 5. Upgrade loadstone.",
            )

    def integer(self) -> None:
        text = self.tape.line()
        self.builder.charge(min(len(text), 5000) ** 2 // 10_000)  # Python parses none longer
        self.push(text == b"01" if text in (b"00", b"01") else int(text.rstrip(b"L")))

    def long(self, width: int) -> None:
        self.push(self.tape.number(self.tape.number(width), signed=True))

    def expects_data(self, skip: int = 0, marked: bool = False) -> bool:
        """Whether the next value is the data of an array.

        It will stand in place of `skip` values on the stack; with `marked`, on the one before.
        """
        stack, marks = (self.marks[-1], self.marks[-2:-1]) if marked else (self.stack, self.marks)
        takers, depth = self.builder.vocabulary.takes_data, len(stack) - skip
        if depth == 0:
            return bool(marks and marks[-1]) and is_reference(marks[-1][-1], *takers)
        if is_reference(stack[depth - 1], *takers):
            return True
        return depth in (3, 4) and _is_dtype(stack[depth - 2])  # [version,] shape, dtype, fortran

    def binary(self, width: int, kind: Callable[[bytes], Any] = bytes) -> None:
        tape, usage = self.tape, self.builder.usage
        size = tape.number(width)
        usage.earn(size)
        if size < embedded.SHORTEST or (self.stack and _is_dtype(self.stack[-1])):  # or a scalar's
            self.push(kind(tape.take(size)))
        elif self.expects_data():
            self.push(
                Blob(tape.window(size), text=False) if size >= _LAZY else kind(tape.take(size))
            )
        elif embedded.may_be_file(tape.peek(min(size, embedded.HEAD))):
            self.push(self.builder.file_or_bytes(tape.window(size), kind))
        else:
            usage.opaque_bytes += 0 if kind is _old_string else size
            self.push(kind(tape.take(size)))

    def spelled_bytes(self) -> _Spelled | None:
        """What the next text stands for, if it is how protocols 0 to 2 spell bytes."""
        marked = not self.stack  # as protocols 0 and 1 make every tuple
        stack = self.marks[-1] if marked and self.marks else self.stack
        if not stack or not is_reference(stack[-1], "_codecs.encode"):
            return None
        if len(stack) > 1 and _is_dtype(stack[-2]):
            return "scalar"
        return "array" if self.expects_data(1, marked) else "bytes"

    def unicode(self, width: int) -> None:
        tape, usage = self.tape, self.builder.usage
        size, spelled = tape.number(width), self.spelled_bytes()
        if spelled:
            usage.earn(size)
        if spelled == "array" and size >= _LAZY:
            self.push(Blob(tape.window(size), text=True))
        elif spelled == "bytes" and embedded.may_be_file(
            tape.peek(min(size, _TEXT_HEAD)), text=True
        ):
            self.push(FileBlob(tape.window(size), text=True))
        else:
            usage.opaque_bytes += size if spelled == "bytes" else 0
            self.push(tape.take(size).decode("utf-8", "surrogatepass"))

    def unicode_line(self) -> None:
        text = codecs.decode(self.tape.line(), "raw-unicode-escape")
        if self.spelled_bytes() == "bytes":
            data = text.encode("latin-1")
            if embedded.may_be_file(data):
                self.push(FileBlob(Memory(data, self.builder.file), text=False))
                return
            self.builder.usage.opaque_bytes += len(data)
        self.push(text)

    def numbers(self, opcode: int) -> int:
        """Take a run of BININT or of BINFLOAT in one step, and return its length."""
        tape = self.tape
        pattern, item = _RUNS[opcode]
        run = pattern.match(tape.data, tape.at - 1)
        if run is None:
            raise ValueError("a number is cut short")
        self.stack += [value for (value,) in item.iter_unpack(run[0])]
        tape.at = run.end()
        return len(run[0]) // item.size

    def quoted(self) -> None:
        text = self.tape.line().rstrip(b"\r")
        if len(text) < 2 or text[0] != text[-1] or text[:1] not in b"'\"":
            raise ValueError("a string has no quotes")
        if _ODD_ESCAPE.search(text.replace(b"\\\\", b"")):  # Python never wrote one
            raise ValueError("a string has an unknown escape")
        self.push(_old_string(codecs.escape_decode(text[1:-1])[0]))

    def reference(self) -> Opaque:
        return self.builder.reference(self.tape.line().decode(), self.tape.line().decode())

    def extension(self, width: int) -> None:
        self.push(self.builder.reference("copyreg", f"extension_{self.tape.number(width)}"))

    def instance(self, function: Any, args: list[Any]) -> None:
        self.push(self.builder.call(function, tuple(args)))

    def old_object(self) -> None:
        values = self.marked()
        self.instance(values[0], values[1:])

    def new_object(self) -> None:
        function, args, keywords = self.last(3)
        value = self.builder.call(function, args)
        if type(value) is Opaque and type(keywords) is dict:
            value._kwargs = keywords
        self.push(value)

    def container(self, empty: Any, values: list[Any]) -> None:
        self.builder.charge(4 if type(empty) is set else 0)
        self.push(empty)
        if values:
            self.fill(values, pairs=type(empty) is dict)

    def fill(self, values: list[Any], *, pairs: bool = False) -> None:
        if pairs:
            self.builder.set_items(self.stack[-1], zip(values[::2], values[1::2], strict=True))
        else:
            self.builder.append(self.stack[-1], values)

    def frozen(self) -> None:
        self.container(set(), self.marked())
        self.push(frozenset(self.stack.pop()))

    def out_of_band(self) -> None:
        raise FormatError(
            self.builder.file,
            "its arrays were pickled out of band and are not in the file. Pickle them again "
            "without a buffer_callback.",
        )


def _is_dtype(value: Any) -> bool:
    return type(value) is Opaque and value._type_name == "numpy.dtype"


def _old_string(data: bytes) -> str:
    """Python 2's str: text if it is UTF-8, and otherwise Latin-1, which loses no bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


_NAMED: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": _Machine.protocol,
    b"\x95": lambda m: m.tape.take(8),  # FRAME: only a hint for buffering
    b"0": _Machine.pop,
    b"1": _Machine.marked,  # POP_MARK
    b"2": lambda m: m.push(m.stack[-1]),  # DUP
    b"g": lambda m: m.get(int(m.tape.line())),
    b"p": lambda m: m.put(int(m.tape.line())),
    b"\x88": lambda m: m.push(True),
    b"I": _Machine.integer,
    b"L": _Machine.integer,
    b"\x8a": lambda m: m.long(1),
    b"\x8b": lambda m: m.long(4),
    b"F": lambda m: m.push(float(m.tape.line())),
    b"S": _Machine.quoted,
    b"T": lambda m: m.binary(4, _old_string),  # BINSTRING
    b"U": lambda m: m.binary(1, _old_string),
    b"V": _Machine.unicode_line,
    b"X": lambda m: m.unicode(4),
    b"\x8d": lambda m: m.unicode(8),
    b"C": lambda m: m.binary(1),
    b"B": lambda m: m.binary(4),
    b"\x8e": lambda m: m.binary(8),
    b"\x96": lambda m: m.binary(8, bytearray),
    b"\x97": _Machine.out_of_band,  # NEXT_BUFFER
    b"\x98": lambda m: m.stack[-1],  # READONLY_BUFFER
    b"\x87": lambda m: m.push(tuple(m.last(3))),
    b"]": lambda m: m.push([]),
    b"\x8f": lambda m: m.container(set(), []),
    b"l": lambda m: m.container([], m.marked()),
    b"d": lambda m: m.container({}, m.marked()),
    b"\x91": _Machine.frozen,
    b"a": lambda m: m.fill(m.last(1)),
    b"e": lambda m: m.fill(m.marked()),
    b"\x90": lambda m: m.fill(m.marked()),  # ADDITEMS
    b"s": lambda m: m.fill(m.last(2), pairs=True),
    b"u": lambda m: m.fill(m.marked(), pairs=True),
    b"c": lambda m: m.push(m.reference()),  # GLOBAL
    b"\x93": lambda m: m.push(m.builder.reference(*m.last(2))),
    b"\x82": lambda m: m.extension(1),
    b"\x83": lambda m: m.extension(2),
    b"\x84": lambda m: m.extension(4),
    b"i": lambda m: m.instance(m.reference(), m.marked()),
    b"o": _Machine.old_object,
    b"\x92": _Machine.new_object,  # NEWOBJ_EX
    b"P": lambda m: m.push(m.persistent(m.tape.line().decode())),
}
_OTHERS = {code[0]: action for code, action in _NAMED.items()}
