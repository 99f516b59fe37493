"""Torch's sparse layouts, which read as what `to_dense` gives."""

from __future__ import annotations

from math import prod
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape, transpose
from loadstone._errors import FormatError
from loadstone._formats.torch.tensors import malformed, operand
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._tensors.sparse import CooSparse, CsrSparse, Sparse
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque

_NUMBERED = {1: "sparse_coo", 2: "sparse_csr"}  # as TorchScript gives a layout
_COMPRESSED = ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")


def _coo(builder: Builder, shape: Shape, indices: Node, values: Node) -> Node:
    if len(indices.shape) != 2 or indices.shape[0] > len(shape):
        raise malformed(builder)
    if values.shape != (indices.shape[1], *shape[indices.shape[0] :]):
        raise malformed(builder)
    return CooSparse(builder.file, shape, values, indices)


def _compressed(
    builder: Builder, layout: str, shape: Shape, pointers: Node, plain: Node, values: Node
) -> Node:
    """Columns are rows transposed, and blocks are two further dense axes."""
    lead = len(plain.shape) - 1
    if not 0 <= lead <= len(shape) - 2:
        raise malformed(builder)
    batch, (height, width), dense = shape[:lead], shape[lead : lead + 2], shape[lead + 2 :]
    block = values.shape[lead + 1 : lead + 3] if layout[-3] == "b" else ()
    if values.shape != (*batch, plain.shape[-1], *block, *dense) or plain.shape[:-1] != batch:
        raise malformed(builder)
    if 0 in shape:
        return Sparse(builder.file, shape, values)  # never filled
    if layout[-3] == "b":
        if len(block) != 2 or 0 in block or height % block[0] or width % block[1]:
            raise malformed(builder)
        height, width = height // block[0], width // block[1]
    by_rows = layout[-1] == "r"
    lines, across = (height, width) if by_rows else (width, height)
    if pointers.shape != (*batch, lines + 1):
        raise malformed(builder)
    count = prod(plain.shape)
    node = CsrSparse(
        builder.file,
        (prod(batch), lines, across, *block, *dense),
        reshape(values, (count, *block, *dense)),
        reshape(pointers, (prod(pointers.shape),)),
        reshape(plain, (count,)),
    )
    row, column = (1, 2) if by_rows else (2, 1)
    axes = (0, row, 3, column, 4) if block else (0, row, column)
    return reshape(transpose(node, (*axes, *range(len(axes), len(node.shape)))), shape)


def _layout_name(layout: Any) -> str:
    if type(layout) is Opaque:
        name = layout._args[0] if layout._args else layout._type_name
        if type(name) is str:
            return name[:100].removeprefix("torch.")
    return "?"


def _stored_bytes(node: Node) -> int:
    spans = [leaf.span() for leaf in node.leaves() if isinstance(leaf, Stored)]
    return sum(end - start for start, end in spans)


def _sparse(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    match args:
        case (int(number), sizes, _, *parts, _):
            layout = _NUMBERED.get(number, "?")
        case (kind, (first, second, tuple() | list() as sizes, *_)):
            layout, parts = _layout_name(kind), [first, second]
        case (kind, (*parts, sizes)) if len(parts) == 3:
            layout = _layout_name(kind)
        case _:
            raise malformed(builder)
    if len(parts) not in (2, 3):
        raise malformed(builder)
    shape = builder.usage.shape(sizes, builder.file)
    *indices, values = (operand(builder, part) for part in parts)
    if any(index.dtype.kind != "i" or not index.dtype.builtin for index in indices):
        raise malformed(builder)
    builder.charge(64)
    if layout == "sparse_coo" and len(indices) == 1:
        node = _coo(builder, shape, indices[0], values)
    elif layout in _COMPRESSED and len(indices) == 2:
        node = _compressed(builder, layout, shape, indices[0], indices[1], values)
    else:
        cause = f"loadstone does not know the sparse layout {quoted(layout)}. Upgrade loadstone."
        return Tensor(Unreadable(shape, values.dtype, FormatError(builder.file, cause)), "sparse")
    stored = _stored_bytes(node)
    if error := builder.usage.expand(stored, node.nbytes, builder.file, "a sparse tensor"):
        node = Unreadable(shape, values.dtype, error)
    return Tensor(node, layout.replace("_", "-"))


SPARSE = Vocabulary(
    {
        "torch._utils._rebuild_sparse_tensor": _sparse,
        "torch._utils._rebuild_sparse_csr_tensor": _sparse,  # torch 1.11 and 1.12
    }
)
