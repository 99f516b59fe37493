"""Casting a model's weights."""

from __future__ import annotations

from loadstone._dtypes import DType
from loadstone._errors import UsageError
from loadstone._models.model import Model
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import Tensor, dtype_of


def cast(model: Model, dtype: DType | None) -> Model:
    """What `dtype=` does."""
    if dtype is None:
        return model
    return model.mapped({name: cast_floats(t, dtype) for name, t in model.tensors.items()})


def cast_floats(tensor: Tensor, dtype: DType | None) -> Tensor:
    """What `dtype=` does to one tensor."""
    if dtype is None:
        return tensor
    if dtype.kind != "f":
        raise UsageError(
            f"casting weights to {dtype.name} would destroy them. Name a floating dtype, such as "
            "bfloat16, or use Tensor.astype."
        )
    return tensor.astype(dtype) if is_wide_float(dtype_of(tensor)) else tensor
