"""Tensors that are decoded from ggml's blocks, or encoded into them.

A node of blocks is uint8, with the bytes of one block along its last axis.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from loadstone._codecs import ggml
from loadstone._codecs.floats import Typed, to_float32
from loadstone._dtypes import FLOAT32, UINT8
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.computed import Blockwise
from loadstone._engine.evaluation import Part
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader, blame
from loadstone._engine.views import reshape
from loadstone._errors import FormatError, LoadstoneError
from loadstone._numpy import Array, np


def decode_blocks(blocks: Node, encoding: str, shape: Shape) -> Node:
    """The float32 values of little-endian blocks."""
    return reshape(_Decoded(blocks, encoding), shape)


def encode_blocks(node: Node, encoding: str) -> Node:
    """The blocks of a float tensor whose rows are a whole number of them.

    Their shape is `(*node.shape[:-1], blocks in a row, bytes in a block)`. Reading them raises
    FormatError if a value is not finite, or too large for the encoding.
    """
    size = ggml.BLOCK_TYPES[encoding].values
    return _Encoded(reshape(node, (*node.shape[:-1], node.shape[-1] // size, size)), encoding)


def stored_blocks(node: Node) -> tuple[str, Node] | None:
    """The encoding and little-endian blocks of a tensor that is just as a GGUF file has it.

    The blocks have the rows of the file, which for a diffusion model may not be the tensor's.
    """
    if isinstance(node, Undecodable):
        return node.stored
    for inner in (node, *node.inputs()):
        if isinstance(inner, _Decoded) and reshape(inner, node.shape).identity() == node.identity():
            return inner.encoding, inner.operands[0]
    return None


def from_big_endian(blocks: Node, encoding: str) -> Node:
    return _Swapped(blocks.shape[-1], blocks, encoding)


class Undecodable(Unreadable):
    """A tensor whose values cannot be read, though its blocks can be copied."""

    __slots__ = ("stored",)

    def __init__(self, shape: Shape, error: LoadstoneError, encoding: str, blocks: Node) -> None:
        super().__init__(shape, FLOAT32, error)
        self.stored = encoding, blocks


class _Recoded(Blockwise):
    """Each row along the last axis, a block or its values, becomes `length` bytes."""

    __slots__ = ("encoding",)

    def __init__(self, length: int, rows: Node, encoding: str) -> None:
        super().__init__((*rows.shape[:-1], length), UINT8, rows)
        self.encoding = encoding

    def parameters(self) -> Hashable:
        return self.encoding


class _Swapped(_Recoded):
    __slots__ = ()

    def decode(self, *rows: Array) -> Array:
        blocks = np.ascontiguousarray(rows[0]).view(ggml.layout(self.encoding, "big"))
        return blocks.astype(ggml.layout(self.encoding)).view(np.uint8)


class _Encoded(_Recoded):
    __slots__ = ()

    def __init__(self, values: Node, encoding: str) -> None:
        super().__init__(ggml.BLOCK_TYPES[encoding].nbytes, values, encoding)

    def decode(self, *rows: Array) -> Array:
        values = Typed(rows[0], self.operands[0].dtype)
        blocks = ggml.encode(values, self.encoding)
        if blocks is not None:
            return blocks
        peak = np.abs(to_float32(values)).max()
        if np.isfinite(peak):
            raise _UnfitError(
                f"it has values up to {peak:.3g}, which are too large for {self.encoding} blocks. "
                "Write the model in bfloat16 or float32."
            )
        raise _UnfitError(
            f"it has values that are not finite ({peak}), so it cannot be quantized to "
            f"{self.encoding}. Run `loadstone stats` to find them, and use an earlier checkpoint."
        )

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        try:
            super().assemble(box, out, reader, parts)
        except _UnfitError as error:
            raise blame(FormatError(str(error)), reader.name) from None


class _UnfitError(Exception):
    """Values cannot be encoded. Only `assemble` knows the name of their tensor."""


class _Decoded(Blockwise):
    __slots__ = ("encoding",)

    def __init__(self, blocks: Node, encoding: str) -> None:
        super().__init__((*blocks.shape[:-1], ggml.BLOCK_TYPES[encoding].values), FLOAT32, blocks)
        self.encoding = encoding

    def parameters(self) -> Hashable:
        return self.encoding

    def decode(self, *rows: Array) -> Array:
        out = Typed.empty((len(rows[0]), self.shape[-1]), FLOAT32)
        ggml.decode(out, rows[0], self.encoding)
        return out.array

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        if out.shape[-1] == self.shape[-1] and out.flags.c_contiguous:  # this saves a copy
            ggml.decode(Typed(out, FLOAT32), parts[0].take(), self.encoding)
        else:
            super().assemble(box, out, reader, parts)
