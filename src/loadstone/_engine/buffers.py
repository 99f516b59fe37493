"""Allocating arrays, and copying between them."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterable
from math import prod

from loadstone._dtypes import UINT8, DType
from loadstone._engine.boxes import Shape
from loadstone._errors import SourceError
from loadstone._numpy import Array, np
from loadstone._text import human_bytes

_HUGE_PAGE = 2 << 20
_SHARING = range(32 << 10, _HUGE_PAGE // 2 + 1)
_ALIGNMENT = 64
_STRIP = 64


def allocate(shape: Shape, dtype: DType) -> Array:
    """An uninitialised array of the carrier dtype, which frees its own memory when dropped."""
    size = prod(shape) * dtype.itemsize
    try:
        if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return np.empty(shape, dtype.carrier)
        # Page faults cost more than the read itself, and a huge page takes 512 times fewer.
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (MemoryError, OSError, OverflowError) as error:
        raise SourceError(
            f"there is not enough memory for a tensor of {human_bytes(size)}. "
            "Read it in slices, or use convert, which needs none."
        ) from error
    start = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE
    spare = -size % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size + spare if spare < size // 8 else size)
    return np.ndarray(shape, dtype.carrier, pages, start)


class Allocator:
    """For many arrays at once: those too small for a huge page of their own share one."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._left = sum(size for size in sizes if size in _SHARING)
        self._page: Array | None = None

    def __call__(self, shape: Shape, dtype: DType) -> Array:
        size = prod(shape) * dtype.itemsize
        if size not in _SHARING:
            return allocate(shape, dtype)
        if self._page is None or len(self._page) < size:
            if self._left < _HUGE_PAGE:
                return allocate(shape, dtype)
            self._page = allocate((_HUGE_PAGE,), UINT8)
        array = self._page[:size].view(dtype.carrier).reshape(shape)
        self._page = self._page[size + -size % _ALIGNMENT :]
        self._left -= size
        return array


def as_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous, non-empty array."""
    return (array if array.ndim else array.reshape(1)).data.cast("B")


def swap_bytes(array: Array, dtype: DType) -> None:
    """Reverse the byte order in place; a complex value's parts keep their places."""
    array.byteswap(inplace=True)
    if dtype.kind == "c" and not dtype.builtin:  # carried as one integer
        array[...] = array << 16 | array >> 16


def copy(out: Array, values: Array) -> None:
    """Assign, in strips that stay in the cache where the two are laid out differently."""
    if out.size > _STRIP**3 and out.shape == values.shape:
        axis = _fastest_axis(out)
        if axis != _fastest_axis(values) and out.shape[axis] > _STRIP:
            step = max(_STRIP, _STRIP**3 * out.shape[axis] // out.size // 4)
            for start in range(0, out.shape[axis], step):
                strip = (*[slice(None)] * axis, slice(start, start + step))
                out[strip] = values[strip]
            return
    out[...] = values


def _fastest_axis(array: Array) -> int:
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return min(axes, key=lambda axis: abs(array.strides[axis]))
