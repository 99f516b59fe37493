"""The header of an .npy file: a Python literal that gives a dtype, an order and a shape."""

from __future__ import annotations

import re
import warnings
from typing import Any, NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._errors import FormatError
from loadstone._formats.reading import Input
from loadstone._storage.base import Source

MAGIC = b"\x93NUMPY"
ALIGNMENT = 64
FIRST_READ = 128
"""The size of nearly every header."""

_USUAL = re.compile(
    r"\{'descr': '([<>|=]\w{1,9})', 'fortran_order': (True|False), "
    r"'shape': \(((?:\d{1,19}, ?){0,64}\d{0,19})\),? ?\}\s*",
    re.ASCII,
)
_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")  # Python 2 wrote a shape as (3L, 4L)


class Header(NamedTuple):
    descr: Any
    """NumPy's type string, or a list of fields."""
    fortran: bool
    shape: Shape
    size: int
    """Where the data starts."""


def parse(file: Input, source: Source, head: bytes, what: str) -> Header:
    """`head` is the start of the source, which has the magic."""
    source.require(0, 12, f"the header of {what}")
    if head[6] not in (1, 2, 3):
        raise FormatError(
            file.label,
            f"{what} has version {head[6]} of NumPy's format, and loadstone knows 1 to 3. "
            "Upgrade loadstone, or download the file again.",
        )
    start = 10 if head[6] == 1 else 12
    size = start + int.from_bytes(head[8:start], "little")
    if size > len(head):
        head = file.inner(source).header(0, size, f"the header of {what}")
        charge(file, size // 8)
    text = head[start:size].decode("utf-8" if head[6] == 3 else "latin-1", errors="replace")
    if usual := _USUAL.fullmatch(text):
        descr, fortran = usual[1], usual[2] == "True"
        sizes: Any = [int(digits) for digits in usual[3].replace(",", " ").split()]
    else:
        match _literal(file, text.strip()):
            case {"descr": descr, "fortran_order": bool(fortran), "shape": sizes}:
                pass
            case _:
                raise file.damaged(f"the header of {what} gives no dtype, order and shape")
    return Header(descr, fortran, file.usage.shape(sizes, file.label, what), size)


def charge(file: Input, opcodes: int) -> None:
    file.usage.charge(opcodes, file.label, "its array headers are too many or too long")


def _literal(file: Input, text: str) -> Any:
    import ast

    # Python's parser takes hundreds of bytes for each character, so a long header counts extra.
    charge(file, len(text) * (6 + len(text) // 4096))
    with warnings.catch_warnings(action="ignore"):  # about escapes and the like
        for spelling in (text, _LONG.sub("", text)):
            try:
                return ast.literal_eval(spelling)
            except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
                continue
    return None


def type_string(dtype: DType) -> str:
    """NumPy's name for one of its own dtypes, little-endian."""
    return f"{'|' if dtype.itemsize == 1 else '<'}{dtype.kind}{dtype.itemsize}"


def render(dtype: DType, shape: Shape) -> bytes:
    text = f"{{'descr': '{type_string(dtype)}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
