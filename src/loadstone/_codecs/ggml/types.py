"""ggml's tensor types: their numbers, and the fields of their blocks."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from loadstone._numpy import np


class BlockType(NamedTuple):
    name: str
    type_id: int
    values: int
    nbytes: int
    """Of one block."""
    fields: str = ""
    """In file order and in NumPy's codes. Only the types that are decoded have them."""


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("float32", 0, 1, 4),
        BlockType("float16", 1, 1, 2),
        BlockType("Q4_0", 2, 32, 18, "scale:f2 low:16u1"),
        BlockType("Q4_1", 3, 32, 20, "scale:f2 offset:f2 low:16u1"),
        BlockType("Q5_0", 6, 32, 22, "scale:f2 high:u4 low:16u1"),
        BlockType("Q5_1", 7, 32, 24, "scale:f2 offset:f2 high:u4 low:16u1"),
        BlockType("Q8_0", 8, 32, 34, "scale:f2 low:32i1"),
        BlockType("Q8_1", 9, 32, 36),
        BlockType("Q2_K", 10, 256, 84, "runs:16u1 low:64u1 scale:f2 offset:f2"),
        BlockType("Q3_K", 11, 256, 110, "high:32u1 low:64u1 runs:8u1 runs_high:4u1 scale:f2"),
        BlockType("Q4_K", 12, 256, 144, "scale:f2 offset:f2 runs:12u1 low:128u1"),
        BlockType("Q5_K", 13, 256, 176, "scale:f2 offset:f2 runs:12u1 high:32u1 low:128u1"),
        BlockType("Q6_K", 14, 256, 210, "low:128u1 high:64u1 runs:16i1 scale:f2"),
        BlockType("Q8_K", 15, 256, 292, "scale:f4 low:256i1 sums:16i2"),
        BlockType("IQ2_XXS", 16, 256, 66, "scale:f2 runs:64u1"),
        BlockType("IQ2_XS", 17, 256, 74, "scale:f2 rows:32u2 runs:8u1"),
        BlockType("IQ3_XXS", 18, 256, 98, "scale:f2 rows:64u1 runs:8u4"),
        BlockType("IQ1_S", 19, 256, 50, "scale:f2 rows:32u1 runs:8u2"),
        BlockType("IQ4_NL", 20, 32, 18, "scale:f2 low:16u1"),
        BlockType("IQ3_S", 21, 256, 110, "scale:f2 rows:64u1 high:8u1 signs:32u1 runs:4u1"),
        BlockType("IQ2_S", 22, 256, 82, "scale:f2 rows:32u1 signs:32u1 high:8u1 runs:8u1"),
        BlockType("IQ4_XS", 23, 256, 136, "scale:f2 runs_high:u2 runs:4u1 low:128u1"),
        BlockType("int8", 24, 1, 1),
        BlockType("int16", 25, 1, 2),
        BlockType("int32", 26, 1, 4),
        BlockType("int64", 27, 1, 8),
        BlockType("float64", 28, 1, 8),
        BlockType("IQ1_M", 29, 256, 56, "rows:32u1 high:16u1 runs:4u2"),
        BlockType("bfloat16", 30, 1, 2),
        BlockType("TQ1_0", 34, 256, 54, "first:32u1 second:16u1 last:4u1 scale:f2"),
        BlockType("TQ2_0", 35, 256, 66, "low:64u1 scale:f2"),
        BlockType("MXFP4", 39, 32, 17, "exponent:u1 low:16u1"),
        BlockType("NVFP4", 40, 64, 36, "runs:4u1 low:32u1"),
        BlockType("Q1_0", 41, 128, 18),
    )
}


@cache
def layout(name: str, byteorder: str = "little") -> np.dtype[Any]:
    """One block, as a structured dtype."""
    fields = [field.split(":") for field in BLOCK_TYPES[name].fields.split()]
    block = np.dtype([(field, code) for field, code in fields])
    return block.newbyteorder(">" if byteorder == "big" else "<")
