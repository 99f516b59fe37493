"""MLX's affine quantisation: `code * scale + bias`, in groups along the last axis."""

from __future__ import annotations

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
from loadstone._models.quantization.nodes import Coding, Dequantized
from loadstone._tensors.tensor import dtype_of

_MEMBERS = {"codes": "weight", "scales": "scales", "biases": "biases"}


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    start = name.removesuffix("scales")
    weight = tensors.get(f"{start}weight")
    if weight is None:
        is_ours = method == "mlx" and f"{start}biases" in tensors
    else:
        is_ours = dtype_of(weight).name == "uint32"
    return gather(f"{start}weight", start, _MEMBERS, tensors) if is_ours else None


def decode(layer: Layer) -> Decoded:
    layer.require_settings("how many bits MLX gave each value")
    settings = layer.settings
    if isinstance(own := settings.values.get(layer.module), dict):
        shared = {key: settings.values.get(key) for key in ("bits", "group_size")}
        settings = settings.within(shared | own, layer.module)
    settings.choice("mode", "affine")
    bits, width = settings.count("bits", 8), settings.count("group_size")
    codes = layer.matrix("codes", ["uint32"], stacked=True)
    if codes.shape[-1] * 32 % (bits * width):
        raise layer.misfit("codes", f"rows that do not hold groups of {width} {bits}-bit values")
    shape = (*codes.shape[:-1], codes.shape[-1] * 32 // bits)
    block = along_rows(shape, width)
    scales, biases = (layer.grid(role, shape, block, FLOATS) for role in ("scales", "biases"))
    node = Dequantized(
        shape, scales.dtype, codes, Coding(bits), block, scales=scales, biases=biases
    )
    return Decoded(node, f"mlx-int{bits}")


SCHEME = Scheme("mlx", ("scales",), find, decode, is_uniform=False)
