"""Checks on the HDF5 structures that have no checksum, before the library gets them.

It follows their sizes and links without looking, and damage to one can make it loop for ever.
The layouts are those of the HDF5 File Format Specification, version 3.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from loadstone._errors import GET_AGAIN, DamagedError
from loadstone._storage.base import Source

SUPERBLOCK = b"\x89HDF\r\n\x1a\n"
_SIGNATURE = 8  # four letters, a version or a type, and three more bytes
_END_OF_FREE_LIST = 1
# A length of 16 MiB or more, the address of a heap, and the number of an object in it. A virtual
# dataset's layout has the same after its version and its class, which are no length.
_LONG_STRING = re.compile(
    rb"(?!\xff{4}|..[\x04\x05]\x03)(?=(...[^\0])(?!\0{5})(.{5})\0\0\0(?!\0\0)..\0\0)", re.DOTALL
)


class Structures:
    """Those of one file. `read` gives the bytes at an offset, or fewer at the end."""

    def __init__(self, source: Source, read: Callable[[int, int], bytes]) -> None:
        self._source, self._read = source, read
        self._base, self._address_size, self._length_size = 0, 8, 8
        self._checked: set[int] = set()

    def check(self, offset: int, start: bytes) -> None:
        """The library is reading at this offset, and these are the first eight bytes."""
        if offset in self._checked:
            return
        if start == SUPERBLOCK and not self._checked:
            self._superblock(offset)
        elif start[:5] == b"GCOL\1":
            self._global_heap(offset)
        elif start[:5] == b"HEAP\0":
            self._local_heap(offset)
        elif start[:5] in (b"TREE\0", b"TREE\1"):
            self._tree(offset)
        else:
            return
        self._checked.add(offset)

    def check_strings(self, offset: int, data: bytes) -> None:
        """The library allocates and clears a string's stated length before it finds the heap."""
        for found in _LONG_STRING.finditer(data):
            length, address = (int.from_bytes(field, "little") for field in found.groups())
            if length > self._source.size and self._read(self._base + address, 5) == b"GCOL\1":
                raise self._damaged("string", offset + found.start())

    def _damaged(self, what: str, offset: int) -> DamagedError:
        cause = f"the HDF5 {what} at byte {offset:,} is garbled. {GET_AGAIN}"
        return DamagedError(self._source.name, cause)

    def _number(self, offset: int, size: int) -> int:
        return int.from_bytes(self._read(offset, size), "little")

    def _superblock(self, offset: int) -> None:
        sizes = offset + (13 if self._number(offset + _SIGNATURE, 1) < 2 else 9)
        self._base = offset
        self._address_size, self._length_size = self._number(sizes, 1), self._number(sizes + 1, 1)

    def _global_heap(self, offset: int) -> None:
        """It holds the strings. Each object has a header like the heap's own, with its size."""
        header = _aligned(_SIGNATURE + self._length_size)
        end = offset + self._number(offset + _SIGNATURE, self._length_size)
        at = offset + header
        while at + header <= end <= self._source.size:
            size = self._number(at + _SIGNATURE, self._length_size)
            is_free_space = self._number(at, 2) == 0  # whose size includes its header
            step = size if is_free_space else header + _aligned(size)
            if step < header:
                raise self._damaged("heap of strings", offset)
            at += step
        if not at <= end <= self._source.size:
            raise self._damaged("heap of strings", offset)

    def _local_heap(self, offset: int) -> None:
        """It holds a group's names, and a linked list of its free blocks."""
        width, fields = self._length_size, offset + _SIGNATURE
        size, free = self._number(fields, width), self._number(fields + width, width)
        data = self._base + self._number(fields + 2 * width, self._address_size)
        seen = set()
        while free != _END_OF_FREE_LIST and free < size and free not in seen:
            seen.add(free)
            free = self._number(data + free, width)
        if free in seen or data + size > self._source.size:
            raise self._damaged("heap of names", offset)

    def _tree(self, offset: int) -> None:
        """A node of a B-tree. Its level's nodes are a linked list, and its children lie lower."""
        width, seen, node = self._address_size, set(), offset
        while node not in self._checked and self._read(node, 4) == b"TREE":
            if node in seen:
                raise self._damaged("index", offset)
            seen.add(node)
            self._children(node)
            node = self._base + self._number(node + _SIGNATURE + width, width)
        self._checked |= seen

    def _children(self, node: int) -> None:
        is_group, level = self._number(node + 4, 1) == 0, self._number(node + 5, 1)
        if not is_group or not level:  # the width of a chunk's key is not in the node
            return
        width, key = self._address_size, self._length_size
        first = node + _SIGNATURE + 2 * width + key
        for entry in range(self._number(node + 6, 2)):
            child = self._base + self._number(first + entry * (key + width), width)
            if self._read(child, 6) != b"TREE\0" + bytes([level - 1]):
                raise self._damaged("index", node)


def _aligned(size: int) -> int:
    return size + -size % 8
