"""Settling how each tensor of a model in GGUF's layout is stored: copied, cast or quantised."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from loadstone._codecs.floats import Typed, cast_into, to_float32
from loadstone._codecs.ggml.types import BLOCK_TYPES
from loadstone._dtypes import DTYPES, FLOAT32, DType
from loadstone._engine.boxes import Shape
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader, blame
from loadstone._errors import FormatError, MismatchError, UsageError
from loadstone._formats.gguf import metadata as keys
from loadstone._formats.gguf.blocks import encode_blocks, stored_blocks
from loadstone._formats.gguf.metadata import Value
from loadstone._formats.gguf.tensors import ORIGINAL_SHAPE
from loadstone._formats.gguf.writer import Entry
from loadstone._models.model import Model
from loadstone._numpy import Array, np
from loadstone._tensors.casts import cast
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted
from loadstone._transforms.gguf.mixes import Mix, fitting, is_matrix, wanted_types

_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}
_QUANTIZATION_VERSION = "general.quantization_version", Value(keys.UINT32, 2)


class Encoded(NamedTuple):
    model: Model
    """With what was done in its history."""
    entries: list[Entry]
    metadata: dict[str, Value]
    """The keys that have to change."""


def require_file_dtype(dtype: DType | None) -> None:
    if dtype is not None and dtype.name not in _FILE_TYPES:
        raise UsageError(
            f"a GGUF model's dtype is float32, float16 or bfloat16, not {dtype.name}. For fewer "
            "bits, use --quantize."
        )


def encode(model: Model, dtype: DType | None, mix: Mix | None, *, from_gguf: bool) -> Encoded:
    """With both a dtype and a mix, the weights are rounded to the dtype and then quantised."""
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    wanted = wanted_types(mix, shapes, model.metadata) if mix else {}
    entries, operations, fallbacks = [], {}, []
    types: dict[str, str] = {}
    for name, tensor in model.tensors.items():
        node, blocks = node_of(tensor), _blocks(model, name, tensor)
        held = blocks.encoding if blocks else node.dtype.name
        new = _plain_type(name, tensor, held, dtype, from_gguf=from_gguf)
        if name in wanted and node.dtype.kind == "f":
            new = fitting(wanted[name], tensor.shape[-1])
            if new != wanted[name]:
                fallbacks.append(name)
        if new not in BLOCK_TYPES:
            raise MismatchError(
                model.label,
                f"GGUF cannot hold tensor {quoted(name)}, which is {new}. Leave it out with "
                "--exclude, or write another format.",
            )
        shape = tensor.shape
        if blocks and new == held:
            shape, node = blocks.shape, blocks.node
        elif new not in DTYPES:
            node = encode_blocks(cast(node, dtype) if dtype and not blocks else node, new)
        elif node.dtype.kind == "f":
            node = _checked_cast(node, DTYPES[new], finite=mix is not None)
        entries.append(Entry(name, shape, BLOCK_TYPES[new].type_id, node))
        types[name] = new
        if new != held:
            operations[name] = (f"cast {new}" if new in DTYPES else f"quantize {new}",)

    history = model.history.deriving({name: (name,) for name in operations}, operations)
    model = replace(model, history=history)
    if mix:
        counts = Counter(types.values()).most_common()
        model = model.noting(f"Types: {', '.join(f'{count:,} {new}' for new, count in counts)}")
        model = model.noting("Blocks do not divide these rows, so they got more bits", fallbacks)
    # Without a dtype, blocks are decoded only where a transform has changed their values.
    decoded = any(t.encoding and types[name] in DTYPES for name, t in model.tensors.items())
    if from_gguf and not (mix or dtype or decoded):
        return Encoded(model, entries, {})
    file_type = Value(keys.UINT32, mix.file_type) if mix else _plain_file_type(shapes, types)
    changes = [_QUANTIZATION_VERSION, *([(keys.FILE_TYPE, file_type)] if file_type else [])]
    return Encoded(model, entries, dict(changes))


class _Blocks(NamedTuple):
    encoding: str
    shape: Shape
    """That of the tensor's record."""
    node: Node


def _blocks(model: Model, name: str, tensor: Tensor) -> _Blocks | None:
    """The tensor's own blocks, if they can be copied."""
    stored = stored_blocks(node_of(tensor))
    if stored is None:
        return None
    encoding, node = stored
    block = BLOCK_TYPES[encoding].values
    if model.metadata.get(ORIGINAL_SHAPE + name) == list(tensor.shape):
        return _Blocks(encoding, (*node.shape[:-2], node.shape[-2] * block), node)
    return _Blocks(encoding, tensor.shape, node) if tensor.shape[-1] % block == 0 else None


def _plain_type(
    name: str, tensor: Tensor, held: str, dtype: DType | None, *, from_gguf: bool
) -> str:
    """The tensor's type unless it is quantised now. `held` is the one that it has."""
    own = dtype_of(tensor)
    if own.kind != "f" or (from_gguf and dtype is None):
        return held
    if not is_matrix(name, tensor.shape):
        return held if from_gguf else FLOAT32.name
    if dtype is not None:
        return dtype.name
    if own.name in _FILE_TYPES:
        return own.name
    return "bfloat16" if own.itemsize == 1 else FLOAT32.name


def _plain_file_type(shapes: dict[str, Shape], types: dict[str, str]) -> Value | None:
    """That of most weights, unless they are in blocks."""
    sizes: Counter[str] = Counter()
    for name, shape in shapes.items():
        sizes[types[name]] += prod(shape) if is_matrix(name, shape) else 0
    usual = max(sizes, key=sizes.__getitem__, default=FLOAT32.name)
    return Value(keys.UINT32, _FILE_TYPES[usual]) if usual in _FILE_TYPES else None


def _checked_cast(node: Node, dtype: DType, *, finite: bool) -> Node:
    return node if node.dtype is dtype and not finite else _CheckedCast(node, dtype, finite)


class _CheckedCast(Elementwise):
    """A cast that fails where a value overflows and, with `finite`, where one is not finite."""

    __slots__ = ("_finite",)

    def __init__(self, node: Node, dtype: DType, finite: bool) -> None:
        super().__init__(node.shape, dtype, node)
        self._finite = finite

    def parameters(self) -> Hashable:
        return self._finite

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        result = Typed(out, self.dtype)
        if cast_into(result, Typed(values[0], self.operands[0].dtype)).overflowed:
            cause = f"it has values that overflow {self.dtype.name}. Use --dtype bf16 or fp32."
            raise blame(FormatError(cause), reader.name)
        if self._finite and not np.isfinite(to_float32(result)).all():
            cause = (
                "it has values that are not finite, so the model cannot be quantized. Run "
                "`loadstone stats` to find them, and use an earlier checkpoint."
            )
            raise blame(FormatError(cause), reader.name)
