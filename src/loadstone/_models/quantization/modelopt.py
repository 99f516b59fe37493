"""NVIDIA ModelOpt: FP8, and NVFP4 whose overall scale multiplies."""

from __future__ import annotations

from loadstone._models.quantization import fp8
from loadstone._models.quantization.groups import (
    FLOATS,
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    along_rows,
    gather,
)
from loadstone._models.quantization.nodes import E2M1, Coding, Dequantized, Rescaled
from loadstone._models.quantization.signs import is_narrow

_MEMBERS = {"codes": "", "scales": "_scale", "overall_scale": "_scale_2"}
_NVFP4_BLOCK = 16


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    weight = name.removesuffix("_2").removesuffix("_scale")
    is_ours = method == "modelopt" or f"{weight}_scale_2" in tensors
    if is_ours and is_narrow(tensors.get(weight)):
        return gather(weight, weight, _MEMBERS, tensors)
    return None


def decode(layer: Layer) -> Decoded:
    layer.require_settings("which tool packed it")
    if layer.settings.choice("quant_algo", "fp8", "nvfp4") == "fp8":
        layer.node("codes", dtypes=["float8"])
        return Decoded(fp8.decode(layer).node, "modelopt-fp8")
    codes = layer.matrix("codes", ["uint8"])
    shape = (codes.shape[0], 2 * codes.shape[1])
    block = along_rows(shape, _NVFP4_BLOCK)
    scales = Rescaled(
        layer.grid("scales", shape, block, ["float8_e4m3fn"]),
        layer.grid("overall_scale", shape, shape, FLOATS),
        divides=False,
    )
    node = Dequantized(shape, layer.dtype, codes, Coding(4, E2M1), block, scales=scales)
    return Decoded(node, "modelopt-nvfp4")


SCHEME = Scheme("modelopt", ("_scale", "_scale_2"), find, decode)
