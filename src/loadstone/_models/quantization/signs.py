"""A quick look for signs of quantisation, so that other models never import the schemes."""

from __future__ import annotations

from collections.abc import Mapping

from loadstone._dtypes import DType
from loadstone._tensors.tensor import Tensor, dtype_of, node_of

# The members that hold floats. Any of them may be alone in a shard.
_ENDINGS = (
    *("scale", "scales", "scale_inv", "scale_2", "zero_point", "biases"),
    *("SCB", "absmax", "absmax1", "absmax2", "quant_map", "qmap1", "qmap2"),
)


def may_be_quantized(tensors: Mapping[str, Tensor]) -> bool:
    if any(name.endswith(_ENDINGS) for name in tensors):
        return True
    nodes = map(node_of, tensors.values())
    # bitsandbytes may label its column of packed bytes as floats.
    kinds = {(node.dtype, node.shape[1:] == (1,)) for node in nodes if node.shape}
    return any(is_column or _holds_codes(dtype) for dtype, is_column in kinds)


def is_narrow(tensor: Tensor | None) -> bool:
    """Whether the tensor is there, and could hold codes."""
    return tensor is not None and _holds_codes(dtype_of(tensor))


def _holds_codes(dtype: DType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize == 1)
