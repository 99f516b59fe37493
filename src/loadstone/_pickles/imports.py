"""Following a pickle only to see what it imports.

The interpreter stops at the first value that makes no sense, where Python's own unpickler might
carry on. This builds nothing, so it gets at least as far as Python would.
"""

from __future__ import annotations

import codecs
import pickletools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from loadstone._errors import DamagedError
from loadstone._limits import LimitUsage
from loadstone._pickles import embedded
from loadstone._pickles.joblib import WRAPPERS
from loadstone._pickles.tape import Blob, Tape
from loadstone._storage.base import Source
from loadstone._storage.memory import Memory

COMPUTED = "(a name that the pickle computes)"
FROM_BYTES = "torch.storage._load_from_bytes"
"""It unpickles its argument, so it is only as harmless as that is."""

_PYTHON2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_LONGEST_NAME = 1000
_PAUSE = 1 << 16  # bytes between two checks of the limit
_VALUE, _PUT, _GET, _MARK, _STOP = (object() for _ in range(5))
_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


class _Global(NamedTuple):
    name: str


_LOADER, _ENCODE = _Global(FROM_BYTES), _Global("_codecs.encode")


class Walk:
    """One pickle. The stack holds text, bytes, globals, short tuples as lists, and else None.

    `found` is told each global. `FROM_BYTES` is told only if it is used other than on bytes that
    are in the file; those go to `nested` with True. Other bytes that start as a file does go there
    with False. `raw_arrays` is given joblib's class, and says where the data of each array ends.
    """

    def __init__(
        self,
        source: Source,
        offset: int,
        usage: LimitUsage,
        found: Callable[[str], None],
        nested: Callable[[Source, bool], None],
        raw_arrays: Callable[[str], dict[int, int]],
    ) -> None:
        self.tape, self.usage = Tape(source, offset, usage), usage
        self.found, self.nested, self.raw_arrays = found, nested, raw_arrays
        self.gaps: dict[int, int] | None = None
        self.wrapper = ""
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.frame_end = 0

    def run(self) -> int:
        """The offset after the pickle."""
        tape, source = self.tape, self.tape.source
        try:
            self._run()
            if self.frame_end not in (0, tape.offset):  # the next pickle could start at either
                raise ValueError("the pickle stops inside a frame")
        except (IndexError, KeyError, ValueError) as error:
            how = "stops unfinished" if tape.offset >= source.size else "is garbled"
            raise DamagedError(
                source.name, f"the pickle {how} at byte {min(tape.offset, source.size):,}."
            ) from error
        return tape.offset

    def _run(self) -> None:
        """The commonest instructions are inline, for speed."""
        tape, memo, marks, number = self.tape, self.memo, self.marks, int.from_bytes
        stack, data, at, pause_at, spent = self.stack, b"", 0, 0, 0
        try:
            while True:
                if at >= pause_at:
                    tape.at = at
                    pause_at, spent = self.pause(spent), 0
                    data, at = tape.data, tape.at
                action, opcode, size, cost = _ACTIONS[data[at]]
                at += 1
                spent += cost
                if action is _VALUE:
                    stack.append(None)
                    at += size
                elif action is _PUT:
                    memo[number(data[at : at + size], "little") if size else len(memo)] = stack[-1]
                    at += size
                elif action is _GET:
                    stack.append(memo[number(data[at : at + size], "little")])
                    at += size
                elif action is _MARK:
                    marks.append(stack)
                    stack = []
                elif action is _STOP:
                    self.usage.opcodes += spent
                    if stack.pop() == _LOADER:  # whoever loads the file may call it
                        self.found(FROM_BYTES)
                    return
                else:
                    tape.at, self.stack = at, stack
                    if action(self, opcode) or tape.data is not data:
                        data, pause_at = tape.data, 0
                    stack, at = self.stack, tape.at
        finally:
            if tape.data is data:
                tape.at = at

    def pause(self, spent: int) -> int:
        """Count the work and read ahead. Returns the `at` of the next pause."""
        tape, usage = self.tape, self.usage
        usage.charge(spent, tape.source.name, "its pickle is too long")
        if 0 < self.frame_end < tape.offset:  # Python's unpicklers disagree on what comes next
            raise ValueError("an instruction runs past its frame")
        if self.frame_end == tape.offset:
            self.frame_end = 0
        refill_at = tape.refill()
        frame_at = tape.at + self.frame_end - tape.offset if self.frame_end else refill_at
        return min(refill_at, frame_at, tape.at + _PAUSE)

    def skip(self, opcode: Any) -> None:
        """Step over the argument."""
        size = opcode.arg.n
        if size == pickletools.UP_TO_NEWLINE:
            self.tape.line()
        elif size in _WIDTHS:
            self.tape.window(self.tape.number(_WIDTHS[size]))
        else:
            self.tape.take(size)

    def operands(self, opcode: Any) -> list[Any]:
        """Take the instruction's operands off the stack."""
        count, values = len(opcode.stack_before), []
        if pickletools.markobject in opcode.stack_before:
            values, self.stack = self.stack, self.marks.pop()
            count -= 2
        for _ in range(count):
            values.insert(0, self.stack.pop())
        if _LOADER in values:
            self.found(FROM_BYTES)
        return values

    def other(self, opcode: Any) -> None:
        if opcode.arg:
            self.skip(opcode)
        if opcode.stack_before:
            self.operands(opcode)
        if opcode.stack_after:
            self.stack.append(None)

    def group(self, opcode: Any) -> None:
        values = self.operands(opcode)
        self.stack.append(values if len(values) <= 2 and list not in map(type, values) else None)

    def pop(self, opcode: Any) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.stack = self.marks.pop()

    def dup(self, opcode: Any) -> None:
        self.stack.append(self.stack[-1])

    def frame(self, opcode: Any) -> bool:
        """True asks for a pause."""
        size = self.tape.number(8)
        if self.frame_end:
            raise ValueError("a frame starts inside another")
        self.frame_end = self.tape.offset + size
        return True

    def memo_line(self, opcode: Any) -> None:
        """PUT and GET of protocol 0."""
        if opcode.name == "PUT" and not self.stack:
            raise IndexError("there is nothing to put")
        line = self.tape.line()
        index = int(line) if len(line) < 20 else -1
        if not 0 <= index < 1 << 32:  # larger ones could be chosen to collide in the dict
            raise ValueError("memo index out of range")
        if opcode.name == "PUT":
            self.memo[index] = self.stack[-1]
        else:
            self.stack.append(self.memo[index])

    def data(self, opcode: Any) -> None:
        size, text = self.tape.number(_WIDTHS[opcode.arg.n]), "UNICODE" in opcode.name
        if size > _LONGEST_NAME:
            head = b"" if text else self.tape.peek(embedded.HEAD)
            value: Any = Blob(self.tape.window(size), text=text)
        else:
            value = head = self.tape.take(size)
        if not text:
            self.look_into(value, head)
        if type(value) is bytes and "BYTE" not in opcode.name:
            value = value.decode("utf-8", "surrogateescape")
        self.stack.append(value)

    def look_into(self, data: Blob | bytes, head: bytes) -> None:
        """Bytes may be unpickled by whoever gets them. Torch's loader has its turn later."""
        if len(head) >= embedded.SHORTEST and embedded.may_be_file(head):
            below = self.stack or (self.marks[-1] if self.marks else [])
            if below[-1:] != [_LOADER]:
                self.nested(self.source_of(data), False)

    def source_of(self, data: Blob | bytes) -> Source:
        return data.source() if isinstance(data, Blob) else Memory(data, self.tape.source.name)

    def build(self, opcode: Any) -> bool:
        """True asks for a pause, after a step over the data of one of joblib's arrays."""
        self.other(opcode)
        tape = self.tape
        if not self.gaps or tape.offset not in self.gaps:
            return False
        if self.frame_end not in (0, tape.offset):
            raise ValueError("an array lies inside a frame")
        self.frame_end = 0
        tape.window(self.gaps[tape.offset] - tape.offset)
        return True

    def line(self, opcode: Any) -> None:
        line = self.tape.line()
        if opcode.name == "UNICODE":
            self.stack.append(codecs.decode(line, "raw-unicode-escape"))
        else:  # with an escape in it, it will be reported as a computed name
            plain = re.fullmatch(rb"(['\"])([\w.]*)\1", line)
            self.stack.append(plain and plain[2].decode())

    def reference(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str:
            dotted = COMPUTED
        else:
            dotted = f"{_PYTHON2.get(module, module)[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}"
        if dotted in WRAPPERS and self.wrapper in ("", dotted):
            if not self.wrapper:
                self.wrapper, self.gaps = dotted, self.raw_arrays(dotted)
        elif dotted != FROM_BYTES:
            self.found(dotted)
        self.stack.append(_Global(dotted))

    def named_global(self, opcode: Any) -> None:
        module, name = self.tape.line().decode(), self.tape.line().decode()
        self.reference(module, name)
        if opcode.name == "INST":
            self.operands(opcode)
            self.stack.append(None)

    def stack_global(self, opcode: Any) -> None:
        self.reference(*self.operands(opcode))

    def extension(self, opcode: Any) -> None:
        self.found(f"(copyreg extension {self.tape.number(opcode.arg.n)})")
        self.stack.append(None)

    def reduce(self, opcode: Any) -> None:
        args, function = self.stack.pop(), self.stack.pop()
        result: Blob | bytes | None = None
        if function == _LOADER:
            match args:
                case [bytes() | Blob() as data]:
                    self.nested(self.source_of(data), True)
                case _:
                    self.found(FROM_BYTES)
        elif function == _ENCODE:  # how protocols 0 to 2 spell bytes
            match args:
                case [Blob(text=True) as blob, "latin1"]:
                    result, start = blob, blob.stored.read(0, 2 * embedded.HEAD)
                    self.look_into(blob, start.decode(errors="ignore").encode("latin-1", "replace"))
                case [str() as text, "latin1"]:
                    self.usage.opcodes += len(text) // 256
                    result = text.encode("latin-1", "replace")
                    self.look_into(result, result)
        self.stack.append(result)


def _action(opcode: Any) -> tuple[Any, Any, int, int]:
    """With the size of its argument, and its cost in opcodes by the time and memory it takes."""
    choices = (
        ("STOP", _STOP, 1),
        ("MARK", _MARK, 3),
        (".*BINPUT|MEMOIZE", _PUT, 2),
        (".*BINGET", _GET, 1),
        ("BININT.?|BINFLOAT|NONE|NEWTRUE|NEWFALSE|EMPTY_.*", _VALUE, 1),
        ("PUT|GET", Walk.memo_line, 7),
        ("POP", Walk.pop, 2),
        ("DUP", Walk.dup, 2),
        ("FRAME", Walk.frame, 16),
        ("TUPLE.?", Walk.group, 5),
        ("STRING|UNICODE", Walk.line, 10),
        (".*(STRING|UNICODE|BYTES|BYTEARRAY).?", Walk.data, 5),
        ("GLOBAL|INST", Walk.named_global, 64),
        ("STACK_GLOBAL", Walk.stack_global, 64),
        ("EXT.", Walk.extension, 64),
        ("BUILD", Walk.build, 5),
        ("REDUCE", Walk.reduce, 2),
        (".*", Walk.other, 5),
    )
    action, cost = next(choice[1:] for choice in choices if re.fullmatch(choice[0], opcode.name))
    return action, opcode, opcode.arg.n if opcode.arg else 0, cost


_ACTIONS = {ord(opcode.code): _action(opcode) for opcode in pickletools.opcodes}
