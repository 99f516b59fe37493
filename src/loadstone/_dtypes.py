"""Element types by name and size, so that listing and copying never import ml_dtypes."""

from __future__ import annotations

from typing import Any

from loadstone._errors import FormatError, UsageError
from loadstone._lazy import cached_property
from loadstone._numpy import np
from loadstone._text import quoted, suggestion


class DType:
    """One element type. There is one instance for each name, so compare with `is`."""

    def __init__(self, name: str, itemsize: int, kind: str, *, builtin: bool) -> None:
        self.name = name
        self.itemsize = itemsize
        self.kind = kind  # as NumPy's: b, i, u, f or c
        self.builtin = builtin  # NumPy has it without ml_dtypes

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.builtin:
            return np.dtype(self.name)
        import ml_dtypes

        if not hasattr(ml_dtypes, self.name):
            raise FormatError(
                f"this ml_dtypes has no {self.name}. Run: pip install --upgrade ml_dtypes"
            )
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """The NumPy dtype in which the engine moves these values."""
        return np.dtype(self.name if self.builtin else f"u{self.itemsize}")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


def _table(kind: str, *, builtin: bool, **sizes: int) -> dict[str, DType]:
    return {name: DType(name, size, kind, builtin=builtin) for name, size in sizes.items()}


_SMALL_FLOATS = (
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
DTYPES = {
    **_table("b", builtin=True, bool=1),
    **_table("i", builtin=True, int8=1, int16=2, int32=4, int64=8),
    **_table("u", builtin=True, uint8=1, uint16=2, uint32=4, uint64=8),
    **_table("f", builtin=True, float16=2, float32=4, float64=8),
    **_table("c", builtin=True, complex64=8, complex128=16),
    **_table("f", builtin=False, bfloat16=2, **dict.fromkeys(_SMALL_FLOATS, 1)),
    **_table("c", builtin=False, complex32=4),
    **_table("i", builtin=False, int2=1, int4=1),
    **_table("u", builtin=False, uint2=1, uint4=1),
}
UINT8, FLOAT32 = DTYPES["uint8"], DTYPES["float32"]

# "float" and "int" are left out: NumPy and torch disagree on their widths.
_SPELLINGS = {
    "bf16": "bfloat16",
    # NumPy's codes count bytes. The bare "f8", "i8" and "i4" are left out: people mean bits too.
    **{
        f"{order}{d.kind}{d.itemsize}": d.name
        for order in "<=|"
        for d in DTYPES.values()
        if d.builtin
    },
    **{"f2": "float16", "f4": "float32", "i1": "int8", "u1": "uint8"},
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "long": "int64",
    **{f"{short}{bits}": f"float{bits}" for short in ("fp", "f") for bits in (16, 32, 64)},
    **{f"{short}_e4m3": "float8_e4m3fn" for short in ("fp8", "f8")},
    **{f"{short}_e5m2": "float8_e5m2" for short in ("fp8", "f8")},
}


def as_dtype(spelling: Any) -> DType:
    """The dtype that a name, or a NumPy or framework dtype, stands for."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, str):
        text = spelling
    else:
        try:
            text = np.dtype(spelling).name
        except (TypeError, ValueError):
            text = str(spelling)
    name = text.strip().lower().rpartition(".")[2]
    name = _SPELLINGS.get(name, name)
    if name == "float" and "." in text and not text.startswith(("np.", "numpy.")):
        name = "float32"
    if name not in DTYPES:
        hint = suggestion(name, DTYPES) or " Use a name such as float32, bfloat16 or int8."
        raise UsageError(f"{quoted(text)} is not a dtype that loadstone knows.{hint}")
    return DTYPES[name]
