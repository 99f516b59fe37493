"""Tensors whose values are worked out from those of others, a box at a time.

Subclass `Elementwise` or `Blockwise` where one fits. Otherwise subclass `Computed` and write
`needs` and `assemble`: the engine then computes a shared operand once a piece, and follows a chain
of any length without recursion. A node that learns what it needs only as it goes overrides `fill`
instead, and calls its operands' `take`. For values that depend on a whole tensor, see `passes`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, SupportsIndex

from loadstone._codecs.bits import pack, unpack
from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.boxes import Box, Shape, as_slice
from loadstone._engine.buffers import copy
from loadstone._engine.evaluation import SHALLOW, Part, Request, peak_weight, plan
from loadstone._engine.identity import Identity
from loadstone._engine.node import Node, walk
from loadstone._engine.reader import Reader
from loadstone._errors import LoadstoneError
from loadstone._numpy import Array, np
from loadstone._storage.base import Extent

_FIRST = range(1)


class Computed(Node):
    __slots__ = ("_identity", "_weight", "height", "nesting", "operands", "tangles", "waits")

    def __init_subclass__(cls) -> None:
        cls.planned = cls.fill is Computed.fill and cls.take is Computed.take

    def __init__(self, shape: Shape, dtype: DType, *operands: Node) -> None:
        self.shape, self.dtype, self.operands = shape, dtype, operands
        self._identity: Identity | None = None
        self._weight = 0
        height, nesting, tangles, waits = 0, 0, 0, False
        for node in operands:
            if node.height:
                height = max(height, node.height)
                nesting = max(nesting, node.nesting)
                tangles = max(tangles, node.tangles)
                waits = waits or node.waits
        self.height, self.nesting, self.tangles, self.waits = height + 1, nesting, tangles, waits

    def needs(self, box: Box) -> Sequence[Request]:
        """The operands, each with a non-empty box, from which this box is made."""
        raise NotImplementedError

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        """Fill `out` from what `needs` asked for, calling `take` or `fill` once on each part."""
        raise NotImplementedError

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        self.assemble(box, out, reader, plan(self, box, reader))

    def inputs(self) -> tuple[Node, ...]:
        return self.operands

    def parameters(self) -> Hashable:
        """Whatever else the values depend on. Two nodes that agree in all are the same tensor."""
        return ()

    def weight(self) -> int:
        if not self._weight:
            self._weight = peak_weight(self) if self.height > SHALLOW else self.shallow_weight()
        return self._weight

    def shallow_weight(self) -> int:
        """The weight, where the graph is shallow enough to ask the operands for theirs."""
        held = sum(node.dtype.itemsize for node in self.operands)
        making = max((node.weight() - node.dtype.itemsize for node in self.operands), default=0)
        return self.dtype.itemsize + held + max(0, making)

    def extent(self) -> Extent | None:
        return None if self.height > SHALLOW else super().extent()

    def identity(self) -> Hashable:
        if self.height == 1:  # the usual case, such as a cast, is not worth remembering
            return self._label(), *[node.identity() for node in self.operands]
        if self._identity is None:
            for node in walk([self], _unidentified):
                node._identity = Identity(node._label(), [n.identity() for n in node.operands])
        return self._identity

    def _label(self) -> Hashable:
        return type(self).__qualname__, self.shape, self.dtype, self.parameters()

    def problem(self) -> LoadstoneError | None:
        if self.height == 1:
            return super().problem()
        for node in walk(self.inputs(), _passing_problems_on):
            if type(node).problem is not Computed.problem and (error := node.problem()):
                return error
        return None

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        attributes, slots = state
        return attributes, {**slots, "_identity": None}  # it holds addresses

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.height <= SHALLOW:
            return super().__reduce_ex__(protocol)
        # Pickle recurses, so a deep graph goes as a list in which numbers stand for operands.
        numbers: dict[Node, int] = {}
        records: list[tuple[type[Computed], dict[str, Any]]] = []
        for node in walk([self], _deep_operands):
            attributes, slots = node.__getstate__()
            slots["operands"] = [numbers.get(operand, operand) for operand in node.operands]
            numbers[node] = len(records)
            records.append((type(node), {**(attributes or {}), **slots}))
        return _rebuild, (records,)


def _unidentified(node: Computed) -> list[Computed]:
    computed = (operand for operand in node.operands if isinstance(operand, Computed))
    return [operand for operand in computed if operand.height > 1 and operand._identity is None]


def _deep_operands(node: Computed) -> list[Computed]:
    return [n for n in node.operands if isinstance(n, Computed) and n.height > SHALLOW]


def _passing_problems_on(node: Node) -> tuple[Node, ...]:
    return node.inputs() if type(node).problem is Computed.problem else ()


def _rebuild(records: list[tuple[type[Computed], dict[str, Any]]]) -> Node:
    nodes: list[Node] = []
    for kind, state in records:
        node = kind.__new__(kind)
        for name, value in state.items():
            setattr(node, name, value)
        node.operands = tuple(nodes[n] if isinstance(n, int) else n for n in state["operands"])
        nodes.append(node)
    return nodes[-1]


def broadcast_box(box: Box, shape: Shape) -> Box:
    """The box of an operand that is broadcast along its axes of size 1."""
    if 1 not in shape:
        return box
    return tuple(span if size > 1 else _FIRST for span, size in zip(box, shape, strict=True))


class Elementwise(Computed):
    """Operands have the rank of the result, and broadcast along their axes of size 1."""

    __slots__ = ("_order",)

    def __init__(self, shape: Shape, dtype: DType, *operands: Node) -> None:
        super().__init__(shape, dtype, *operands)
        self._order = self._largest().order() if self.height > 1 else None

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        """Write into `out`, which is C-contiguous. All arrays have their carrier dtypes."""
        raise NotImplementedError

    def _largest(self) -> Node:
        return max(self.operands, key=lambda node: node.nbytes)

    def order(self) -> Shape:
        return self._largest().order() if self._order is None else self._order

    def needs(self, box: Box) -> Sequence[Request]:
        return [(node, broadcast_box(box, node.shape)) for node in self.operands]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        values = [part.take() for part in parts]
        result = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        self.compute(result, reader, *values)
        if result is not out:
            copy(out, result)


class Blockwise(Computed):
    """Each row along the last axis is decoded from the same row of the operands."""

    __slots__ = ()

    def decode(self, *rows: Array) -> Array:
        """From arrays of shape (rows, bytes or items) to one of (rows, self.shape[-1])."""
        raise NotImplementedError

    def shallow_weight(self) -> int:
        row = sum(node.weight() * node.shape[-1] for node in self.operands)
        return 2 * self.dtype.itemsize + -(-row // max(1, self.shape[-1]))

    def needs(self, box: Box) -> Sequence[Request]:
        return [(node, (*box[:-1], range(node.shape[-1]))) for node in self.operands]

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        rows = [part.take().reshape(-1, part.node.shape[-1]) for part in parts]
        values = self.decode(*rows).reshape(*out.shape[:-1], self.shape[-1])
        copy(out, values[..., as_slice(box[-1])])


class Nibbles(Blockwise):
    """The halves of each byte, low one first, along a last axis that grows from 1 to 2."""

    __slots__ = ()

    def __init__(self, packed: Node, dtype: DType = DTYPES["float4_e2m1fn"]) -> None:
        super().__init__((*packed.shape[:-1], 2), dtype, packed)

    def decode(self, *rows: Array) -> Array:
        return unpack(rows[0].reshape(-1), 4).reshape(-1, 2)


class PackedNibbles(Blockwise):
    """The reverse of Nibbles."""

    __slots__ = ()

    def __init__(self, pairs: Node) -> None:
        super().__init__((*pairs.shape[:-1], 1), UINT8, pairs)

    def decode(self, *rows: Array) -> Array:
        return pack(rows[0], 4)
