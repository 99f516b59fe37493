"""ggml's block encodings, by type name. Blocks are little-endian here."""

from __future__ import annotations

from loadstone._codecs.floats import Typed, kernel_writes, narrow, steps, to_float32, writable
from loadstone._codecs.ggml import decoders, grids
from loadstone._codecs.ggml.encoders import ENCODERS, TOO_LARGE
from loadstone._codecs.ggml.types import BLOCK_TYPES, BlockType, layout
from loadstone._kernels import enabled, native
from loadstone._numpy import Array, np

__all__ = [
    "BLOCK_TYPES",
    "DECODABLE",
    "ENCODABLE",
    "NEED_TABLES",
    "BlockType",
    "decode",
    "encode",
    "layout",
]

_DECODERS = decoders.DECODERS | grids.DECODERS
DECODABLE, ENCODABLE = frozenset(_DECODERS), frozenset(ENCODERS)
NEED_TABLES = frozenset(grids.DECODERS)
"""The types that cannot be decoded without the gguf package."""
_DECODED_NATIVELY = ENCODABLE | {"Q2_K", "Q3_K"}


def decode(out: Typed, blocks: Array, name: str) -> None:
    """Write the values of the blocks, which are bytes, as ggml computes them in float32."""
    kind, out = BLOCK_TYPES[name], writable(out)
    data = np.ascontiguousarray(blocks).reshape(-1)
    if kernel_writes(out.dtype) and name in _DECODED_NATIVELY:
        native.decode(out.for_kernel(), data, kind.type_id)
        return
    records = data.view(layout(name))
    with np.errstate(all="ignore"):  # a scale may be infinite
        for span in steps(out.array.size):
            part = records[span.start // kind.values : span.stop // kind.values]
            narrow(out.part(span), _DECODERS[name](part).reshape(-1))


def encode(values: Typed, name: str) -> Array | None:
    """The blocks that llama.cpp writes for the values, as rows of bytes.

    Returns None if a value is not finite, or is too large for a block's float16 scale.
    """
    kind, values = BLOCK_TYPES[name], values.flat()
    out = np.empty((values.array.size // kind.values, kind.nbytes), np.uint8)
    if enabled():
        return out if native.encode(out, values.for_kernel(), kind.type_id) else None
    records = out.reshape(-1).view(layout(name))
    with np.errstate(all="ignore"):
        for span in steps(values.array.size):
            x = to_float32(values.part(span)).reshape(-1, kind.values)
            if not np.abs(x).max() < TOO_LARGE:
                return None
            ENCODERS[name](records[span.start // kind.values : span.stop // kind.values], x)
    factors = {"scale", "offset"}.intersection(records.dtype.names or ())
    return out if all(np.isfinite(records[field]).all() for field in factors) else None
