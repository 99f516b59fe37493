"""Printing a tensor's values without holding them all."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from math import prod

from loadstone._cli.output import jsonable
from loadstone._engine.boxes import Box
from loadstone._engine.reader import Reader
from loadstone._engine.sweep import read_all, read_into, sweep
from loadstone._inspecting.numbers import native
from loadstone._numpy import Array, np
from loadstone._tensors.tensor import Tensor, dtype_of, name_of, node_of

SHOWN = 1000
"""The most values that are printed in full."""
_AT_ONCE = 1 << 16


def _read(tensor: Tensor) -> Array:
    return native(read_all([(name_of(tensor), node_of(tensor))])[0], dtype_of(tensor))


def values_text(tensor: Tensor, columns: int) -> tuple[str, bool]:
    """As NumPy prints an array, and whether that is all of it. Only what shows is read."""
    count = prod(tensor.shape)
    if count <= SHOWN:
        return np.array2string(_read(tensor), columns, floatmode="unique", threshold=SHOWN), True
    fitting = [e for e in (3, 2, 1) if prod(min(n, 2 * e) for n in tensor.shape) <= SHOWN]
    if not fitting:  # so many axes that even its corners are too many
        return values_text(tensor.reshape(-1), columns)
    edge = fitting[0]
    # An array with the same edges, and one value in place of each middle, prints the same.
    small = np.zeros([min(n, 2 * edge + 1) for n in tensor.shape], dtype_of(tensor).carrier)
    ends = [[slice(edge), slice(-edge, None)] if n > 2 * edge else [slice(n)] for n in tensor.shape]
    corners = list(itertools.product(*ends))
    read_into([(name_of(tensor), node_of(tensor[c])) for c in corners], [small[c] for c in corners])
    small = native(small, dtype_of(tensor))
    return np.array2string(small, columns, precision=4, threshold=0, edgeitems=edge), False


def values_json(tensor: Tensor) -> Iterator[str]:
    """All the values as nested lists. Damage raises here, before there is any text."""
    node = node_of(tensor)
    if 0 in node.shape:  # its other axes may be of any size
        return iter(["[]"])
    if prod(node.shape) <= _AT_ONCE:
        return iter([*_nested(tensor)])

    def check(index: int, box: Box, reader: Reader) -> None:
        node.take(box, reader)

    sweep([(name_of(tensor), node)], check)  # no one of the reads below covers a checksum
    return _nested(tensor)


def _nested(tensor: Tensor) -> Iterator[str]:
    if prod(tensor.shape) <= _AT_ONCE:
        yield json.dumps(jsonable(_read(tensor)))
        return
    step = _AT_ONCE // prod(tensor.shape[1:])
    for start in range(0, len(tensor), step or 1):
        yield ", " if start else "["
        if step:
            yield next(_nested(tensor[start : start + step]))[1:-1]
        else:
            yield from _nested(tensor[start])
    yield "]"
