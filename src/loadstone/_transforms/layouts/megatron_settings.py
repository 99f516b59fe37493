"""Which of Megatron's arguments change what a model computes, and what they become in a config."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from loadstone._text import quoted
from loadstone._transforms.layouts.llama import Settings, llama3_scaling

_OFF = (None, False)
_OTHER_DEFAULTS = {"normalization": "LayerNorm", "swiglu": False}
# The values that a Llama-style model has. Args that lack a key have its first, or the above.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("rope",),
    "normalization": ("RMSNorm",),
    "swiglu": (True,),
    "rotary_percent": (1.0, None),
    "softmax_type": ("vanilla", None),
    "rope_type": (None, "rope"),
    **dict.fromkeys(
        (
            *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "qk_l2_norm"),
            *("apply_residual_connection_post_layernorm", "window_size", "no_rope_freq"),
            *("softmax_scale", "attention_output_gate", "multi_latent_attention", "use_mup"),
            *("experimental_attention_variant", "num_experts", "num_moe_experts"),
            *("squared_relu", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
            *("mtp_num_layers", "hybrid_override_pattern", "heterogeneous_layers_config_path"),
            *("mrope_section", "retro_add_retriever", "decoder_num_layers"),
        ),
        _OFF,
    ),
}
_FIRST_USUAL_QKV_ORDER = 2


def require_llama_style(settings: Settings, names: Collection[str]) -> None:
    values = settings.values
    if not values:
        raise settings.unsupported("no args in its common.pt to tell what the model is")
    if any("position_embeddings" in name for name in names):
        raise settings.unsupported("learned position embeddings")
    if values.get("use_rotary_position_embeddings"):  # the older spelling, which wins
        values = {**values, "position_embedding_type": "rope"}
    for key, allowed in _REQUIRED.items():
        value = values.get(key, _OTHER_DEFAULTS.get(key, allowed[0]))
        if value not in allowed:
            raise settings.unsupported(f"the argument {key}={quoted(str(value), 40)}")
    version = values.get("checkpoint_version")
    if type(version) not in (int, float) or not version or version < _FIRST_USUAL_QKV_ORDER:
        raise settings.unsupported(f"the checkpoint_version {quoted(str(version), 40)}")


def rope_config(settings: Settings) -> dict[str, Any]:
    values = settings.values
    scalings = []
    if values.get("use_rope_scaling"):
        scalings.append(llama3_scaling(settings.number("rope_scaling_factor", 8)))
    if (factor := settings.number("rotary_seq_len_interpolation_factor", 1)) != 1:
        scalings.append({"rope_type": "linear", "factor": factor})
    if len(scalings) > 1:
        raise settings.unsupported("both use_rope_scaling and rotary_seq_len_interpolation_factor")
    theta = settings.number("rotary_base", 10_000)
    return {"rope_theta": theta, "rope_scaling": scalings[0] if scalings else None}


def unpadded_vocabulary(settings: Settings, rows: int) -> int:
    """All the rows, unless the args tell how many of them are padding."""
    values = settings.values
    if not values.get("vocab_size"):
        return rows
    size = settings.count("vocab_size")
    if values.get("vocab_extra_ids"):
        size += settings.count("vocab_extra_ids")
    if values.get("tokenizer_type") == "NullTokenizer":
        size += 1  # its end-of-document token comes after the rest
    # Most tokenizers ignore --vocab-size, so it counts only where it explains the padding.
    step = settings.count("make_vocab_size_divisible_by", 128)
    step *= settings.count("tensor_model_parallel_size", 1)
    return size if rows - step < size <= rows else rows
