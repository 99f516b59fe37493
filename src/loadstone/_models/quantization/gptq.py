"""GPTQ: integers packed down each column of [in, out], in groups that `g_idx` may shuffle."""

from __future__ import annotations

from collections.abc import Hashable

from loadstone._codecs.bits import unpack
from loadstone._dtypes import FLOAT32
from loadstone._engine import views
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import read_all
from loadstone._errors import FormatError
from loadstone._models.quantization.groups import (
    FLOATS,
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    gather,
)
from loadstone._models.quantization.nodes import Coding, Dequantized
from loadstone._numpy import Array, np
from loadstone._text import quoted

MEMBERS = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "group_index": "g_idx"}
_WIDTHS = (2, 3, 4, 8)  # GPTQModel stores other widths as planes of bits


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    start = name.removesuffix("qweight").removesuffix("qzeros")
    group = gather(f"{start}weight", start, MEMBERS, tensors)
    return group if start[-1:] in ("", ".") and (len(group.members) > 1 or method) else None


def decode(layer: Layer) -> Decoded:
    layer.require_settings("whether GPTQ stored its zero points less one")
    settings = layer.settings
    if settings.values.get("is_marlin_format"):
        raise settings.unknown("is_marlin_format")
    versions = {settings.choice(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    codes = layer.matrix("codes", ["int"])
    outputs, word = codes.shape[1], 8 * codes.dtype.itemsize
    bits, inputs, width = _sizes(layer, codes)
    groups = -(-inputs // width)
    layer.node("codes", (-(-inputs * bits // word), outputs))
    scales = layer.node("scales", (groups, outputs), dtypes=FLOATS)
    packed_zeros = layer.node("zeros", (groups, -(-outputs * bits // word)), dtypes=["int"])
    is_first_version = "gptq_v2" not in versions
    zeros = _zeros(layer, packed_zeros, bits, is_first_version)
    shuffled = layer.has("group_index") or (settings.values.get("desc_act") and groups > 1)
    node = Dequantized(
        (outputs, inputs),
        scales.dtype,
        views.transpose(codes, (1, 0)),
        Coding(bits),
        (1, width),
        scales=views.transpose(scales, (1, 0)),
        zeros=views.transpose(zeros, (1, 0)),
        group_index=layer.node("group_index", (inputs,), dtypes=["int"]) if shuffled else None,
    )
    if layer.is_first and settings.values.get("sym") and not settings.values.get("dynamic"):
        _check_version(layer, packed_zeros, bits, is_first_version)
    return Decoded(node, f"gptq-int{bits}")


def _zeros(layer: Layer, packed: Node, bits: int, is_first_version: bool) -> Node:
    """The first version stores each zero point less one, so that 0 wraps round to all ones."""
    shape, coding = layer.node("scales").shape, Coding(bits)
    # GPTQModel subtracts from whole words, so there a 0 also borrows from its neighbour.
    borrows = bits != 3 and "gptqmodel" in str(layer.settings.values.get("meta"))
    if is_first_version and borrows:
        packed = _PlusOnes(packed, bits)
    elif is_first_version:
        coding = Coding(bits, offset=1, wraps=True)
    return Dequantized(shape, FLOAT32, packed, coding)


class _PlusOnes(Elementwise):
    """Each word plus the word that has 1 in every field."""

    __slots__ = ("_bits",)

    def __init__(self, words: Node, bits: int) -> None:
        super().__init__(words.shape, words.dtype, words)
        self._bits = bits

    def parameters(self) -> Hashable:
        return self._bits

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        ones = sum(1 << shift for shift in range(0, 8 * out.itemsize, self._bits))
        np.add(values[0], ones, out=out)


def _sizes(layer: Layer, codes: Node) -> tuple[int, int, int]:
    """The bits of a code, the number of inputs, and the inputs in a group."""
    settings, word = layer.settings, 8 * codes.dtype.itemsize
    if settings.values.get("dynamic"):  # patterns change some layers' settings; shapes tell them
        groups, words = layer.matrix("zeros").shape
        bits = words * word // codes.shape[1]
        if bits not in _WIDTHS or codes.shape[0] * word % (bits * groups):
            raise layer.misfit("zeros", f"the shape {[groups, words]}")
        inputs = codes.shape[0] * word // bits
        return bits, inputs, inputs // groups
    bits = settings.count("bits")
    if bits not in _WIDTHS:
        raise settings.unknown("bits")
    inputs = codes.shape[0] * word // bits
    if layer.has("group_index") and len(index_shape := layer.node("group_index").shape) == 1:
        padding = inputs - index_shape[0]
        inputs -= padding if 0 < padding * bits < word else 0
    one_group = settings.values.get("group_size", -1) == -1
    return bits, inputs, inputs if one_group else settings.count("group_size")


def _check_version(layer: Layer, zeros: Node, bits: int, is_first_version: bool) -> None:
    """Some files are labelled with the wrong version. A symmetric zero point shows which it is."""
    first_row = views.view(zeros, (range(1), range(zeros.shape[1])), (1,))
    (words,) = read_all([(layer.group.members["zeros"], first_row)])
    stored = unpack(words, bits)[: layer.node("scales").shape[1]]
    middle = 1 << bits - 1
    if (stored == (middle if is_first_version else middle - 1)).all():
        right = "gptq_v2" if is_first_version else "gptq"
        raise FormatError(
            layer.settings.file,
            f"the zero points in {quoted(layer.group.members['zeros'])} are those of {right}, "
            f'which is not what this file says. Set "checkpoint_format" and "format" to "{right}".',
        )


SCHEME = Scheme("gptq", ("qweight", "qzeros"), find, decode, is_linear=True)
