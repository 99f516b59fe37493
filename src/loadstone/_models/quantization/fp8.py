"""FP8 weights with a scale for each block, each row or the whole tensor."""

from __future__ import annotations

from math import prod

from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._models.quantization.groups import (
    FLOATS,
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    along_rows,
    blocks_in,
)
from loadstone._models.quantization.nodes import E2M1, Coding, Dequantized, exponents
from loadstone._models.quantization.signs import is_narrow
from loadstone._tensors.tensor import dtype_of

_SCALE_DTYPES = (*FLOATS, "uint8")
_FP4_BLOCK = 32


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    if name.endswith(".scale"):
        weight = f"{name.removesuffix('scale')}weight"
    else:
        weight = name.removesuffix("_inv").removesuffix("_scale")
    codes = tensors.get(weight)
    if codes is not None and is_narrow(codes):
        is_ours = dtype_of(codes).kind == "f" or (method == "fp8" and dtype_of(codes).itemsize == 1)
    else:
        is_ours = name.endswith("weight_scale_inv")
    if not is_ours:
        return None
    # The scales multiply, even if they are called an inverse.
    return Group(weight, {"scales": name} if codes is None else {"codes": weight, "scales": name})


def decode(layer: Layer) -> Decoded:
    codes = layer.matrix("codes", ["float8_e4", "float8_e5", "float4", "int8"], stacked=True)
    shape = codes.shape
    if codes.dtype.name.startswith("float8"):
        coding, block = Coding(8, codes.dtype), _block(layer, shape)
    else:  # experts in FP4, two to a byte
        if codes.dtype is not E2M1:
            shape = (*shape[:-1], 2 * shape[-1])
        elif shape[-1] % 2 == 0:
            codes = views.reshape(views.pack_nibbles(codes), (*shape[:-1], shape[-1] // 2))
        else:
            raise layer.misfit("codes", "rows that do not fill their bytes")
        coding, block = Coding(4, E2M1), along_rows(shape, _FP4_BLOCK)
    scales = exponents(layer.grid("scales", shape, block, _SCALE_DTYPES))
    node = Dequantized(shape, layer.dtype, codes, coding, block, scales=scales)
    if coding.bits == 4:
        return Decoded(node, "mxfp4")
    if layer.settings.method == "mxfp8":
        return Decoded(node, "mxfp8")
    return Decoded(node, "fp8-block" if _sized(layer) else "fp8")


def _sized(layer: Layer) -> bool:
    return layer.settings.values.get("weight_block_size") is not None


def _block(layer: Layer, shape: Shape) -> Shape:
    """The two shapes cannot tell the size of a block: the last of a row or column may be short."""
    experts, (rows, columns) = [1] * (len(shape) - 2), shape[-2:]
    if _sized(layer):
        return (*experts, *layer.settings.block("weight_block_size"))
    if layer.settings.method == "mxfp8":
        return along_rows(shape, _FP4_BLOCK)
    count = prod(layer.node("scales").shape)
    for block in shape, (*experts, rows, columns), (*experts, 1, columns):
        if count == prod(blocks_in(shape, block)):
            return block
    layer.require_settings("how large a block each scale covers")
    raise layer.settings.unknown("weight_block_size")


SCHEME = Scheme(
    "fp8", ("_scale_inv", "_scale", ".scale"), find, decode, aliases=("fbgemm_fp8", "mxfp8")
)
