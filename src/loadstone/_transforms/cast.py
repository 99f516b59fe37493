"""Casting a model's weights, and leaving alone what is not a weight."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from loadstone._dtypes import DType
from loadstone._engine.computed import Elementwise
from loadstone._errors import UsageError
from loadstone._models.model import Model
from loadstone._models.quantization.signs import may_be_quantized
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import Tensor, derive, dtype_of, node_of

# bfloat16 cannot count past 256, and rounds a running power of 0.999 to 1.
_COUNTER = re.compile(
    r"(?:^|[./_])(?:steps?|count(?:er)?|iter(?:ation)?s?|epochs?|updates|seen|track(?:ed|er)"
    r"|averaged|pow(?:er)?|pow_acc|mu_product)(?:[._:]\d+)?$"
)
_TRAINING_STATE = re.compile(r"(?:^|[./_])(?:optim|opt_state|param_groups|scheduler|state\.\d)")


class RoundedOnce(Elementwise):
    """A result that is worked out in float32, so that a cast can take the place of its rounding."""

    __slots__ = ()

    def rounded_to(self, dtype: DType) -> RoundedOnce:
        raise NotImplementedError


def cast(model: Model, dtype: DType | None, renamed: Collection[str] = ()) -> Model:
    """What `dtype=` does: cast floats of 16 bits or more, except counters and quantised groups.

    `renamed` is what `keep_groups_whole` returned, since new names may hide what a tensor is.
    """
    if dtype is None:
        return model
    if dtype.kind != "f":
        raise UsageError(
            f"casting weights to {dtype.name} would destroy them. Name a floating dtype, such as "
            "bfloat16, or use Tensor.astype."
        )
    spared = {*never_cast(model), *renamed}
    floats = {
        name: tensor
        for name, tensor in model.tensors.items()
        if dtype_of(tensor) is not dtype and is_wide_float(dtype_of(tensor))
    }
    model = model.noting(
        "These are counters or parts of quantised weights, so they were not cast",
        [name for name in floats if name in spared],
    )
    return model.mapped({name: _cast(t, dtype) for name, t in floats.items() if name not in spared})


def _cast(tensor: Tensor, dtype: DType) -> Tensor:
    node = node_of(tensor)
    if isinstance(node, RoundedOnce):
        return derive(tensor, node.rounded_to(dtype))
    return tensor.astype(dtype)


def keep_groups_whole(before: Model, after: Model) -> set[str]:
    """Check what selecting, dropping, renaming and recipes have made of a model.

    Returns:
        The present names of its counters and of the parts of its quantised weights.

    Raises:
        MismatchError: Only some members of a quantised group were dropped, renamed or moved.
    """
    if before.tensors is after.tensors:
        return set()
    spared = never_cast(before)
    if not spared:
        return set()
    from loadstone._models.quantization.guard import descendants, require_whole
    from loadstone._models.quantization.members import members_of

    made = descendants(before, after)
    require_whole(members_of(before).groups, made, after)
    return {new for old in spared for new in made.get(old, ())}


def never_cast(source: Model | Mapping[str, Tensor]) -> Collection[str]:
    """The names of the counters, and of the parts of quantised weights."""
    tensors = source.tensors if isinstance(source, Model) else source
    if not may_be_quantized(tensors):
        return _counters(tensors)
    from loadstone._models.quantization.members import find_members, members_of

    members = members_of(source) if isinstance(source, Model) else find_members(tensors)
    return members.names() | _counters(tensors)


def rule_casts(tensor: Tensor, dtype: DType) -> bool:
    """Whether a recipe's `dtype` applies. It makes no float of an integer or a boolean."""
    return dtype.kind not in "fc" or dtype_of(tensor).kind in "fc"


def _counters(tensors: Mapping[str, Tensor]) -> set[str]:
    """Single numbers that count something, or that an optimizer or a schedule keeps."""
    return {
        name
        for name, tensor in tensors.items()
        if tensor.shape in ((), (1,))
        if _COUNTER.search(name.lower()) or (not tensor.ndim and _TRAINING_STATE.search(name))
    }
