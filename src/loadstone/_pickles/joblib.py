"""joblib's dumps: pickles in which the raw data of each array follows its description."""

from __future__ import annotations

import re
from math import prod
from typing import Any, NamedTuple

from loadstone._errors import FormatError
from loadstone._pickles.arrays import make_array, type_of
from loadstone._pickles.machine import unpickle
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._pickles.tape import Blob
from loadstone._trees.opaque import Opaque

_PACKAGES = ("joblib", "sklearn.externals.joblib")
WRAPPERS = frozenset(f"{package}.numpy_pickle.NumpyArrayWrapper" for package in _PACKAGES)
_OLD_WRAPPERS = [
    f"{package}.{module}.{name}"
    for package in _PACKAGES
    for module in ("numpy_pickle", "numpy_pickle_compat")
    for name in ("NDArrayWrapper", "ZNDArrayWrapper")
]
_HOLDS_OBJECTS = 1  # among the flags of a dtype
_PLAIN_DTYPE = (None, None, None, -1, -1, 0)  # no subarray, names or fields; no size; no flags
_PICKLE_COST = 100  # in opcodes


class Gap(NamedTuple):
    """Bytes inside the pickle that are not its instructions."""

    end: int
    is_pickle: bool
    is_plain: bool
    """Whether NumPy is sure to agree on where it ends."""


class Arrays:
    """The arrays of one dump. `inner` is the vocabulary of those that hold objects."""

    def __init__(self, inner: Vocabulary) -> None:
        self._inner = inner
        self.gaps: dict[int, Gap] = {}
        """By their offsets."""
        finishes = dict.fromkeys(WRAPPERS, self._read) | dict.fromkeys(_OLD_WRAPPERS, _refuse_old)
        self.vocabulary = Vocabulary(finishes=finishes)

    def _read(self, builder: Builder, wrapper: Opaque, state: Any) -> Any:
        tape = builder.tape
        assert tape
        match state:
            case {"shape": sizes, "order": str(order), "dtype": Opaque() as dtype}:
                shape = builder.usage.shape(sizes, builder.file, "an array")
            case _:
                raise builder.damaged("an array is not described as joblib describes one")
        start, itemsize = tape.offset, _itemsize(builder, dtype)
        details = dtype._state[2:] if type(dtype._state) is tuple else ()
        if itemsize is None:
            builder.charge(_PICKLE_COST)
            array, end = unpickle(tape.source, start, builder.usage, self._inner)
            tape.window(end - start)
        else:
            if state.get("numpy_array_alignment_bytes") is not None:
                tape.take(tape.number(1))
            data = Blob(tape.window(prod(shape) * itemsize), text=False)
            builder.usage.earn(data.stored.size)
            array = make_array(builder, data, dtype, shape, order == "F")
        is_plain = itemsize is None or details == _PLAIN_DTYPE or _is_text(dtype, itemsize)
        self.gaps[start] = Gap(tape.offset, itemsize is None, is_plain)
        return array


def _itemsize(builder: Builder, dtype: Opaque) -> int | None:
    """None for an array of objects, which follows as a pickle of its own."""
    kind, _ = type_of(builder, dtype)
    match dtype._state:
        case (_, _, _, _, _, _, _, int(flags), *_) if flags & _HOLDS_OBJECTS:
            return None
    if not isinstance(kind, str):
        return kind.itemsize
    if kind == "?" or kind.startswith("O"):
        return None
    code = re.fullmatch(r"([USVMmfc])([0-9]{1,9})", kind)
    if code is None:
        raise builder.damaged("an array has no dtype that NumPy knows")
    return int(code[2]) * (4 if code[1] == "U" else 1)


def _is_text(dtype: Opaque, itemsize: int) -> bool:
    match dtype._args, dtype._state:
        case (str(code), *_), (_, _, None, None, None, int(size), _, _):
            return code.startswith(("U", "S")) and size == itemsize
    return False


def _refuse_old(builder: Builder, wrapper: Opaque, state: Any) -> Any:
    raise FormatError(
        builder.file,
        "this is a dump of joblib before 0.10, whose arrays are in the numbered .npy files beside "
        "it. Open those, or if you trust it, load it with joblib.load and dump it again.",
    )
