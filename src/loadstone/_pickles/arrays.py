"""NumPy arrays and scalars, as pickles spell them."""

from __future__ import annotations

import re
import sys
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._engine.stored import Stored
from loadstone._engine.views import transpose
from loadstone._numpy import Array, np
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._pickles.tape import Blob
from loadstone._storage.base import Source
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor
from loadstone._trees.naming import SCALARS
from loadstone._trees.opaque import Opaque

CODES = {f"{dtype.kind}{dtype.itemsize}": dtype for dtype in DTYPES.values() if dtype.builtin}
"""By NumPy's type string, less its byte order."""
_OTHER_COST = 128  # in opcodes, of an array that is no tensor


def data_source(builder: Builder, data: Any, size: int | None = None) -> Source:
    """The raw bytes that a pickle gave in any of its spellings; `size` of them, if given."""
    if type(data) is str:  # Python 2's, decoded as UTF-8 if that worked: the length tells
        builder.charge(len(data) // 32)
        data = data.encode("latin-1" if len(data) == size else "utf-8")
    source = None
    if type(data) is Blob:
        source = data.source(size)
    elif type(data) in (bytes, bytearray):
        source = Memory(data, builder.file)
    if source is None or size not in (None, source.size):
        raise builder.damaged("an array's data does not fit its shape")
    return source


def type_of(builder: Builder, dtype: Any) -> tuple[DType | str, str]:
    """The dtype, or NumPy's code for one that no tensor has; and the byte order."""
    if type(dtype) is not Opaque or dtype._type_name != "numpy.dtype" or not dtype._args:
        return "?", "little"  # such as NumPy's variable-width strings
    code, state = dtype._args[0], dtype._state
    marker = state[1] if type(state) is tuple and len(state) > 1 else "<"
    if type(marker) is not str or marker not in ("<", ">", "|", "="):
        raise builder.damaged("an array has no byte order")
    order = "big" if marker == ">" else "little"
    if type(code) is Opaque:  # an ml_dtypes class
        code = code._type_name[-100:].rpartition(".")[2]
    if type(code) is not str:
        raise builder.damaged("an array has no dtype")
    return CODES.get(code) or DTYPES.get(code) or code, order


def make_array(builder: Builder, data: Any, dtype: Any, sizes: Any, axes: Any) -> Any:
    """`axes` is how to transpose what the data holds in C order, or True to reverse it."""
    shape = builder.usage.shape(sizes, builder.file, "an array")
    kind, order = type_of(builder, dtype)
    if isinstance(kind, str):
        return _other_array(builder, data, kind, order, shape, fortran=axes is True)
    if axes is True:
        shape, axes = shape[::-1], range(len(shape))[::-1]
    source = data_source(builder, data, prod(shape) * kind.itemsize)
    node = Stored(source, 0, kind, shape, byteorder=order)
    return Tensor(transpose(node, axes) if axes else node)


def _other_array(
    builder: Builder, data: Any, code: str, order: str, shape: tuple[int, ...], *, fortran: bool
) -> Any:
    """Strings make a real array; dates and records stay inert."""
    builder.charge(_OTHER_COST)
    if type(data) is list:
        return _object_array(builder, data, shape)
    if type(data) is Blob:
        builder.charge(data.stored.size // 32)
        data = data.source().read_all()
    if not re.fullmatch(r"[US][1-9]\d{0,6}", code):
        return Opaque("numpy.ndarray", (code, shape, data))
    dtype = np.dtype(code).newbyteorder(">" if order == "big" else "<")
    builder.charge(prod(size or 1 for size in shape) * dtype.itemsize // 32)
    raw = data_source(builder, data, prod(shape) * dtype.itemsize).read_all()
    array = np.frombuffer(raw, dtype)
    if not is_printable(array):
        raise builder.damaged("an array of strings holds something other than text")
    return array.reshape(shape, order="F" if fortran else "C").copy()


def is_printable(array: Array) -> bool:
    """Whether its strings hold only code points and its dates have a unit, as NumPy assumes."""
    dtype = array.dtype
    if dtype.names:
        try:
            return all(is_printable(array[name]) for name in dtype.names)
        except ValueError:  # its fields have more axes, all told, than an array can
            return False
    if dtype.kind == "M" and np.datetime_data(dtype)[0] == "generic":
        return bool(np.isnat(array).all())
    if dtype.kind != "U" or not array.nbytes:
        return True
    return bool(np.ascontiguousarray(array).view(f"{dtype.str[0]}u4").max() <= 0x10FFFF)


def _object_array(builder: Builder, items: list[Any], shape: tuple[int, ...]) -> Any:
    """A real array if it holds only plain values; else a record, so that naming looks inside."""
    if len(items) != prod(shape):
        raise builder.damaged("an array's objects do not fit its shape")
    builder.charge(max(1, len(shape)) * len(items))
    if items and all(type(item) in SCALARS for item in items):
        return np.array(items, object).reshape(shape)
    for size in reversed(shape[1:] if items else ()):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    record = Opaque("numpy.ndarray", ())
    record._elements = items
    return record


def _finish_array(builder: Builder, record: Opaque | None, state: Any) -> Any:
    if type(state) is not tuple or len(state) < 4:
        return NotImplemented
    versioned = type(state[0]) is int
    if len(state) > 4 + versioned:  # a subclass that adds state of its own
        builder.charge(len(state))
        rest = Opaque("numpy.ndarray", ())
        rest._elements = [
            _finish_array(builder, None, state[: 4 + versioned]),
            *state[4 + versioned :],
        ]
        return rest
    shape, dtype, fortran, data = state[-4:]
    return make_array(builder, data, dtype, shape, type(fortran) in (bool, int) and bool(fortran))


def _finish_masked(builder: Builder, record: Opaque, state: Any) -> Any:
    if type(state) is not tuple or len(state) != 7:
        return NotImplemented
    _, shape, dtype, fortran, data, mask, fill = state
    masked = Opaque("numpy.ma.MaskedArray", ())
    masked._state = {"data": make_array(builder, data, dtype, shape, fortran is True)}
    if type(masked._state["data"]) is Tensor:
        mask = make_array(builder, mask, Opaque("numpy.dtype", ("b1",)), shape, fortran is True)
    masked._state.update(mask=mask, fill_value=fill)
    return masked


def _from_buffer(builder: Builder, args: tuple[Any, ...]) -> Any:
    match args:
        case (data, dtype, shape, str() as order) | (data, dtype, shape, str() as order, None):
            return make_array(builder, data, dtype, shape, order == "F")
        case (data, dtype, tuple() as shape, str(), tuple() as axes):
            if all(type(axis) is int for axis in axes) and sorted(axes) == [*range(len(shape))]:
                return make_array(builder, data, dtype, shape, axes)
    raise builder.damaged("an array is not described as NumPy describes one")


def _scalar(builder: Builder, args: tuple[Any, ...]) -> Any:
    if len(args) != 2:
        return NotImplemented
    (kind, order), raw = type_of(builder, args[0]), args[1]
    if isinstance(kind, str):
        if kind in ("U0", "S0"):
            return "" if kind == "U0" else b""
        if type(raw) is bytes and kind == f"U{len(raw) / 4:g}":  # a list of labels may be long
            builder.charge(24 + len(raw) // 32)
            return raw.decode(f"utf-32-{order[0]}e", "surrogatepass").rstrip("\0")
        value = _other_array(builder, raw, kind, order, (), fortran=False)
        return NotImplemented if type(value) is Opaque else value.item()
    if type(raw) is not bytes or len(raw) != kind.itemsize:
        builder.charge(16)
        raw = data_source(builder, raw, kind.itemsize).read_all()
    if kind.builtin and order == sys.byteorder:  # a history of losses may be long
        return np.frombuffer(raw, kind.carrier)[0]
    carrier = kind.carrier.newbyteorder(">" if order == "big" else "<")
    return np.frombuffer(raw, carrier).astype(kind.carrier).view(kind.numpy)[0]


def _wrapped_array(builder: Builder, args: tuple[Any, ...]) -> Any:
    """JAX's and dill's: the function, its arguments, the array's state, and their own state."""
    return _finish_array(builder, None, args[2]) if len(args) in (3, 4) else NotImplemented


_CORES = ("numpy.core", "numpy._core")
ARRAYS = Vocabulary(
    calls={
        **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
        **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
        "jax._src.array._reconstruct_array": _wrapped_array,
        "jax._src.device_array.reconstruct_device_array": _wrapped_array,
        "dill._dill._create_array": _wrapped_array,
    },
    finishes={
        **{f"{core}.multiarray._reconstruct": _finish_array for core in _CORES},
        "numpy.ma.core._mareconstruct": _finish_masked,
    },
    takes_data=frozenset(f"{core}.numeric._frombuffer" for core in _CORES),
)
