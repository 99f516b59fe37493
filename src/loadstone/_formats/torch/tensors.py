"""Every generation of the calls with which torch pickles a tensor."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._engine.views import unpack_nibbles
from loadstone._errors import FormatError
from loadstone._formats.torch.storages import CLASSIC
from loadstone._numpy import Array, np
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._storage.memory import Memory
from loadstone._tensors.casts import cast
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque

_PAIRS = "float4_e2m1fn_x2"
# Types with no arithmetic, read as the integers that hold them.
_RAW = dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", _PAIRS), UINT8) | {
    "bits16": DTYPES["uint16"]
}
_STRUCT_CODES = {
    **{"float64": "d", "float32": "f", "float16": "e", "uint8": "B"},
    **{"int64": "q", "int32": "i", "int16": "h", "int8": "b"},
}


def malformed(builder: Builder) -> Exception:
    return builder.damaged("a tensor is not described as torch describes one")


def dtype_name(value: Any) -> str:
    return value._type_name[:100].removeprefix("torch.") if type(value) is Opaque else "?"


def operand(builder: Builder, value: Any) -> Node:
    """A tensor that another is made from. Torch chains none, and a chain could be any length."""
    if type(value) is not Tensor or any(node.inputs() for node in node_of(value).inputs()):
        raise malformed(builder)
    return node_of(value)


def listed(builder: Builder, values: list[Any], name: str) -> Node:
    """Numbers that the pickle holds as a list."""
    builder.charge(len(values))
    try:
        data = struct.pack(f"<{len(values)}{_STRUCT_CODES[name]}", *values)
    except (struct.error, OverflowError) as error:
        raise malformed(builder) from error
    return Stored(Memory(data, builder.file), 0, DTYPES[name], (len(values),))


def _listed_storage(name: str, builder: Builder, args: tuple[Any, ...]) -> Any:
    """Under a plain pickle.dump, early releases gave a storage as a list of its values."""
    if len(args) != 1 or type(args[0]) is not list:
        return NotImplemented
    return Tensor(listed(builder, args[0], name))


def unknown_dtype(builder: Builder, sizes: Any, name: str) -> Tensor:
    error = FormatError(
        builder.file,
        f"loadstone cannot decode the dtype {quoted(name)}. Leave the tensor out, or upgrade.",
    )
    return Tensor(Unreadable(builder.usage.shape(sizes, builder.file), UINT8, error), name)


def strided(builder: Builder, args: tuple[Any, ...], dtype: DType | None = None) -> Node:
    """The view that (storage, offset, size, stride) describes, in its dtype or another."""
    if len(args) < 4 or type(args[0]) is not Tensor:
        raise malformed(builder)
    storage, offset, steps = node_of(args[0]), args[1], args[3]
    shape = builder.usage.shape(args[2], builder.file)
    if type(storage) is not Stored or storage.strides:
        if problem := storage.problem():
            return Unreadable(shape, dtype or storage.dtype, problem)
        raise malformed(builder)
    dtype = dtype or storage.dtype
    if type(offset) is not int or type(steps) not in (tuple, list) or len(steps) != len(shape):
        raise malformed(builder)
    itemsize, last, count, dense = dtype.itemsize, offset, 1, True
    for axis in range(len(shape) - 1, -1, -1):
        size, step = shape[axis], steps[axis]
        if type(step) is not int or not 0 <= step < 1 << 63:
            raise malformed(builder)
        dense = dense and (step == count or size == 1)
        last += (size - 1) * step
        count *= size
    if not count:
        return Stored(storage.source, 0, dtype, shape)
    if offset < 0 or (last + 1) * itemsize > storage.nbytes:
        raise builder.damaged(
            f"a tensor of shape {list(shape)} reaches outside its storage, "
            f"which has {storage.nbytes:,} bytes"
        )
    strides = None if dense else tuple(step * itemsize for step in steps)
    start = storage.offset + offset * itemsize
    node = Stored(storage.source, start, dtype, shape, strides, byteorder=storage.byteorder)
    if not dense:
        stored = (last + 1 - offset) * itemsize
        if error := builder.usage.expand(stored, node.nbytes, builder.file, "a broadcast view"):
            return Unreadable(shape, dtype, error)
    return node


class _Flipped(Elementwise):
    """Torch's lazy conjugation and negation."""

    __slots__ = ("_conjugate", "_negate")

    def __init__(self, base: Node, *, conjugate: bool, negate: bool) -> None:
        super().__init__(base.shape, base.dtype, base)
        self._conjugate, self._negate = conjugate and base.dtype.kind == "c", negate

    def parameters(self) -> tuple[bool, bool]:
        return self._conjugate, self._negate

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        out[...] = values[0]
        dtype, flat = self.dtype, out.reshape(-1)
        if dtype.kind in "fc":  # by the sign bit, which also serves the dtypes NumPy lacks
            parts = 2 if dtype.kind == "c" else 1
            bits = flat.view(f"u{dtype.itemsize // parts}").reshape(-1, parts)
            for part, flip in enumerate((self._negate, self._negate != self._conjugate)[:parts]):
                if flip:
                    bits[:, part] ^= bits.dtype.type(1 << 8 * bits.itemsize - 1)
        elif self._negate and dtype.kind != "b":
            np.negative(flat, out=flat)


def _flagged(node: Node, flags: tuple[Any, ...]) -> Node:
    if flags and type(flags[0]) is dict:
        conjugate, negate = (flags[0].get(key) is True for key in ("conj", "neg"))
        if conjugate or negate:
            return _Flipped(node, conjugate=conjugate, negate=negate)
    return node


def _tensor(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    node = strided(builder, args)
    tensor = Tensor(_flagged(node, args[6:]) if len(args) > 6 else node)
    if len(args) > 4 and args[4] is True:
        builder.usage.gradients[node_of(tensor)] = False, True
    return tensor


def first_tensor(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    """Before torch 0.4 there were no scalars, and a tensor with no axes was an empty one."""
    if len(args) == 4 and type(args[2]) in (tuple, list) and not args[2]:
        if args[0] is None:
            return Tensor(Stored(Memory(b"", builder.file), 0, DTYPES["float32"], (0,)))
        if type(args[0]) is Tensor and not args[0].nbytes:
            return args[0]
    return _tensor(builder, args)


def _typed_tensor(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    if len(args) < 7:
        raise malformed(builder)
    name = dtype_name(args[6])
    dtype = stored_dtype(name)
    if dtype is None:
        return unknown_dtype(builder, args[2], name)
    return typed(_flagged(strided(builder, args, dtype), args[7:]), name)


def stored_dtype(name: str) -> DType | None:
    """The dtype whose items are as wide as those of torch's dtype of that name."""
    return _RAW.get(name) or DTYPES.get(name)


def typed(node: Node, name: str) -> Tensor:
    """The tensor of torch's dtype `name`, from a node of its `stored_dtype`."""
    if name == _PAIRS:
        *outer, pairs = node.shape or (1,)
        node = unpack_nibbles(node, (*outer, 2 * pairs))
    return Tensor(node, name if name in _RAW else None)


def _meta_tensor(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    if len(args) < 2:
        raise malformed(builder)
    name = dtype_name(args[0])
    if name not in DTYPES:
        return unknown_dtype(builder, args[1], name)
    error = FormatError(
        builder.file, "it is a meta tensor, saved with a shape and no values. Leave it out."
    )
    shape = builder.usage.shape(args[1], builder.file)
    return Tensor(Unreadable(shape, DTYPES[name], error), "meta")


def _device_tensor(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    if len(args) < 2:
        raise malformed(builder)
    node, name = operand(builder, args[0]), dtype_name(args[1])
    if name not in DTYPES:
        return unknown_dtype(builder, node.shape, name)
    return Tensor(cast(node, DTYPES[name]))


def _size(builder: Builder, args: tuple[Any, ...]) -> Any:
    if len(args) != 1 or type(args[0]) not in (tuple, list):
        return NotImplemented
    builder.charge(len(args[0]))
    return tuple(args[0])


TENSORS = Vocabulary(
    calls={
        "torch._utils._rebuild_tensor": first_tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_tensor_v3": _typed_tensor,
        "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
        "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
        "torch._utils._rebuild_xla_tensor": _device_tensor,
        "torch.Size": _size,
        **{
            f"{module}.{kind}Storage": partial(_listed_storage, name)
            for module in ("torch", "torch.cuda")
            for kind, name in CLASSIC.items()
            if name in _STRUCT_CODES
        },
    },
)
