"""Recovering the names of weights from the graph, where an exporter has only numbered them."""

from __future__ import annotations

import re
from typing import NamedTuple

from loadstone._formats.onnx.graphs import GRAPH, NODE, OPERATOR, OUTPUT, Graphs
from loadstone._formats.protobuf import Message
from loadstone._formats.reading import Input

_INPUT, _NAME = 1, 3  # of a node
_NUMBERED = re.compile(r"(onnx::\w+_|val_|_v_)?[0-9]+")
_SCOPED = re.compile(
    r"/(?P<scope>.+)/[^/]+"
)  # as torch names a node: /encoder/layer.0/dense/MatMul


class GraphNames(NamedTuple):
    hints: dict[str, str]
    """For each numbered weight, the name that it had in its module."""
    constants: set[str]
    """The tensors that are part of the graph, and need not have been anyone's weights."""


def graph_names(file: Input) -> GraphNames:
    wire = Graphs(file).wire
    hints: dict[str, str] = {}
    constants: set[str] = set()
    products: dict[str, str] = {}  # from the output of a product to its weight
    for node in Message(wire, range(file.source.size)).child(GRAPH).children(NODE):
        operator = node.text(OPERATOR)
        inputs, outputs = (
            [wire.budget.name(wire.keep(span)) for span in node.spans(field)]
            for field in (_INPUT, OUTPUT)
        )
        constants.update(outputs if operator == "Constant" else filter(_NUMBERED.fullmatch, inputs))
        if operator in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            scope = _SCOPED.fullmatch(node.text(_NAME))
            for name, role in zip(inputs[1:], ("weight", "bias"), strict=False):
                if _NUMBERED.fullmatch(name):
                    constants.discard(name)
                    products.update(dict.fromkeys(outputs, name))
                    if scope:
                        hints[name] = f"{scope['scope'].replace('/', '.')}.{role}"
        elif operator == "Add":  # a bias keeps its name, and the weight lies beside it
            for weight in filter(None, map(products.get, inputs)):
                for bias in (name for name in inputs if name.endswith(".bias")):
                    hints[weight] = bias.removesuffix("bias") + "weight"
    return GraphNames(hints, constants)
