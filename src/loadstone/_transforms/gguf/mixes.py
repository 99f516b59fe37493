"""Which type each tensor gets in a quantised file, as llama-quantize chooses it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from loadstone._codecs.ggml.types import BLOCK_TYPES
from loadstone._engine.boxes import Shape
from loadstone._errors import UsageError
from loadstone._formats.gguf.metadata import ARCHITECTURE
from loadstone._models.architectures.tensors import EMBEDDING, HEAD
from loadstone._text import quoted


class Mix(NamedTuple):
    name: str
    file_type: int
    usual: str
    """The type of most tensors."""
    favours_layers: bool = False
    """Whether some layers get Q6_K for their values and down projections."""


MIXES = {
    mix.name: mix
    for mix in (
        Mix("Q8_0", 7, "Q8_0"),
        Mix("Q4_0", 2, "Q4_0"),
        Mix("Q4_K_M", 15, "Q4_K", favours_layers=True),
        Mix("Q5_K_M", 17, "Q5_K", favours_layers=True),
        Mix("Q6_K", 18, "Q6_K"),
    )
}
# For rows that blocks of 256 do not divide: blocks of 32, with at least as many bits.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Matrices that are small and sensitive, or that llama.cpp uses in ways that take no blocks.
_KEPT_WIDE = re.compile(
    r"_norm\.weight|ffn_gate_inp\.|ffn_gate_tid2eid|position_embd|^token_types\.|altup|laurel"
    r"|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.|conv_dw|^a\.conv1d\.|attn_rel_b\."
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\.|sam\.(pos_embd|neck\.|net_)"
    r"|\.rel_pos|\.patch_embd|\.patch_merger"
)
_VALUES = "attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight"
_EMBEDDINGS = EMBEDDING, "per_layer_token_embd.weight"
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
_MIXTRAL_EXPERTS, _LAYERS_OF_70B = 8, 80


def parse_mix(name: str) -> Mix:
    if not isinstance(name, str) or name.upper() not in MIXES:
        raise UsageError(
            f"{quoted(str(name))} is not a type that loadstone quantises to. Use one of "
            f"{', '.join(MIXES)}; for 16 or 32 bits, use --dtype."
        )
    return MIXES[name.upper()]


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether the tensor takes the file's type. llama.cpp needs the others in float32."""
    has_rows = any(size != 1 for size in shape[:-1])
    return has_rows and name.endswith("weight") and not _KEPT_WIDE.search(name)


def fitting(wanted: str, row: int) -> str:
    """That type or, if its blocks do not divide a row of this length, the one in its place."""
    choices = wanted, _FALLBACKS.get(wanted, wanted)
    return next((name for name in choices if row % BLOCK_TYPES[name].values == 0), "float16")


def wanted_types(
    mix: Mix, shapes: Mapping[str, Shape], metadata: Mapping[str, Any]
) -> dict[str, str]:
    """For each matrix, before any fallback."""
    model = _Traits.of(metadata)
    matrices = [name for name, shape in shapes.items() if is_matrix(name, shape)]
    matrices.sort(key=lambda name: (_layer(name), name))
    types = dict.fromkeys(matrices, mix.usual)
    for name in matrices:
        if name == HEAD or (name in _EMBEDDINGS and HEAD not in shapes):
            fits = shapes[name][-1] % BLOCK_TYPES[mix.usual].values == 0
            types[name] = "Q6_K" if fits and mix.usual != "Q8_0" else "Q8_0"
        elif model.experts == _MIXTRAL_EXPERTS and name.endswith("attn_k.weight"):
            types[name] = "Q8_0"
        elif model.experts == _MIXTRAL_EXPERTS and name.endswith("attn_output.weight"):
            types[name] = "Q5_K" if mix.usual == "Q4_K" else mix.usual

    values = [name for name in matrices if name.endswith(_VALUES)]
    for place, name in enumerate(values):
        if model.experts == _MIXTRAL_EXPERTS:
            types[name] = "Q8_0"
        elif mix.favours_layers and _is_favoured(place, len(values)):
            types[name] = "Q6_K"
        elif model.is_70b and mix.usual == "Q4_K":
            types[name] = "Q5_K"

    downs = [name for name in matrices if "ffn_down" in name]
    for place, name in enumerate(downs):
        layer = _layer(name) if model.experts > 1 else place
        if mix.favours_layers and _is_favoured(layer, model.layers or len(downs)):
            types[name] = "Q6_K"
    return types


class _Traits(NamedTuple):
    layers: int
    experts: int
    is_70b: bool
    """Such a model shares each value among eight heads, so more bits for them cost little."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> _Traits:
        architecture = metadata.get(ARCHITECTURE)

        def count(key: str) -> int:
            value = metadata.get(f"{architecture}.{key}")
            return value if type(value) is int else 0

        layers, heads = count("block_count"), count("attention.head_count")
        shares_values = count("attention.head_count_kv") not in (0, heads)
        is_family = architecture == "qwen2" or (architecture == "llama" and shares_values)
        return cls(layers, count("expert_count"), is_family and layers == _LAYERS_OF_70B)


def _layer(name: str) -> int:
    match = _LAYER.match(name)
    return int(match[1]) if match else -1


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and last eighths of the layers, and every third between."""
    eighth = layers // 8
    return layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
