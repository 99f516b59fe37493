"""The C extension. `_codecs` documents what each function does.

Buffers are C-contiguous. One of the wrong length raises ValueError before any is touched.
"""

from typing import Any, TypeAlias

_Buffer: TypeAlias = Any
_Floats: TypeAlias = tuple[_Buffer, int]  # with ggml's number for float32, float16 or bfloat16
_Losses: TypeAlias = tuple[int, int, int]
_Summary: TypeAlias = tuple[int, int, int, float, float, float, float]
_Task: TypeAlias = tuple[_Floats, float, float, int, _Buffer | None, float]

def widths() -> tuple[str, ...]: ...
def use(width: str, /) -> None: ...
def cast(out: _Floats, values: _Floats, /) -> _Losses: ...
def weighted_sum(
    out: _Floats, terms: tuple[tuple[_Floats, float], ...], divisor: float, /
) -> _Losses: ...
def add_tasks(
    out: _Floats,
    base: _Floats,
    tasks: tuple[_Task, ...],
    elect: bool,
    normalize: bool,
    scale: float,
    /,
) -> _Losses: ...
def count_magnitudes(
    counts: _Buffer, values: _Floats, base: _Floats | None, prefix: int, /
) -> None: ...
def unpack(out: _Buffer, packed: _Buffer, rows: int, bits: int, high_first: bool, /) -> None: ...
def dequantize(
    out: _Floats,
    packed: _Buffer,
    rows: int,
    bits: int,
    high_first: bool,
    table: _Buffer | None,
    zeros: _Buffer | None,
    scales: _Buffer,
    biases: _Buffer | None,
    group_of: _Buffer | None,
    group_size: int,
    factor: float,
    product_type: int,
    /,
) -> _Losses: ...
def products(a: _Floats, b: _Floats, base: _Floats | None, /) -> tuple[float, float, float]: ...
def summarize(values: _Floats, centre: float, /) -> _Summary: ...
def compare(
    a: _Floats, b: _Floats, rtol: float, atol: float, /
) -> tuple[int, int, int, float, float, float, float, float, float]: ...
def count_patterns(counts: _Buffer, values: _Buffer, wide: bool, /) -> None: ...
def add_counts(counts: _Buffer, more: _Buffer, /) -> None: ...
def summarize_counts(counts: _Buffer, type_id: int, centre: float, /) -> _Summary: ...
def bin_counts(
    out: _Buffer, counts: _Buffer, type_id: int, least: float, most: float, /
) -> None: ...
def count_bins(counts: _Buffer, values: _Floats, least: float, most: float, /) -> None: ...
def decode(out: _Floats, blocks: _Buffer, type_id: int, /) -> _Losses: ...
def encode(blocks: _Buffer, values: _Floats, type_id: int, /) -> bool: ...
