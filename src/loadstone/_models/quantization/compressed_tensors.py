"""compressed-tensors: integers, FP8, NVFP4 and MXFP4, with a scheme for each group of layers."""

from __future__ import annotations

from loadstone._codecs.floats import BFLOAT16
from loadstone._dtypes import FLOAT32
from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._errors import FormatError
from loadstone._models.patterns import starts_like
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
from loadstone._models.quantization.nodes import E2M1, Coding, Dequantized, Rescaled, exponents
from loadstone._models.quantization.settings import Settings
from loadstone._models.quantization.signs import is_narrow
from loadstone._text import quoted

_METHOD = "compressed-tensors"
_COMPANIONS = {
    "scales": "_scale",
    "zeros": "_zero_point",
    "header": "_shape",
    "group_index": "_g_idx",
    "overall_scale": "_global_scale",
}
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "dense"),
)
_WORD = 32


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    weight = name.removesuffix("_packed").removesuffix("_scale")
    if is_narrow(tensors.get(f"{weight}_packed")):
        group = gather(weight, weight, {"codes": "_packed", **_COMPANIONS}, tensors)
        return group if len(group.members) > 1 or weight.endswith("weight") else None
    if method == _METHOD and (weight.endswith("weight") or is_narrow(tensors.get(weight))):
        return gather(weight, weight, {"codes": "", **_COMPANIONS}, tensors)
    return None


def decode(layer: Layer) -> Decoded:
    layer.require_settings("how compressed-tensors packed it")
    for key in "transform_config", "sparsity_config":
        if layer.settings.values.get(key):
            raise layer.settings.unknown(key)
    layer.settings.choice("format", *_FORMATS)
    parsed = layer.settings.parsed
    if "config_groups" not in parsed:
        parsed["config_groups"] = _ConfigGroups(layer.settings)
    options = parsed["config_groups"].options(layer.module)
    bits, kind = options.count("num_bits", 8), options.choice("type", "int", "float")
    codes, shape, coding = _codes(layer, options)
    block = _block(options, shape)
    scales = layer.grid("scales", shape, block, (*FLOATS, "uint8"))
    # The library gives the scales' dtype, and bfloat16 where the scales are themselves narrow.
    dtype = scales.dtype if scales.dtype.itemsize > 1 and coding.dtype is not E2M1 else BFLOAT16
    variant = f"int{bits}" if kind == "int" else f"fp{bits}"
    if scales.dtype.name in ("uint8", "float8_e8m0fnu"):
        scales, variant = exponents(scales), f"mx{variant}"
    if layer.has("overall_scale") or options.values.get("strategy") == "tensor_group":
        overall = layer.grid("overall_scale", shape, shape, FLOATS)
        scales, variant = Rescaled(scales, overall, divides=True), variant.replace("fp", "nvfp")
    has_zeros = layer.has("zeros") or options.values.get("symmetric") is False
    shuffled = layer.has("group_index")
    node = Dequantized(
        shape,
        dtype,
        codes,
        coding,
        block,
        scales=scales,
        zeros=_zeros(layer, shape, block, coding) if has_zeros else None,
        group_index=layer.node("group_index", shape[-1:], dtypes=["int"]) if shuffled else None,
    )
    return Decoded(node, f"{_METHOD}-{variant}")


def _codes(layer: Layer, options: Settings) -> tuple[Node, Shape, Coding]:
    """The stored codes, the weight's true shape, and how to read them."""
    bits, is_float = options.count("num_bits", 8), options.choice("type", "int", "float") == "float"
    codes = layer.matrix("codes", stacked=True)
    if not layer.group.members["codes"].endswith("_packed"):
        layer.node("codes", dtypes=["float8_e4", "float8_e5"] if is_float else ["int8"])
        return codes, codes.shape, Coding(8, codes.dtype)
    if is_float:
        options.choice("num_bits", "4")
        layer.node("codes", dtypes=["uint8"])
        return codes, (*codes.shape[:-1], 2 * codes.shape[-1]), Coding(4, E2M1)
    layer.node("header", (len(codes.shape),), dtypes=["int"])
    assert layer.header is not None
    shape = tuple(layer.header.tolist())
    layer.node("codes", (*shape[:-1], -(-shape[-1] * bits // _WORD)), dtypes=["int32"])
    return codes, shape, Coding(bits, offset=-(1 << bits - 1))


def _block(options: Settings, shape: Shape) -> Shape:
    strategy = options.choice("strategy", "", "tensor", "channel", "group", "tensor_group", "block")
    if not strategy:
        width = options.values.get("group_size")
        strategy = "tensor" if width is None else "channel" if width == -1 else "group"
    if strategy == "tensor":
        return shape
    if strategy == "block":
        return (*[1] * (len(shape) - 2), *options.block("block_structure"))
    return along_rows(shape, shape[-1] if strategy == "channel" else options.count("group_size"))


def _zeros(layer: Layer, shape: Shape, block: Shape, coding: Coding) -> Node:
    if layer.node("zeros").dtype.name != "int32" or coding.dtype:
        return layer.grid("zeros", shape, block)
    # They are packed as the weights are, but along the output axis.
    *experts, rows, groups = blocks_in(shape, block)
    packed = layer.node("zeros", (*experts, -(-rows * coding.bits // _WORD), groups))
    swap = (*range(len(experts)), len(experts) + 1, len(experts))
    zeros = Dequantized((*experts, groups, rows), FLOAT32, views.transpose(packed, swap), coding)
    return views.transpose(zeros, swap)


class _ConfigGroups:
    """Which of the config's groups each layer is in."""

    def __init__(self, settings: Settings) -> None:
        groups = settings.within(settings.values.get("config_groups"), "config_groups").values
        self._file = settings.file
        self._by_target: dict[str, Settings] = {}
        for name, values in groups.items():
            group = settings.within(values, name)
            if not group.values.get("weights"):
                continue
            group.choice("format", *_FORMATS)
            if not isinstance(group.values.get("targets"), list):
                raise group.unknown("targets")
            options = settings.within(group.values["weights"], "weights")
            self._by_target |= dict.fromkeys(map(str, group.values["targets"]), options)
        self._only = _if_alike(list(self._by_target.values()))
        self._patterns = sorted(target for target in self._by_target if target.startswith("re:"))
        self._classes = [t for t in self._by_target if t.isidentifier() and t[0].isupper()]

    def options(self, module: str) -> Settings:
        """The group's "weights" entry."""
        if found := self._only or self._targeting(module):
            return found
        raise FormatError(
            self._file,
            f"config_groups does not say which one scheme {quoted(module)} has. Add that name to "
            "the targets of its group.",
        )

    def _targeting(self, module: str) -> Settings | None:
        """As the library has it: an exact name wins, then patterns in order, then a class."""
        if module in self._by_target:
            return self._by_target[module]
        for target in self._patterns:
            if starts_like(target.removeprefix("re:"), self._file)(module):
                return self._by_target[target]
        # No file records a module's class, so its name has to tell an embedding from the rest.
        leaf = module.rpartition(".")[2]
        is_embedding = "embed" in leaf or leaf in ("wte", "wpe", "shared")
        classes = [name for name in self._classes if ("Embedding" in name) == is_embedding]
        return _if_alike([self._by_target[name] for name in classes])


def _if_alike(options: list[Settings]) -> Settings | None:
    return options[0] if options and all(o.values == options[0].values for o in options) else None


SCHEME = Scheme(
    _METHOD, ("_packed", "_scale"), find, decode, aliases=("compressed_tensors",), is_uniform=False
)
