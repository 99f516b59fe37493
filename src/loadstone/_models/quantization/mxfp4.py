"""The MXFP4 experts of gpt-oss: E2M1 values, with a power of two for each 32."""

from __future__ import annotations

from loadstone._engine import views
from loadstone._models.quantization.groups import (
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    along_rows,
    gather,
)
from loadstone._models.quantization.nodes import E2M1, Coding, Dequantized, exponents
from loadstone._models.quantization.signs import is_narrow

_BLOCK, _BLOCK_BYTES = 32, 16


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    # transformers has `X_blocks`. OpenAI's own files have `X.blocks`.
    start = name.removesuffix("blocks").removesuffix("scales")
    group = gather(start[:-1], start, {"codes": "blocks", "scales": "scales"}, tensors)
    if not all(is_narrow(tensors[member]) for member in group.members.values()):
        return None
    if len(group.members) == 1:
        return group if method == "mxfp4" else None
    return group if tensors[f"{start}blocks"].ndim > 2 else None


def decode(layer: Layer) -> Decoded:
    codes = layer.matrix("codes", ["uint8"], stacked=True)
    *rows, blocks, _ = codes.shape
    layer.node("codes", (*rows, blocks, _BLOCK_BYTES))
    scales = layer.node("scales", (*rows, blocks), dtypes=["uint8", "float8_e8m0"])
    shape = (*rows, blocks * _BLOCK)
    node = Dequantized(
        shape,
        layer.dtype,
        views.reshape(codes, (*rows, blocks * _BLOCK_BYTES)),
        Coding(4, E2M1),
        along_rows(shape, _BLOCK),
        scales=exponents(scales),
    )
    if not layer.group.members["codes"].endswith("_blocks"):
        return Decoded(node, "mxfp4")
    # transformers stores the experts as [experts, out, in] and computes with [experts, in, out].
    *experts, outputs, inputs = range(len(shape))
    return Decoded(views.transpose(node, (*experts, inputs, outputs)), "mxfp4")


SCHEME = Scheme("mxfp4", ("_blocks", "_scales", ".blocks"), find, decode)
