"""A user's function of pieces, and the tests that it gives what it would for the whole tensor.

A function is elementwise if it gives the same for one value alone as for that value among others.
So a few values of every piece are given to it alone. Pieces can be too uniform or too thin to show
a difference, so once in a job it also gets a small block of varied values.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import Any

from loadstone._codecs.floats import widen
from loadstone._dtypes import DTYPES
from loadstone._engine.boxes import Shape
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader, subject
from loadstone._numpy import Array, np
from loadstone._tensors import captures
from loadstone._tensors.arithmetic import MisfitError

_TEMPORARIES = 16  # bytes for each element that a function is taken to use on the way
_VARIED = (3, 0, -0.75, 1000, 1, 0.002, -41, 2, 0.3, 7, -2)
_BLOCK_SIZES = (5, 4, 3, 2, 2, 2)  # from the last axis on
_ULPS = 8  # a library's loops may round a lone value differently from a run of them

_NOT_ELEMENTWISE = (
    "the applied function is not elementwise: its answer for a value depends on other values, on "
    "the place, on the shape or on state, and it is given only a piece at a time. Use the lazy "
    "operators and reductions, as in t / t.max(), or call it on t.read()."
)
_CHANGED = (
    "something that the applied function reads has changed since apply was called, and so has its "
    "answer. Pass the value itself, as in lambda x, scale=settings.scale: x * scale."
)


class Applied(Elementwise):
    __slots__ = ("_bound", "_given", "_snapshot", "_state", "_zero")

    def __init__(self, shape: Shape, fn: Callable[..., Any], operands: Sequence[Node]) -> None:
        self._given, self._bound = fn, captures.bind(fn)
        self._state, self._snapshot = captures.state_of(fn), captures.snapshot(fn)
        with np.errstate(all="ignore"):
            self._zero = _call(self._bound, _zeros(operands))
            if self._zero.dtype.name not in DTYPES:
                raise MisfitError(
                    f"the function gives {self._zero.dtype} values. Have it return numbers."
                )
            if not _agree(self._zero, _call(self._bound, _zeros(operands))):
                raise MisfitError(_NOT_ELEMENTWISE)
        super().__init__(shape, DTYPES[self._zero.dtype.name], *operands)

    def weight(self) -> int:
        copies = sum(node.dtype.itemsize for node in self.operands)
        return super().weight() + copies + _TEMPORARIES

    def parameters(self) -> Hashable:
        # A lambda in a comprehension is a new object each time round, and must still keep ties.
        return self._state or id(self)

    def __getstate__(self) -> Any:
        attributes, slots = super().__getstate__()
        fn = self._given  # pickle sends a module's function by name, but not a copy of it
        if self._state and captures.state_of(fn) != self._state:
            fn = self._snapshot
        return attributes, {**slots, "_given": fn, "_bound": fn, "_snapshot": None, "_state": None}

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        given = [
            np.broadcast_to(value, out.shape).view(node.dtype.numpy)
            for node, value in zip(self.operands, values, strict=True)
        ]
        is_whole = all(value.shape == self.shape for value in values)

        def complain(fault: str, _: int) -> None:
            reader.warn(f"met a floating-point fault in the applied function: {fault}.")

        with np.errstate(all="call", under="ignore", call=complain):
            result = _call(self._bound, given)
        if result.dtype.name != self.dtype.name:
            raise MisfitError(
                f"the function gave {self.dtype} values at first, and then {result.dtype}. End it "
                "with astype."
            )
        ours = out.view(self.dtype.numpy)
        ours[...] = result
        with np.errstate(all="ignore"):
            fault = self._fault(given, ours, reader.tracker.vetted, is_whole=is_whole)
        if fault:
            raise MisfitError(fault if reader.name is None else f"{subject(reader.name)}: {fault}")

    def _fault(
        self, given: list[Array], result: Array, vetted: dict[Any, bool], *, is_whole: bool
    ) -> str | None:
        """`vetted` tells, for each node that the job has begun, whether its state has changed."""
        is_first = self not in vetted
        if is_first:
            vetted[self] = bool(self._state) and captures.state_of(self._bound) != self._state
        if vetted[self] and not _agree(result, _call(self._snapshot, given)):
            return _CHANGED
        if not self._state and not _agree(self._zero, _call(self._bound, _zeros(self.operands))):
            return _CHANGED  # in another process, where a module's variables may differ
        if is_whole:
            return None
        places = _telling_places([*given, result])
        if not self._holds_alone(given, result, places):
            return _NOT_ELEMENTWISE
        if is_first and not self._holds_in_blocks(given, result, places):
            return _NOT_ELEMENTWISE
        return None

    def _holds_alone(self, given: list[Array], result: Array, places: Iterable[int]) -> bool:
        indexes = [_index(place, result.shape) for place in places]
        try:
            alone = [_call(self._bound, [array[index] for array in given]) for index in indexes]
        except (ValueError, IndexError):  # it needs neighbours
            return False
        return _agree(np.stack([result[index] for index in indexes]), np.stack(alone))

    def _holds_in_blocks(self, given: list[Array], result: Array, places: list[int]) -> bool:
        sizes = [*_BLOCK_SIZES, *[1] * len(self.shape)]
        shape = tuple(min(n, size) for n, size in zip(self.shape[::-1], sizes, strict=False))[::-1]
        real = [np.resize(array.flat[places], shape) for array in given]
        varied = [
            np.resize(np.roll(_VARIED, number), shape).astype(array.dtype)
            for number, array in enumerate(given)
        ]
        for block in (real, varied):
            try:
                together = _call(self._bound, block)
            except Exception:  # made-up values may be outside what it takes
                if block is real:
                    raise
                continue
            some = np.linspace(0, together.size - 1, min(together.size, 7), dtype=int)
            if not self._holds_alone(block, together, some.tolist()):
                return False
        return all(self._ignores_shape(given, result, place) for place in places[:3])

    def _ignores_shape(self, given: list[Array], result: Array, place: int) -> bool:
        index = _index(place, result.shape)
        posing = [_posing(array[index], self.shape) for array in given]
        with contextlib.suppress(Exception):  # it saw through them, which says nothing
            answer = np.asarray(self._bound(*posing))
            return answer.size != 1 or _agree(result[index].reshape(1), answer.reshape(1))
        return True


def _zeros(operands: Sequence[Node]) -> list[Array]:
    return [np.zeros((1,) * len(node.shape), node.dtype.numpy) for node in operands]


def _call(fn: Callable[..., Any], pieces: Sequence[Array]) -> Array:
    shape = pieces[0].shape
    result = np.asarray(fn(*[piece.copy() for piece in pieces]))  # fn may work in place
    if result.shape != shape:
        raise MisfitError(
            f"the function turned a piece of shape {shape} into {result.shape}. It has to give "
            "one value for each that it gets."
        )
    return result


def _index(place: int, shape: Shape) -> tuple[Any, ...]:
    return (*(slice(at, at + 1) for at in np.unravel_index(place, shape)), ...)


def _telling_places(arrays: Sequence[Array]) -> list[int]:
    """The ends, a place between, and the extremes: a threshold touches those first."""
    size = arrays[0].size
    places = [size - 1, 0, size * 5 // 13]
    for array in arrays:
        if array.flags.c_contiguous and array.itemsize <= 8:
            # The bits of floats sort as their magnitudes do, within a sign.
            places += [int(array.view(f"{kind}{array.itemsize}").argmax()) for kind in "iu"]
    return list(dict.fromkeys(places))


def _agree(first: Array, second: Array) -> bool:
    if first.dtype.name != second.dtype.name:
        return False
    if first.tobytes() == second.tobytes():
        return True
    dtype = DTYPES[first.dtype.name]
    if dtype.kind not in "fc":
        return bool(np.array_equal(first, second))
    import ml_dtypes

    a, b = (
        widen(np.ravel(x).astype(dtype.numpy).view(dtype.carrier), dtype) for x in (first, second)
    )
    ulps = _ULPS if dtype.itemsize >= 4 else 1  # narrow floats are worked on in float32
    tolerance = ulps * float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]
    typical = float(np.median(np.abs(a[np.isfinite(a)]))) if np.isfinite(a).any() else 0.0
    return bool(np.allclose(a, b, tolerance, tolerance * typical, equal_nan=True))


class _Claim(int):
    """Is 1 to NumPy, so nothing large is made from it, but compares as another size does."""

    size: int

    def __new__(cls, size: int) -> _Claim:
        claim = super().__new__(cls, 1)
        claim.size = size
        return claim

    def __hash__(self) -> int:
        return hash(self.size)


def _claim_as(operation: Callable[[Any, Any], Any]) -> Callable[[_Claim, Any], Any]:
    return lambda claim, other: operation(
        claim.size, other.size if type(other) is _Claim else other
    )


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mod"):
    setattr(_Claim, f"__{_name}__", _claim_as(getattr(operator, _name)))


def _posing(value: Array, whole: Shape) -> Array:
    """One value that gives the whole tensor's shape to a function that branches on it."""

    class Posing(np.ndarray):
        shape: Any = tuple(map(_Claim, whole))
        size = _Claim(prod(whole))
        nbytes = _Claim(prod(whole) * value.itemsize)

        def __len__(self) -> int:
            return whole[0]

    return value.copy().view(Posing)
