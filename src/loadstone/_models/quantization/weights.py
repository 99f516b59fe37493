"""From a model's quantised groups to the weights that they stand for."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from loadstone._dtypes import DTYPES, DType
from loadstone._engine import views
from loadstone._engine.sweep import read_all
from loadstone._errors import DamagedError, FormatError
from loadstone._models.model import Model
from loadstone._models.quantization import bitsandbytes, others
from loadstone._models.quantization.groups import Group, Layer, Scheme
from loadstone._models.quantization.members import RUNTIME_SCALES
from loadstone._models.quantization.settings import Settings, read_settings
from loadstone._models.quantization.signs import is_narrow
from loadstone._models.quantization.table import SCHEMES, find_groups, scheme_named
from loadstone._numpy import Array
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted, some

_MODEL_DTYPES = ("bfloat16", "float16", "float32")
_HEADER_BYTES = 4096  # bitsandbytes' JSON, the longest, has under 200

_OF_A_LAYER = ("input", "output", "activation")
_WITH_RUNTIME_SCALES = ("compressed-tensors", "fp8", "modelopt")
# What is left with one of these in its name, in a quantised layer, changes what the layer computes.
_TELLTALES = ("scale", "zero", "quant", "_idx", "weight_")
# So do these, wherever they are: AWQ divides some activations by `scales`.
_ORPHAN = re.compile(
    r"weight_scale\w*|weight_global_scale|scales|biases|qweight|qzeros|g_idx|\w+_(blocks|scales)"
)

# transformers' Conv1D is a linear layer stored as [in, out].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
CONV1D_LAYERS = ("c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight")


def is_conv1d(model: Model, name: str) -> bool:
    """Whether a weight is one that GPT-2 and its kin store transposed."""
    return name.endswith(CONV1D_LAYERS) and (model.config or {}).get("model_type") in _CONV1D_MODELS


@dataclass
class Weights:
    """What dequantising a model comes to."""

    settings: Settings
    decoded: list[tuple[Group, Tensor]] = field(default_factory=list)
    runtime_scales: list[str] = field(default_factory=list)


def decode_weights(model: Model, *, shapes_only: bool = False) -> Weights:
    """Every quantised weight, lazily. Whatever is not understood is refused by name.

    With `shapes_only`, groups that look alike share the tensor of the first, which is quicker.
    """
    settings = read_settings(model)
    named = scheme_named(settings.method)
    if settings.method is not None and named is None:
        known = ", ".join(scheme.name for scheme in SCHEMES if scheme is not others.SCHEME)
        raise FormatError(
            settings.file,
            f"the model is quantised by {quoted(settings.method or 'a method with no name')}, "
            f"which cannot be dequantised. Use the library that wrote it. These can be: {known}.",
        )
    found = find_groups(model.tensors, settings.method)
    weights = Weights(settings)
    if not found and named is None and model.part_of is None:
        return weights
    groups = [group for _, group in found]
    members = {name for group in groups for name in group.members.values()}
    plain = [name for name in model.tensors if name not in members]
    dtype, headers = _model_dtype(model, plain), _read_headers(model, groups)
    alike: dict[Hashable, Tensor] = {}
    for scheme, group in found:
        header = headers.get(group.name)
        look = _look(model, group, header) if shapes_only and scheme.is_uniform else group.name
        if look not in alike:
            layer = Layer(group, model.tensors, settings, dtype, model.label, header, not alike)
            alike[look] = _decode(model, scheme, named, layer)
        weights.decoded.append((group, alike[look]))
    modules = {group.name.rpartition(".")[0] for group in groups}
    weights.runtime_scales = list(_runtime_scales(plain, modules, named))
    dropped = set(weights.runtime_scales)
    _refuse_strays(model, [name for name in plain if name not in dropped], modules, named)
    return weights


def _look(model: Model, group: Group, header: Array | None) -> Hashable:
    nodes = [node_of(model.tensors[name]) for name in group.members.values()]
    fields = [(node.dtype, node.shape) for node in nodes]
    described = None if header is None else header.tobytes()
    return *group.members, *fields, described, is_conv1d(model, group.name)


def _decode(model: Model, scheme: Scheme, named: Scheme | None, layer: Layer) -> Tensor:
    name, members = layer.group
    if named and scheme is not named and scheme is not others.SCHEME:
        raise FormatError(
            layer.settings.file,
            f"it says {named.name}, but {some(members.values())} are laid out as {scheme.name}. "
            "Check that the config belongs to these weights.",
        )
    if name in model.tensors and name not in members.values():
        raise DamagedError(
            model.label, f"{quoted(name)} is there both plain and quantised. Remove one of the two."
        )
    node, encoding = scheme.decode(layer)
    if scheme.is_linear and len(node.shape) == 2 and is_conv1d(model, name):
        node = views.transpose(node, (1, 0))
    return Tensor(node, encoding)


def _model_dtype(model: Model, plain: list[str]) -> DType:
    """What the config says, or else the dtype of the first matrix that is not quantised."""
    config = model.config or {}
    for part in config, config.get("text_config"):
        for key in "dtype", "torch_dtype":
            if isinstance(part, dict) and part.get(key) in _MODEL_DTYPES:
                return DTYPES[part[key]]
    dtypes = (dtype_of(model.tensors[name]) for name in plain if model.tensors[name].ndim > 1)
    return next((dtype for dtype in dtypes if dtype.name in _MODEL_DTYPES), DTYPES["bfloat16"])


def _read_headers(model: Model, groups: list[Group]) -> dict[str, Array]:
    """All in one sweep, so that neighbours share a read."""
    names = {group.name: group.members["header"] for group in groups if "header" in group.members}
    reads = [(name, node_of(model.tensors[name])) for name in names.values()]
    for name, node in reads:
        if node.nbytes > _HEADER_BYTES:
            raise DamagedError(
                model.label,
                f"{quoted(name)} has {node.nbytes:,} bytes, far too many for the description of a "
                "quantised weight. Get the model again.",
            )
    return dict(zip(names, read_all(reads), strict=True)) if reads else {}


def _runtime_scales(names: list[str], modules: set[str], named: Scheme | None) -> Iterator[str]:
    anywhere = named is not None and named.name in _WITH_RUNTIME_SCALES
    for name in names:
        if name.endswith(RUNTIME_SCALES):
            module, _, leaf = name.rpartition(".")
            of_layer = module in modules and any(part in leaf for part in _OF_A_LAYER)
            if of_layer or (anywhere and leaf in RUNTIME_SCALES):
                yield name


def _refuse_strays(model: Model, names: list[str], modules: set[str], named: Scheme | None) -> None:
    """Refuse what would otherwise stay quantised in a model that no longer says so."""
    expects_codes = named is not None or model.part_of is not None
    for name in names:
        module, _, leaf = name.rpartition(".")
        tensor = model.tensors[name]
        if leaf == "weight":
            is_column = named is bitsandbytes.SCHEME and tensor.shape[1:] == (
                1,
            )  # bytes labelled floats
            is_stray = expects_codes and tensor.ndim > 1 and (is_narrow(tensor) or is_column)
        elif module and module in modules:
            is_stray = any(part in leaf for part in _TELLTALES)
        else:
            is_stray = expects_codes and _ORPHAN.fullmatch(leaf) is not None
        if is_stray:
            raise FormatError(
                model.label,
                f"{quoted(name)} belongs to a quantised layer, but its companions are missing or "
                "of a kind that cannot be dequantised. Open the whole folder, not one shard, or "
                "use the library that wrote it.",
            )
