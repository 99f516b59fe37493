"""CRCs, and putting one together from pieces that arrive in any order."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

_CASTAGNOLI = 0x82F63B78  # the polynomial of CRC-32C, bit-reflected


class Crc(NamedTuple):
    name: str
    update: Callable[[Any, int], int]
    """(data, the CRC so far) to the new CRC; both release the GIL on large data."""
    combine: Callable[[int, int, int], int]
    """(CRC of the first part, CRC of the second, length of the second) to that of both."""


class Checksum(NamedTuple):
    """What the whole of a source must sum to."""

    crc: Crc
    value: int
    lead: int = 0
    """Header bytes at the start: a read of all that follows them counts as covering the whole."""


def _crc32c(data: Any, value: int) -> int:
    import crc32c  # slow to import, and only TensorFlow uses it

    return crc32c.crc32c(data, value)


def _multiply(a: int, b: int) -> int:
    """The product of two bit-reflected polynomials modulo Castagnoli's."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_CASTAGNOLI if b & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(length: int) -> int:
    """x to the power of the bits in `length` bytes."""
    if length < 4:
        return 1 << 31 - 8 * length
    half = _shift(length // 2)
    return _multiply(_multiply(half, half), _shift(length % 2))


def _combine_crc32c(first: int, second: int, length: int) -> int:
    return _multiply(first, _shift(length)) ^ second


CRC32 = Crc("CRC-32", zlib_ng.crc32, zlib_ng.crc32_combine)
CRC32C = Crc("CRC-32C", _crc32c, _combine_crc32c)


class Runs:
    """CRCs of byte ranges, joined wherever one range ends at the start of another."""

    _MOST = 4096  # past this the caller's second pass is cheaper than the bookkeeping

    def __init__(self, crc: Crc) -> None:
        self._crc = crc
        self._by_start: dict[int, tuple[int, int]] = {}
        self._by_end: dict[int, int] = {}

    def add(self, start: int, end: int, value: int) -> None:
        if start in self._by_start or end in self._by_end or len(self._by_end) > self._MOST:
            return
        if start in self._by_end:
            before = self._by_end.pop(start)
            value = self._crc.combine(self._by_start.pop(before)[1], value, end - start)
            start = before
        if end in self._by_start:
            after, other = self._by_start.pop(end)
            value = self._crc.combine(value, other, after - end)
            end = after
        self._by_start[start], self._by_end[end] = (end, value), start

    def value(self, start: int, end: int) -> int | None:
        """The CRC of that range, if the pieces have added up to exactly it."""
        run = self._by_start.get(start)
        return run[1] if run and run[0] == end else None
