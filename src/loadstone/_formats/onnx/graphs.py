"""Finding the weights in an ONNX model's graphs, subgraphs and functions."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from loadstone._errors import DamagedError
from loadstone._formats.protobuf import BYTES, VARINT, Budget, Message, Wire
from loadstone._formats.reading import Input

# The numbers of fields, from onnx.proto.
GRAPH, _PROPERTIES, _TRAINING, _FUNCTION = 7, 14, 20, 25  # of a model
_TRAINING_GRAPHS = 1, 2
KEY, VALUE = 1, 2  # of an entry in a table of text
NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15  # of a graph
_FUNCTION_NAME, _FUNCTION_NODE, _FUNCTION_DEFAULT = 1, 7, 11
OUTPUT, OPERATOR, _ATTRIBUTE, _DOMAIN = 2, 4, 5, 7  # of a node
_ATTRIBUTE_NAME, _SUBGRAPH, _SUBGRAPHS = 1, 6, 11
FLOAT, INT, FLOATS, INTS = 2, 3, 7, 8  # of an attribute, too
_TENSOR_NAME = 8
SPARSE_VALUES, SPARSE_INDICES, SPARSE_DIMS = 1, 2, 3

Kind = Literal["dense", "sparse", "numbers"]
_HELD_TENSORS: dict[int, Kind] = {5: "dense", 10: "dense", 22: "sparse", 23: "sparse"}
_BEFORE_GRAPH = {1: VARINT, 5: VARINT, **dict.fromkeys((2, 3, 4, 6, 8, _PROPERTIES), BYTES)}
_LAST_SHORT_FIELD, _SHORT = 4, 4096  # the version, the producer and the domain are short
_MOST_BEFORE_GRAPH = 1000
_CLASSICAL = "ai.onnx.ml"  # its linear models and trees keep their weights as lists of numbers
TENSOR_COST = 20  # in fields


class Weight(NamedTuple):
    name: str
    kind: Kind
    message: Message
    """A tensor, a sparse tensor, or an attribute that holds numbers."""


class Graphs:
    def __init__(self, file: Input) -> None:
        self.file = file
        self.wire = Wire(file.source, Budget(file.usage, file.label), "the ONNX model", file.head)
        self.properties: dict[str, Any] = {}
        self._pending = deque[tuple[range, int]]()  # graphs, each with its depth
        self._constants: list[Weight] = []

    def is_model(self) -> bool:
        """Protobuf has no signature, so the fields before the graph must all be a model's."""
        wire, at, end = self.wire, 0, self.file.source.size
        for _ in range(_MOST_BEFORE_GRAPH):
            try:
                tag, at = wire.varint(at, end)
                value, at = wire.varint(at, end)
            except DamagedError:
                return False
            number, kind = tag >> 3, tag & 7
            if (number, kind) == (GRAPH, BYTES):
                return True
            if _BEFORE_GRAPH.get(number) != kind or (
                number <= _LAST_SHORT_FIELD and value > _SHORT
            ):
                return False
            at += value if kind == BYTES else 0
        return False

    def weights(self) -> Iterator[Weight]:
        """Initializers come first, and those of the main graph before all, to keep their names."""
        wire, whole = self.wire, range(self.file.source.size)
        for number, span in wire.spans(whole, GRAPH, _PROPERTIES, _TRAINING, _FUNCTION):
            if number == GRAPH:
                yield from self._graph(span, 1)
            elif number == _TRAINING:
                self._pending += [(graph, 1) for _, graph in wire.spans(span, *_TRAINING_GRAPHS)]
            elif number == _FUNCTION:
                self._function(Message(wire, span))
            else:
                entry = Message(wire, span)
                self.properties[entry.text(KEY)] = entry.text(VALUE)
        while self._pending:
            yield from self._graph(*self._pending.popleft())
        yield from self._constants

    def _graph(self, graph: range, depth: int) -> Iterator[Weight]:
        wire = self.wire
        self.file.limits._check("depth", depth, self.file.label, "the nesting of its graphs")
        for number, span in wire.spans(graph, NODE, _INITIALIZER, _SPARSE_INITIALIZER):
            message = Message(wire, span)
            if number == NODE:
                self._node(message, "", depth)
                continue
            wire.budget.spend(TENSOR_COST)
            if number == _INITIALIZER:
                yield Weight(message.text(_TENSOR_NAME), "dense", message)
            else:
                yield Weight(message.child(SPARSE_VALUES).text(_TENSOR_NAME), "sparse", message)

    def _function(self, function: Message) -> None:
        prefix = f"{function.text(_FUNCTION_NAME)}."
        for node in function.children(_FUNCTION_NODE):
            self._node(node, prefix, 1)
        for default in function.children(_FUNCTION_DEFAULT):
            self._keep(prefix + default.text(_ATTRIBUTE_NAME), self._held(default, 1))

    def _node(self, node: Message, prefix: str, depth: int) -> None:
        """A constant is named by its output; the weight of another node, by its attribute too."""
        if _ATTRIBUTE not in node:
            return
        operator = node.text(OPERATOR)
        number_fields: tuple[int, ...] = ()
        if operator == "Constant":
            number_fields = FLOAT, INT, FLOATS, INTS
        elif _DOMAIN in node and node.text(_DOMAIN) == _CLASSICAL:
            number_fields = FLOATS, INTS
        elif operator == "ConstantOfShape":  # its tensor is only the number to fill with
            return
        for attribute in node.children(_ATTRIBUTE):
            held = self._held(attribute, depth)
            if not held and any(field in attribute for field in number_fields):
                held = [("numbers", attribute)]
            if held:
                output = next(iter(node.spans(OUTPUT)), range(0))
                name = prefix + self.wire.budget.name(self.wire.keep(output))
                if operator != "Constant":
                    name += f".{attribute.text(_ATTRIBUTE_NAME)}"
                self._keep(name, held)

    def _held(self, attribute: Message, depth: int) -> list[tuple[Kind, Message]]:
        """Its tensors. Its graphs wait for their turn."""
        for field in (_SUBGRAPH, _SUBGRAPHS):
            if field in attribute:
                self._pending += [(graph, depth + 1) for graph in attribute.spans(field)]
        return [
            (kind, tensor)
            for field, kind in _HELD_TENSORS.items()
            if field in attribute
            for tensor in attribute.children(field)
        ]

    def _keep(self, name: str, held: list[tuple[Kind, Message]]) -> None:
        for index, (kind, message) in enumerate(held):
            self.wire.budget.spend(TENSOR_COST)
            self.wire.budget.hold(len(name))
            self._constants.append(Weight(f"{name}.{index}" if held[1:] else name, kind, message))
