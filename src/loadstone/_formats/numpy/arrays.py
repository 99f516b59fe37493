"""The one array of an .npy file, or of a member of an .npz."""

from __future__ import annotations

import re
import warnings
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.node import Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import transpose
from loadstone._errors import FormatError
from loadstone._formats.numpy.header import Header, charge
from loadstone._formats.reading import Input
from loadstone._numpy import np
from loadstone._pickles.arrays import CODES, is_printable
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque

_NUMBER = re.compile(r"([<>|=]?)([biufcV])([1-9]\d?)", re.ASCII)
_TYPE = re.compile(r"[<>|=]?(\w+|\?|[Mm]8\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])", re.ASCII)
# NumPy saves the types of ml_dtypes under codes that do not name them. Only these two codes have
# one meaning: raw bytes of NumPy's own are '|V2', and the other 8-bit floats all share '<V1'.
_BORROWED = {"<V2": DTYPES["bfloat16"], "<f1": DTYPES["float8_e5m2"]}
_OTHER_COST = 160  # in opcodes, of an array that is no tensor


def describe(file: Input, source: Source, header: Header, what: str) -> tuple[Any, int]:
    """A lazy Tensor, or the value itself if it holds no numbers; and where its data ends."""
    descr, _, shape, start = header
    if type(descr) is str and descr in DTYPES:  # NumPy knows some names only with ml_dtypes loaded
        return _tensor(source, header, DTYPES[descr], "little", what)
    number = _NUMBER.fullmatch(descr) if type(descr) is str else None
    if number is None:
        return _other(file, source, header, what)
    order, kind, itemsize = number.groups()
    if dtype := CODES.get(kind + itemsize) or _BORROWED.get(descr):
        return _tensor(source, header, dtype, "big" if order == ">" else "little", what)
    size = prod(shape) * int(itemsize)
    source.require(start, size, what)
    error = FormatError(
        file.label,
        f"NumPy saved its dtype as {quoted(descr)}, which does not say what the bytes mean. "
        "Leave it out, or save it again as a standard dtype.",
    )
    return Tensor(Unreadable(shape, UINT8, error), descr), start + size


def _tensor(
    source: Source, header: Header, dtype: DType, byteorder: str, what: str
) -> tuple[Tensor, int]:
    _, fortran, shape, start = header
    stored = shape[::-1] if fortran else shape
    node = Stored(source, start, dtype, stored, byteorder=byteorder, what=what)
    logical = transpose(node, range(len(shape))[::-1]) if fortran else node
    return Tensor(logical), start + node.nbytes


def hold(file: Input, size: int, what: str) -> None:
    """Count a plain value, which unlike a tensor is kept in memory."""
    file.usage.pickle_bytes += size
    if file.usage.pickle_bytes > file.limits.pickle_bytes:
        raise file.limits._exceeded("pickle_bytes", file.label, f"{what} is too big a plain value")


def _other(file: Input, source: Source, header: Header, what: str) -> tuple[Any, int]:
    """Strings, dates and records become real arrays. Objects are a pickle."""
    descr, fortran, shape, start = header
    charge(file, _OTHER_COST)
    try:
        _require_usual(descr)
        with warnings.catch_warnings(action="ignore"):  # about old spellings
            dtype = np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, OverflowError) as error:
        raise file.damaged(f"{what} has no dtype that NumPy knows") from error
    if dtype.hasobject:
        return _objects(file, source, header)
    if dtype.kind in "biufc":  # spelled by another writer, as 'double' or '<d'
        return describe(file, source, header._replace(descr=dtype.str), what)
    size = prod(shape) * dtype.itemsize
    source.require(start, size, what)
    if not size:  # it could have any number of empty rows
        small = prod(n or 1 for n in shape) * max(1, dtype.itemsize) < 1 << 12
        return np.zeros(shape, dtype) if small else Opaque("numpy.ndarray", (shape,)), start
    hold(file, size, what)
    data = bytearray(size)
    source.read_into(start, memoryview(data))
    array = np.frombuffer(data, dtype)
    if not is_printable(array):
        raise file.damaged(f"{what} holds strings or dates that make no sense")
    array = array.reshape(shape, order="F" if fortran else "C")
    return array.item() if not shape and dtype.kind in "US" else array, start + size


def _require_usual(descr: Any) -> None:
    """NumPy parses far more than it writes, and some of that, such as 'M8[s/0]', crashes it."""
    if type(descr) is str and _TYPE.fullmatch(descr):
        return
    if type(descr) is not list:
        raise ValueError("neither a type nor a list of fields")
    for field in descr:
        match field:
            case (_, kind) | (_, kind, int()):
                _require_usual(kind)
            case (_, kind, tuple(sizes)) if all(type(size) is int for size in sizes):
                _require_usual(kind)
            case _:
                raise ValueError("not a field")


def _objects(file: Input, source: Source, header: Header) -> tuple[Any, int]:
    from loadstone._formats.pickle import VOCABULARY
    from loadstone._pickles.machine import unpickle

    array, end = unpickle(source, header.size, file.usage, VOCABULARY)
    if not header.shape:  # what np.save makes of a dict or any other lone object
        if type(array) is Opaque and len(array._elements or ()) == 1:
            return array[0], end
        if isinstance(array, np.ndarray) and not array.shape:
            return array.item(), end
    return array, end
