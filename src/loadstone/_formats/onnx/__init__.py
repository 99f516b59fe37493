"""The weights of an ONNX model: its initializers and constants, in the file or beside it."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING, Any

from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique

if TYPE_CHECKING:
    from loadstone._formats.onnx.graphs import Weight
    from loadstone._formats.onnx.tensors import Tensors


def read(file: Input) -> Contents | None:
    if not file.head.startswith(b"\x08") and not file.name.lower().endswith(".onnx"):
        return None
    from loadstone._formats.onnx.graphs import Graphs
    from loadstone._formats.onnx.tensors import Tensors

    graphs = Graphs(file)
    if not graphs.is_model():
        return None
    tensors = Tensors(file, graphs.wire)
    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for weight in graphs.weights():
        tree[unique(weight.name, repeats, tree)] = _value(tensors, weight)
    stored = sum(source.size for source in (file.source, *tensors.files.values()))
    if error := file.usage.expand(stored, tensors.external_bytes, file.label, "its external data"):
        raise error
    return Contents("onnx", tree, graphs.properties)


def _value(tensors: Tensors, weight: Weight) -> Any:
    name, kind, message = weight
    if kind == "dense":
        return tensors.dense(message, name)
    if kind == "sparse":
        return tensors.sparse(message, name)
    return tensors.attribute(message)


def data_files(file: Input) -> set[str]:
    """The names of the files that hold a model's external data."""
    from loadstone._formats.onnx.graphs import SPARSE_VALUES, Graphs
    from loadstone._formats.onnx.tensors import external_place

    tensors = [
        message if kind == "dense" else message.child(SPARSE_VALUES)
        for _, kind, message in Graphs(file).weights()
        if kind != "numbers"
    ]
    return {posixpath.normpath(external_place(tensor).get("location", "")) for tensor in tensors}
