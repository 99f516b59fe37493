"""The native loops behind `_codecs`, whose source is in `c/`.

The extension is optional. Without it, the NumPy forms in `_codecs` give the same bits.
"""

from __future__ import annotations

import os

__all__ = ["NUMPY", "available", "enabled", "in_use", "native", "use"]

NUMPY = "numpy"

try:
    from loadstone._kernels import _native as native
except ImportError:  # it was installed with no compiler
    native = None  # type: ignore[assignment]

_in_use = NUMPY


def available() -> tuple[str, ...]:
    """The vector widths that this install has on this processor, fastest first, then NumPy."""
    return (*(native.widths() if native else ()), NUMPY)


def use(width: str) -> None:
    """Have every thread run one of `available()`."""
    global _in_use
    if width != NUMPY:
        native.use(width)
    _in_use = width


def in_use() -> str:
    return _in_use


def enabled() -> bool:
    return _in_use != NUMPY


_wanted = os.environ.get("LOADSTONE_KERNELS", "").lower()
use(_wanted if _wanted in available() else available()[0])
