"""Writing the zip container, for torch.load with weights_only=True or mmap=True."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import c_strides
from loadstone._engine.node import Node
from loadstone._engine.views import pack_nibbles
from loadstone._formats.narrowing import narrow
from loadstone._formats.torch.storages import CLASSIC
from loadstone._formats.writing import Document, Layout, Writer
from loadstone._formats.zip_layout import Member, lay_out
from loadstone._pickles.emitter import ORDERED_DICT, Call, Global, Persistent, Shared, emit
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.plain import Notes

_ROOT = "archive/"  # not the file's name, so that equal input gives equal bytes
_FLOAT4 = "float4_e2m1fn"
_STORAGES = {name: Global("torch", f"{kind}Storage") for kind, name in CLASSIC.items()}
_UNTYPED = Global("torch.storage", "UntypedStorage")
# These have no storage class of their own, so the tensor names its dtype.
_NEWER = {
    name: Global("torch", name)
    for name in (
        *("uint16", "uint32", "uint64", "complex32", "float8_e8m0fnu"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
} | {_FLOAT4: Global("torch", f"{_FLOAT4}_x2")}
_REBUILD_V2, _REBUILD_V3 = (Global("torch._utils", f"_rebuild_tensor_v{n}") for n in (2, 3))
_NO_HOOKS = Call(ORDERED_DICT, ())


class _Writer(Writer):
    format = "torch-zip"
    shards = as_text = True

    def refuses(self, dtype: DType, shape: tuple[int, ...]) -> str | None:
        if dtype.name == _FLOAT4 and (not shape or shape[-1] % 2):
            return f"rows of an odd number of {_FLOAT4} values"
        return None if dtype.name in _STORAGES or dtype.name in _NEWER else dtype.name

    def adapt(self, document: Document, notes: Notes) -> Document:
        return narrow(document, notes, Counter, bytes, bytearray, attributes=True)

    def plan(self, document: Document) -> Layout:
        names, tied = iter(document.tensors), set(document.ties.values())
        storages: list[Member] = []

        def spell(tensor: Tensor) -> Any:
            name, node, key = next(names), node_of(tensor), str(len(storages))
            if name in document.ties:
                return Shared(document.ties[name], None)
            stored = pack_nibbles(node) if node.dtype.name == _FLOAT4 else node
            storages.append(Member(f"{_ROOT}data/{key}", name=name, node=stored))
            call = _rebuild(node, key)
            return Shared(name, call) if name in tied else call

        (pickle,) = emit(document.tree, 2, spell)
        # With a .format_version, torch may work offsets out from how it lays out a zip itself.
        records = {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}
        return lay_out([*(Member(_ROOT + name, data) for name, data in records.items()), *storages])


def _rebuild(node: Node, key: str) -> Call:
    """The call that makes a tensor of all of a storage."""
    name, shape = node.dtype.name, node.shape
    if name == _FLOAT4:
        shape = (*shape[:-1], shape[-1] // 2)
    count = prod(shape) * (1 if name in _STORAGES else node.dtype.itemsize)
    storage = Persistent(("storage", _STORAGES.get(name, _UNTYPED), key, "cpu", count))
    args = storage, 0, shape, c_strides([size or 1 for size in shape], 1), False, _NO_HOOKS
    return (
        Call(_REBUILD_V2, args) if name in _STORAGES else Call(_REBUILD_V3, (*args, _NEWER[name]))
    )


WRITER = _Writer()
