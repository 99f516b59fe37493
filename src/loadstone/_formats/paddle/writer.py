"""Writing .pdparams as paddle.save does, with the arrays streamed into the pickle."""

from __future__ import annotations

import copy
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.node import Node
from loadstone._errors import MismatchError
from loadstone._formats.narrowing import narrow
from loadstone._formats.paddle import BFLOAT16, NAME_TABLE, SPLIT_TABLE, UINT16
from loadstone._formats.writing import Document, Layout, Placement, Writer
from loadstone._pickles.emitter import Call, Global, Hole, Shared, emit
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.plain import Notes

_MOST_AXES = 9
_RECONSTRUCT = Global("numpy.core.multiarray", "_reconstruct")  # NumPy 1 and 2 both know this name
_NDARRAY, _DTYPE = Global("numpy", "ndarray"), Global("numpy", "dtype")
_TUPLE = Global("builtins", "tuple")


class _Writer(Writer):
    format = "paddle"
    as_text = True

    def refuses(self, dtype: DType, shape: tuple[int, ...]) -> str | None:
        if dtype is UINT16:
            return "uint16, which Paddle would read as bfloat16"
        # Paddle itself saves float8 as int8, and makes no tensor of the wider unsigned types.
        if dtype.name in ("uint32", "uint64") or not (dtype.builtin or dtype is BFLOAT16):
            return dtype.name
        return f"more than {_MOST_AXES} axes" if len(shape) > _MOST_AXES else None

    def adapt(self, document: Document, notes: Notes) -> Document:
        return narrow(document, notes)

    def plan(self, document: Document) -> Layout:
        tree, flat = document.tree, document.is_flat
        for key in (NAME_TABLE, SPLIT_TABLE):
            if isinstance(tree, dict) and key in tree:
                raise MismatchError(
                    f"Paddle reserves the name '{key}'. Rename it, or leave it out."
                )
        if flat:
            tree = copy.copy(tree)
            tree[NAME_TABLE] = {name: name for name in document.tensors}
        names, tied = iter(document.tensors), set(document.ties.values())

        def spell(tensor: Tensor) -> Any:
            name = next(names)
            if name in document.ties:
                return Shared(document.ties[name], None)
            call = (
                _array(node_of(tensor))
                if flat
                else Call(_TUPLE, ((name, _array(node_of(tensor))),))
            )
            return Shared(name, call) if name in tied else call

        *pieces, last = emit(tree, 4, spell)
        frame, placements, at = [], [], 0
        for piece, (name, tensor) in zip(pieces, document.stored.items(), strict=True):
            frame.append((at, piece))
            placements.append(Placement(at + len(piece), name, node_of(tensor)))
            at += len(piece) + tensor.nbytes
        return Layout(at + len(last), placements, lambda _: [*frame, (at, last)])


def _array(node: Node) -> Call:
    stored = UINT16 if node.dtype is BFLOAT16 else node.dtype
    described = 3, "|" if stored.itemsize == 1 else "<", None, None, None, -1, -1, 0
    dtype = Call(_DTYPE, (f"{stored.kind}{stored.itemsize}", False, True), described)
    state = 1, node.shape, Shared(stored, dtype), False, Hole(node.nbytes)
    return Call(_RECONSTRUCT, (_NDARRAY, (0,), b"b"), state)


WRITER = _Writer()
