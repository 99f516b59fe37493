"""Reading a few values of each tensor, which is enough to tell most from one another."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping
from math import prod
from typing import NamedTuple

from loadstone._codecs.floats import BFLOAT16, FLOAT16, Typed, cast_into, widen
from loadstone._dtypes import FLOAT32, DType
from loadstone._engine.node import Node
from loadstone._engine.sweep import read_all
from loadstone._engine.views import view
from loadstone._numpy import Array, np
from loadstone._tensors.tensor import Tensor, node_of

_PROBES = 24
_READ_WHOLE = 256 << 10  # bytes; one read of this costs less than the probes would
_NEGATIVE_ZERO = 0x8000  # in bfloat16
_HELD = 128  # tensors that were read whole


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    @classmethod
    def between(cls, a: DType, b: DType) -> Tolerance:
        """What rounding to 16 bits on the way can do, or to 8 where either side has only those."""
        if a.kind != "f" and b.kind != "f":
            return cls(0, 0)
        return cls(2**-2, 2**-9) if min(a.itemsize, b.itemsize) == 1 else cls(2**-7, 2**-24)

    def error(self, ours: Array, theirs: Array) -> float | None:
        """How far apart values are, if they are all within it."""
        with np.errstate(all="ignore"):
            gaps = np.where(
                (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, abs(ours - theirs)
            )
            within = (gaps == 0) | (gaps <= self.atol + self.rtol * abs(theirs))
        return float(gaps.sum()) if within.all() else None


@functools.lru_cache(maxsize=1024)
def probes(count: int) -> Array:
    """Flat indexes: all of a small tensor's, and the same scattered few for each larger size."""
    if count <= _PROBES:
        return np.arange(count)
    return np.sort(np.random.default_rng(count).integers(count, size=_PROBES))


class Sampler:
    """For the tensors of one side. Values come as float64."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.names = [n for n, t in tensors.items() if prod(t.shape) and not node_of(t).problem()]
        """Of those that have values."""
        self._whole = functools.lru_cache(_HELD)(self._read_whole)
        nodes = [(name, node_of(tensors[name])) for name in self.names]
        ends = [(n, _element(node, i)) for n, node in nodes for i in (0, prod(node.shape) - 1)]
        arrays = read_all(ends, thorough=False)
        values = [
            _real(array, node.dtype)[0] for array, (_, node) in zip(arrays, ends, strict=True)
        ]
        self.corners = dict(
            zip(self.names, zip(values[::2], values[1::2], strict=True), strict=True)
        )
        """The first value and the last, which no transpose or reshape moves."""

    def _read_whole(self, name: str) -> Array:
        node = node_of(self.tensors[name])
        return _real(read_all([(name, node)], thorough=False)[0], node.dtype)

    def at(self, name: str, indexes: Array) -> Array:
        node = node_of(self.tensors[name])
        if node.nbytes <= _READ_WHOLE:
            values: Array = self._whole(name)[indexes]
            return values
        arrays = read_all(
            [(name, _element(node, index)) for index in indexes.tolist()], thorough=False
        )
        return _real(np.concatenate([array.reshape(1) for array in arrays]), node.dtype)

    def is_constant(self, name: str) -> bool:
        """As far as a sample shows. Fresh biases and norms are."""
        first, last = self.corners[name]
        count = prod(self.tensors[name].shape)
        return first == last and count > 1 and bool((self.at(name, probes(count)) == first).all())


def _element(node: Node, index: int) -> Node:
    picks: list[range] = []
    for size in reversed(node.shape):
        index, place = divmod(index, size)
        picks.insert(0, range(place, place + 1))
    return view(node, tuple(picks), tuple(range(len(picks))))


def _real(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        real: Array = widen(values.reshape(-1), dtype).real.astype(np.float64)
    return real


class Rounding:
    """Gives values keys that they keep through a cast to any of some dtypes."""

    def __init__(self, dtypes: Iterable[DType]) -> None:
        narrow = {dtype for dtype in dtypes if dtype.kind == "f" and dtype.itemsize == 1}
        self._dtypes = [FLOAT32, FLOAT16, *sorted(narrow, key=lambda dtype: dtype.name)]

    def keys(self, rows: Array) -> list[set[Hashable]]:
        """For each row of values: their bits in bfloat16, after each cast."""
        with np.errstate(all="ignore"):
            values = Typed(rows.astype(np.float32), FLOAT32)
        found = []
        for dtype in self._dtypes:
            between, rounded = Typed.empty(rows.shape, dtype), Typed.empty(rows.shape, BFLOAT16)
            cast_into(between, values)
            cast_into(rounded, between)
            bits = rounded.array.view(np.uint16)
            found.append(map(tuple, np.where(bits == _NEGATIVE_ZERO, 0, bits).tolist()))
        return list(map(set, zip(*found, strict=True)))
