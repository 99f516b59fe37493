"""Which tensors of a model belong to quantised layers, with or without a config to say so."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from loadstone._collector import no_collections
from loadstone._models.model import Model
from loadstone._models.quantization.groups import Group, Tensors
from loadstone._models.quantization.settings import method_of
from loadstone._models.quantization.signs import is_narrow, may_be_quantized
from loadstone._models.quantization.table import ENDINGS, find_groups, scheme_named

# These quantise activations and the attention cache as the model runs. No weight depends on them.
RUNTIME_SCALES = tuple(
    f"{what}_{field}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for field in ("scale", "zero_point", "global_scale", "scale_ub")
)
# Companions that are known by name, even where their weight is in another shard.
_COMPANIONS = ("weight_scale", "weight_scale_2", "weight_global_scale", "weight_zero_point")
_LIKELY_COMPANIONS = ("scales", "biases", "scale")
# The tables and scales of bitsandbytes' 8-bit optimizers.
_OPTIMIZER_COMPANIONS = (".qmap1", ".qmap2", ".absmax1", ".absmax2")
_SUSPECTS = tuple({*ENDINGS, *_COMPANIONS, *_LIKELY_COMPANIONS, *_OPTIMIZER_COMPANIONS})


@dataclass(frozen=True)
class Members:
    groups: list[Group]
    loose: set[str]
    """Scales and packed values outside any group that is here."""

    def names(self) -> set[str]:
        return self.loose | {name for group in self.groups for name in group.members.values()}


_found: WeakKeyDictionary[Model, Members] = WeakKeyDictionary()  # a job asks several times


def members_of(model: Model) -> Members:
    """The config is read only if the tensors give cause, and may be missing or broken."""
    if model not in _found:
        members = Members([], set())
        if may_be_quantized(model.tensors):
            is_part = model.part_of is not None
            members = find_members(model.tensors, method_of(model), is_part=is_part)
        _found[model] = members
    return _found[model]


def find_members(tensors: Tensors, method: str | None = None, *, is_part: bool = False) -> Members:
    """`method` is the config's, and `is_part` says that the tensors are one shard of several."""
    with no_collections():
        groups = [group for _, group in find_groups(tensors, method)]
    is_quantized = bool(groups) or method is not None
    loose = set()
    grouped = {name for group in groups for name in group.members.values()}
    for name in tensors.keys() - grouped:
        if name.endswith(_SUSPECTS) or (is_quantized and name.endswith(RUNTIME_SCALES)):
            if _is_companion(name, tensors, is_quantized, is_part):
                loose.add(name)
        elif tensors[name].shape[1:] == (1,) and name.endswith("weight"):
            # bitsandbytes may label its column of packed bytes as floats.
            if method == "bitsandbytes" or (is_part and method is None):
                loose.add(name)
    if method is not None and scheme_named(method) is None:
        loose |= _beside_codes(tensors)
    return Members(groups, loose)


def _is_companion(name: str, tensors: Tensors, is_quantized: bool, is_part: bool) -> bool:
    if name.endswith(_OPTIMIZER_COMPANIONS) or (is_quantized and name.endswith(RUNTIME_SCALES)):
        return True
    if name.endswith("scale") and is_narrow(tensors.get(f"{name.removesuffix('scale')}zero_point")):
        return True  # as torch and ONNX pair them
    module, dot, leaf = name.rpartition(".")
    if f"{module}{dot}weight" in tensors and not is_narrow(tensors[f"{module}{dot}weight"]):
        return False
    if leaf == "scale":  # many a norm has one
        return is_quantized and is_part
    return leaf in _COMPANIONS or (leaf in _LIKELY_COMPANIONS and (is_quantized or is_part))


def _beside_codes(tensors: Tensors) -> set[str]:
    """For a scheme that is not known: all but the bias of each layer that has codes."""
    packed = {name.rpartition(".")[0] for name, t in tensors.items() if is_narrow(t) and t.ndim}
    parts = ((name, *name.rpartition(".")) for name in tensors)
    return {name for name, module, _, leaf in parts if module in packed and leaf != "bias"}
