"""bitsandbytes: NF4 and FP4 in blocks, and int8 by rows."""

from __future__ import annotations

import json
from math import prod

from loadstone._dtypes import DTYPES, FLOAT32
from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._limits import DEFAULT_LIMITS
from loadstone._models.quantization.groups import (
    FLOATS,
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    along_rows,
    blocks_in,
    gather,
)
from loadstone._models.quantization.nodes import Coding, Dequantized
from loadstone._models.quantization.settings import Settings
from loadstone._models.quantization.signs import is_narrow

_STATE = ".quant_state.bitsandbytes__"
_FOUR_BITS = {
    "codes": "",
    "scales": ".absmax",
    "table": ".quant_map",
    "nested_scales": ".nested_absmax",
    "nested_table": ".nested_quant_map",
}
_EIGHT_BITS = {"codes": "weight", "row_scales": "SCB", "header": "weight_format"}
_ENDINGS = (f"{_STATE}nf4", f"{_STATE}fp4", *filter(None, _FOUR_BITS.values()))


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    if name.endswith("SCB"):
        start = name.removesuffix("SCB")
        weight = f"{start}weight"
        is_ours = is_narrow(tensors.get(weight)) or (weight not in tensors and start[-1:] == ".")
        return gather(weight, start, _EIGHT_BITS, tensors) if is_ours else None
    weight = next(name.removesuffix(ending) for ending in _ENDINGS if name.endswith(ending))
    state = next((ending for ending in _ENDINGS[:2] if weight + ending in tensors), None)
    if state is None and not weight.endswith("weight"):
        return None
    return gather(weight, weight, {**_FOUR_BITS, "header": state or _STATE}, tensors)


def decode(layer: Layer) -> Decoded:
    return _eight_bits(layer) if layer.has("row_scales") else _four_bits(layer)


def _eight_bits(layer: Layer) -> Decoded:
    if layer.header is not None and layer.header.any():
        raise layer.misfit("header", "a GPU's tiled layout, not the row layout 0")
    codes = layer.matrix("codes", ["int8"])
    block = along_rows(codes.shape, codes.shape[-1])
    scales = layer.grid("row_scales", codes.shape, block, FLOATS)
    coding = Coding(8, codes.dtype, factor=1 / 127)
    # bitsandbytes itself gives float32 here, whatever the model's dtype.
    node = Dequantized(codes.shape, FLOAT32, codes, coding, block, scales=scales)
    return Decoded(node, "bitsandbytes-int8")


def _four_bits(layer: Layer) -> Decoded:
    state = _state(layer)
    kind = state.choice("quant_type", "nf4", "fp4")
    dtype = DTYPES[state.choice("dtype", "float32", "float16", "bfloat16")]
    shape: Shape = tuple(state.values["shape"])
    count, width = prod(shape), state.count("blocksize")
    codes = layer.node("codes")  # bytes, though they may be labelled as any dtype
    if codes.nbytes != (count + 1) // 2:
        raise layer.misfit("codes", f"{codes.nbytes:,} bytes, not {(count + 1) // 2:,}")
    scales = _scales(layer, state, -(-count // width))
    # Blocks run over the flattened tensor. Where they keep to its rows, a slice can read less.
    per_word = 2 * codes.dtype.itemsize
    rows = shape if shape[-1] % width == 0 and shape[-1] % per_word == 0 else (count,)
    block = along_rows(rows, width)
    node = Dequantized(
        rows,
        dtype,
        views.reshape(codes, blocks_in(rows, along_rows(rows, per_word))),
        Coding(4, high_first=True),
        block,
        scales=views.reshape(scales, blocks_in(rows, block)),
        table=layer.node("table", (16,), dtypes=FLOATS),
    )
    return Decoded(views.reshape(node, shape), f"bitsandbytes-{kind}")


def _state(layer: Layer) -> Settings:
    layer.node("header", dtypes=["uint8"])
    assert layer.header is not None
    try:
        values = json.loads(layer.header.tobytes())
    except (ValueError, RecursionError):
        values = None
    match values:
        case {"shape": [_, *_] as sizes} if all(type(size) is int and size > 0 for size in sizes):
            if len(sizes) <= DEFAULT_LIMITS.rank:
                return Settings("bitsandbytes", values, layer.file)
    raise layer.misfit("header", "no JSON object with a shape")


def _scales(layer: Layer, state: Settings, count: int) -> Node:
    """The largest magnitude of each block, which double quantisation stores in 8 bits."""
    if "nested_blocksize" not in state.values:
        return layer.node("scales", (count,), dtypes=FLOATS)
    block, offset = (state.count("nested_blocksize"),), state.values.get("nested_offset")
    if not isinstance(offset, float):
        raise state.unknown("nested_offset")
    return Dequantized(
        (count,),
        DTYPES[state.choice("nested_dtype", "float32")],
        layer.node("scales", (count,), dtypes=["uint8"]),
        Coding(8, shift=offset),
        block,
        scales=layer.grid("nested_scales", (count,), block, FLOATS),
        table=layer.node("nested_table", (256,), dtypes=FLOATS),
    )


SCHEME = Scheme(
    "bitsandbytes",
    (*_ENDINGS, "SCB"),
    find,
    decode,
    aliases=("bitsandbytes_4bit", "bitsandbytes_8bit"),
    is_linear=True,
)
