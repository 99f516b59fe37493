"""From Meta's Llama layout to transformers'."""

from __future__ import annotations

import re
from typing import Any

from loadstone._filesets.meta import PARAMS
from loadstone._models.model import Model
from loadstone._text import quoted
from loadstone._transforms.layouts.llama import (
    EMBEDDING,
    HEAD,
    PAIRED,
    Port,
    Settings,
    Sizes,
    in_halves,
    llama3_scaling,
)
from loadstone._transforms.layouts.meta_tokenizer import tokenizer_of

_UNDERSTOOD = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps"),
    *("multiple_of", "ffn_dim_multiplier", "hidden_dim", "max_batch_size", "max_seq_len"),
    *("rope_theta", "use_scaled_rope", "rope_scale_factor", "rope_scaling_factor"),
    *("model_parallel_size", "vision_max_num_chunks", "flash"),
}
_OFF = (None, False, -1)  # how params.json says that a feature is not there
_LLAMA_3_VOCABULARY = 128_256
# Llama 3.2's small models were trained with the factor 32, which their params.json does not say.
_LLAMA_3_2 = {(2048, 16, _LLAMA_3_VOCABULARY), (3072, 28, _LLAMA_3_VOCABULARY)}
_CODE_LLAMA_THETA = 1e6
_LLAMA2_THETA = 10_000


def to_transformers(model: Model) -> Model:
    settings = Settings(model.config or {}, model.label)
    for key, value in settings.values.items():
        if key not in _UNDERSTOOD and value not in _OFF:
            raise settings.unsupported(f"{quoted(key)} in its {PARAMS}")
    port = Port(model)
    sizes = _sizes(settings, port)
    _port_tensors(port, sizes)
    config = _config(settings, sizes)
    files, token_ids = tokenizer_of(model, sizes.vocabulary, config["max_position_embeddings"])
    frequencies = {name for name in model.tensors if re.search(r"(^|\.)rope\.freqs$", name)}
    ported = port.finish(config | token_ids, frequencies).with_assets({PARAMS: None, **files})
    return ported if files else ported.noting("The folder has no tokenizer, so none was written")


def _sizes(settings: Settings, port: Port) -> Sizes:
    width, heads = settings.count("dim"), settings.count("n_heads")
    head_size = settings.count("head_dim", width // heads)
    rows = port.get("tok_embeddings.weight").shape[0]
    stated = (
        settings.values.get("vocab_size") not in _OFF
    )  # Llama 1 and 2 leave it to the tokenizer
    sizes = Sizes(
        layers=settings.count("n_layers"),
        width=width,
        heads=heads,
        kv_heads=settings.count("n_kv_heads", heads),
        head_size=head_size,
        mlp_width=port.get("layers.0.feed_forward.w1.weight").shape[0],
        vocabulary=settings.count("vocab_size") if stated else rows,
    )
    sizes.require_heads(settings)
    return sizes


def _port_tensors(port: Port, sizes: Sizes) -> None:
    def move(old: str, new: str, *shape: int, rotates: bool = False) -> None:
        tensor = port.get(old, shape)
        if rotates:
            port.put(new, in_halves(tensor, sizes.head_size), (old,), PAIRED)
        else:
            port.put(new, tensor, (old,))

    width, mlp = sizes.width, sizes.mlp_width
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    in_layer = {
        "attention_norm": ("input_layernorm", (width,)),
        "attention.wq": ("self_attn.q_proj", (queries, width)),
        "attention.wk": ("self_attn.k_proj", (keys, width)),
        "attention.wv": ("self_attn.v_proj", (keys, width)),
        "attention.wo": ("self_attn.o_proj", (width, queries)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
        "feed_forward.w1": ("mlp.gate_proj", (mlp, width)),
        "feed_forward.w3": ("mlp.up_proj", (mlp, width)),
        "feed_forward.w2": ("mlp.down_proj", (width, mlp)),
    }
    move("tok_embeddings.weight", EMBEDDING, sizes.vocabulary, width)
    for layer in range(sizes.layers):
        for old, (new, shape) in in_layer.items():
            names = f"layers.{layer}.{old}.weight", f"model.layers.{layer}.{new}.weight"
            move(*names, *shape, rotates=old in ("attention.wq", "attention.wk"))
    move("norm.weight", "model.norm.weight", width)
    move("output.weight", HEAD, sizes.vocabulary, width)


def _config(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    theta = settings.number("rope_theta", 10_000)
    scaling = None
    # params.json does not record the context, so it is that of the release with these settings.
    if settings.values.get("use_scaled_rope"):
        is_small = (sizes.width, sizes.layers, sizes.vocabulary) in _LLAMA_3_2
        factor = settings.number("rope_scale_factor", 32 if is_small else 8)
        scaling, context = llama3_scaling(settings.number("rope_scaling_factor", factor)), 131_072
    elif theta == _CODE_LLAMA_THETA:
        context = 16_384
    else:
        context = 8192 if theta > _LLAMA2_THETA else 4096
    config = sizes.config(
        "llama",
        eps=settings.number("norm_eps", 1e-5),
        context=settings.count("max_seq_len", context),
        tied=False,
    )
    return config | {"rope_theta": theta, "rope_scaling": scaling}
