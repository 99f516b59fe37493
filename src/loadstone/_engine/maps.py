"""Copy-on-write maps in place of reads."""

from __future__ import annotations

import sys
from typing import Any

from loadstone._engine.node import Node
from loadstone._engine.stored import Stored
from loadstone._numpy import Array, np
from loadstone._storage.base import Root
from loadstone._storage.descriptors import MOST_OPEN


class Maps:
    """One load's maps. Each load makes its own, so that writes to one never show in another."""

    def __init__(self) -> None:
        self._maps: dict[Root, Any | None] = {}

    def array(self, node: Node) -> Array | None:
        """The tensor in its carrier dtype, or None if it has to be read."""
        if not isinstance(node, Stored) or node.strides or node.byteorder != sys.byteorder:
            return None
        root = node.source.root
        if root not in self._maps:  # every map holds a descriptor for as long as it lives
            self._maps[root] = root.map() if len(self._maps) < 2 * MOST_OPEN else None
        if self._maps[root] is None or 0 in node.shape:
            return None
        position = node.source.position(node.offset)
        if position is None or position % node.dtype.itemsize:
            return None
        return np.ndarray(node.shape, node.dtype.carrier, self._maps[root], position)
