"""Storages. Each is a flat Tensor, so one that is saved by itself is listed like any other."""

from __future__ import annotations

from typing import Any

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.node import Unreadable
from loadstone._engine.stored import Stored
from loadstone._errors import FormatError
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque

CLASSIC = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_QUANTIZED = {
    **{"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32"},
    **{"QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}
# The dtype, and the encoding if that is not the whole story.
_KINDS: dict[str, tuple[DType, str | None]] = {
    f"{module}.{kind}Storage": (DTYPES[name], kind.lower() if kind in _QUANTIZED else None)
    for module in ("torch", "torch.cuda", "torch.storage")
    for kind, name in {**CLASSIC, **_QUANTIZED, "Untyped": "uint8", "_Untyped": "uint8"}.items()
}
CLASSES = frozenset(_KINDS)


def storage_kind(kind: Any) -> tuple[DType, str | None] | None:
    return _KINDS.get(kind._type_name) if type(kind) is Opaque else None


def unknown_kind(file: str, kind: Any) -> FormatError:
    name = kind._type_name if type(kind) is Opaque else type(kind).__name__
    return FormatError(
        file, f"loadstone does not know the storage type {quoted(name)}. Upgrade loadstone."
    )


def make_storage(source: Source, kind: Any, byteorder: str = "little") -> Tensor:
    """All of a source as a storage of that class."""
    known = storage_kind(kind)
    if known is None:
        return Tensor(Unreadable((source.size,), UINT8, unknown_kind(source.name, kind)))
    dtype, encoding = known
    shape = (source.size // dtype.itemsize,)
    return Tensor(Stored(source, 0, dtype, shape, byteorder=byteorder), encoding)
