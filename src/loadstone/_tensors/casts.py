"""Changing a tensor's dtype, with the results that torch gives."""

from __future__ import annotations

from loadstone._codecs.floats import Losses, Typed, cast_into
from loadstone._dtypes import DType
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader
from loadstone._numpy import Array


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype is dtype else _Cast(node.shape, dtype, node)


def is_wide_float(dtype: DType) -> bool:
    """Whether `dtype=` applies: integers and floats that are already quantized keep theirs."""
    return dtype.kind == "f" and dtype.itemsize >= 2


def report_losses(reader: Reader, losses: Losses, dtype: DType) -> None:
    """Warn of a tensor that rounding to `dtype` has spoilt. Call it for every piece."""
    remedy = "Cast it to a wider dtype."
    if losses.overflowed:
        reader.warn(f"has finite values that overflow {dtype.name}. {remedy}")
    too_small = f"has many values that are too small for {dtype.name}, and become zero. {remedy}"
    reader.tally(too_small, losses.flushed, losses.nonzero)


class _Cast(Elementwise):
    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        losses = cast_into(Typed(out, self.dtype), Typed(values[0], self.operands[0].dtype))
        report_losses(reader, losses, self.dtype)
