"""Whether the tensors of a step are finite."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence

from loadstone._dtypes import DType
from loadstone._engine.boxes import Box
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import Named, sweep
from loadstone._numpy import Array, np

# The bits of infinity. Above them, with either sign, are those of NaN.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


class Flaw(enum.IntEnum):
    """In order: a mask may hold infinities all along, and still turn to NaN."""

    NONE = 0
    INFINITY = 1
    NAN = 2


Health = dict[str | None, Flaw]
"""The worst value of each floating tensor."""


def health_of(tensors: Sequence[Named]) -> Health:
    floats = [(name, node) for name, node in tensors if node.dtype.kind in "fc"]
    found: list[tuple[Flaw, str | None]] = []

    def visit(index: int, box: Box, reader: Reader) -> None:
        name, node = floats[index]
        if flaw := _flaw(node.take(box, reader), node.dtype):
            found.append((flaw, name))

    sweep(floats, visit)
    return {name: Flaw.NONE for name, _ in floats} | {name: flaw for flaw, name in sorted(found)}


def _flaw(values: Array, dtype: DType) -> Flaw:
    if dtype.name in _INFINITY:
        # Two integer maxima need no scratch memory, and are fast for 16-bit floats too.
        size = dtype.itemsize
        positive = int(values.view(f"i{size}").max())
        negative = int(values.view(f"u{size}").max()) - (1 << 8 * size - 1)
        excess = max(positive, negative) - _INFINITY[dtype.name]
        return Flaw.NONE if excess < 0 else Flaw.NAN if excess else Flaw.INFINITY
    if dtype.itemsize == 1:
        return Flaw(_flaws_by_byte(dtype)[values.view(np.uint8)].max())
    parts = np.ascontiguousarray(values).view(f"f{dtype.itemsize // 2}")  # of complex numbers
    return Flaw.NAN if np.isnan(parts).any() else Flaw(int(np.isinf(parts).any()))


@functools.cache
def _flaws_by_byte(dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        values = np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    flaws: Array = np.where(np.isnan(values), Flaw.NAN, np.isinf(values)).astype(np.uint8)
    return flaws
