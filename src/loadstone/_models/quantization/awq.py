"""AWQ's GEMM layout: GPTQ's names, with nibbles interleaved along the output axis."""

from __future__ import annotations

from loadstone._codecs.bits import unpack
from loadstone._dtypes import UINT8
from loadstone._engine.boxes import Box, Shape
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Computed
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._engine.views import transpose
from loadstone._models.quantization import gptq
from loadstone._models.quantization.groups import FLOATS, Decoded, Group, Layer, Scheme, Tensors
from loadstone._models.quantization.nodes import Coding, Dequantized
from loadstone._numpy import Array, np

_PER_WORD = 8
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    group = gptq.find(name, tensors, method)
    if group is None or method is not None:
        return group if method == "awq" else None
    if group.members.keys() != {"codes", "scales", "zeros"}:
        return None
    codes, zeros = (tensors[group.members[role]].shape for role in ("codes", "zeros"))
    return group if codes[1:] == zeros[1:] else None  # GPTQ packs only the zeros on that axis


def decode(layer: Layer) -> Decoded:
    settings = layer.settings
    for key in "version", "format":
        settings.choice(key, "gemm")
    settings.choice("bits", "4")
    if settings.values.get("backend") == "llm-awq":
        raise settings.unknown("backend")
    codes = layer.matrix("codes", ["int32"])
    inputs, outputs = codes.shape[0], codes.shape[1] * _PER_WORD
    if "group_size" not in settings.values:
        groups = layer.matrix("zeros").shape[0]
        if inputs % groups:
            raise layer.misfit("zeros", f"{groups:,} groups for {inputs:,} inputs")
        width = inputs // groups
    else:
        width = inputs if settings.values["group_size"] == -1 else settings.count("group_size")
    groups = -(-inputs // width)
    scales = layer.node("scales", (groups, outputs), dtypes=FLOATS)
    zeros = layer.node("zeros", (groups, codes.shape[1]), dtypes=["int32"])
    node = Dequantized(
        (outputs, inputs),
        scales.dtype,
        _ByOutput(codes),
        Coding(8),
        (1, width),
        scales=transpose(scales, (1, 0)),
        zeros=_ByOutput(zeros),
    )
    return Decoded(node, "awq-int4")


class _ByOutput(Computed):
    """From words of shape [rows, outputs / 8] to a byte for each code, of shape [outputs, rows]."""

    __slots__ = ()

    def __init__(self, words: Node) -> None:
        super().__init__((words.shape[1] * _PER_WORD, words.shape[0]), UINT8, words)

    def order(self) -> Shape:
        return 1, 0

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        outputs, rows = box
        words = range(outputs[0] // _PER_WORD, outputs[-1] // _PER_WORD + 1)
        # Transposing words moves an eighth as many things as transposing codes would.
        packed = self.operands[0].take((rows, words), reader).T
        codes = unpack(packed, 4).reshape(len(words), len(rows), _PER_WORD).transpose(0, 2, 1)
        word, place = np.divmod(np.arange(outputs.start, outputs.stop, outputs.step), _PER_WORD)
        copy(out, codes[word - words.start, np.take(_NIBBLE_OF_OUTPUT, place)])


SCHEME = Scheme("awq", gptq.SCHEME.endings, find, decode, is_linear=True)
