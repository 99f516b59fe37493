"""Reading pieces as plain bytes, for kernels that need no array."""

from __future__ import annotations

import sys
import threading

from loadstone._engine.boxes import Box, runs
from loadstone._engine.buffers import as_bytes
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._numpy import np


class Scratch(threading.local):
    """A buffer for each thread of a job. Reusing it saves the page faults of a new one."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def take(self, node: Node, box: Box, reader: Reader) -> memoryview:
        """The bytes of a non-empty box in C order. They last until this thread takes another."""
        if type(node) is not Stored or node.strides is not None or node.byteorder != sys.byteorder:
            return as_bytes(np.ascontiguousarray(node.take(box, reader)))
        starts, run = runs(node.shape, box, node.dtype.itemsize)
        size = len(starts) * run
        if len(self._buffer) < size:
            self._buffer = bytearray(size)
        data = memoryview(self._buffer)[:size]
        reader.read_runs(node.source, [node.offset + start for start in starts], data)
        return data
