"""Working out one box of a graph of nodes: each shared operand once, in fixed memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import ceil, prod
from operator import attrgetter
from typing import Any

from loadstone._engine.boxes import Box, shape_of
from loadstone._engine.buffers import copy
from loadstone._engine.node import Node, walk
from loadstone._engine.reader import Reader
from loadstone._numpy import Array, np

SHALLOW = 10
"""The height up to which a node may call down into its operands, which saves copies."""
_SCRATCH = 24  # bytes for each element that a step of a deep graph is taken to use on the way

Request = tuple[Node, Box]
_height = attrgetter("height")


class Part:
    """A box of a node, computed when it is first asked for and dropped after its last use."""

    __slots__ = ("_reader", "_values", "box", "height", "node", "parts", "shared", "uses")

    def __init__(self, node: Node, box: Box, reader: Reader) -> None:
        self.node, self.box, self._reader = node, box, reader
        self.height = node.height if node.planned else 0
        self.parts: Sequence[Part] | None = None
        self.uses, self.shared = 1, False
        self._values: Array | None = None

    def take(self) -> Array:
        """The values, which the caller must not change."""
        values = self.hold()
        self.uses -= 1
        if not self.uses:
            self._values = None
        return values.view() if self.shared else values  # a view tells that others read it too

    def fill(self, out: Array) -> None:
        if self.shared or self._values is not None:
            copy(out, self.take())
        else:
            self._compute(out)

    def hold(self) -> Array:
        if self._values is None:
            if self.parts is None:
                self._values = self.node.take(self.box, self._reader)
            else:
                self._values = np.empty(shape_of(self.box), self.node.dtype.carrier)
                self._compute(self._values)
        return self._values

    def _compute(self, out: Array) -> None:
        node: Any = self.node
        if self.parts is None:
            node.fill(self.box, out, self._reader)
        else:
            node.assemble(self.box, out, self._reader, self.parts)


def plan(node: Node, box: Box, reader: Reader) -> Sequence[Part]:
    """What a box of a node needs. Whatever lies too deep to be called for is computed here."""
    root = Part(node, box, reader)
    known: dict[Request, Part] = {}
    pending = [root]
    while pending:
        part = pending.pop()
        computed: Any = part.node
        parts = []
        for request in computed.needs(part.box):
            if needed := known.get(request):
                needed.uses += 1
                needed.shared = True
            else:
                needed = known[request] = Part(request[0], request[1], reader)
                if needed.node.planned:
                    pending.append(needed)
            parts.append(needed)
        part.parts = parts
    if node.height > SHALLOW:
        for part in walk(_deep(root), _deep):
            part.hold()
    return root.parts or ()


def _deep(part: Part) -> list[Part]:
    """The deepest comes first, so that little is held while a long chain is worked through."""
    deep = [operand for operand in part.parts or () if operand.height > SHALLOW]
    return sorted(deep, key=_height, reverse=True)


def peak_weight(root: Node) -> int:
    """The weight of a deep graph: the most that is held at once in the order of `plan`."""

    def operands(node: Node) -> list[Node]:
        if node is root or (node.planned and node.height > SHALLOW):
            return sorted(node.inputs(), key=_height, reverse=True)
        return []

    steps = [(node, operands(node)) for node in walk([root], operands)]
    uses = Counter(operand for _, used in steps for operand in used)
    sizes: dict[Node, float] = {root: root.dtype.itemsize}
    for node, used in steps:
        for operand in used:  # a tile takes only its share of a piece
            share = min(1, prod(operand.shape) / max(1, prod(node.shape)))
            sizes[operand] = max(sizes.get(operand, 0), share * operand.dtype.itemsize)
    held = peak = 0.0
    for node, used in steps:
        peak = max(peak, held + (sizes[node] if used else node.weight()))
        held += sizes[node]
        for operand in used:
            uses[operand] -= 1
            if not uses[operand]:
                held -= sizes[operand]
    return ceil(peak) + _SCRATCH
