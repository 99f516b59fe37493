"""Tiny Llama folders to merge, with the same values on every machine, and the merges to make."""

import json

import numpy as np
import safetensors.numpy

LAYERS, HIDDEN, INNER = 4, 8, 12
WORDS = ["<unk>", "<s>", "</s>", *"abcdefghijklm"]
_LAYER = {
    **{f"self_attn.{letter}_proj": (HIDDEN, HIDDEN) for letter in "qkvo"},
    **{f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
    **{f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")},
}


def weights(seed, rows=16, tied=False):
    """Seed 0 is the base. The others share a change, and add one of their own."""
    shapes = {f"model.layers.{n}.{k}.weight": s for n in range(LAYERS) for k, s in _LAYER.items()}
    shapes |= {"model.norm.weight": (HIDDEN,), "model.embed_tokens.weight": (rows, HIDDEN)}
    if not tied:
        shapes["lm_head.weight"] = rows, HIDDEN
    base, common, own = (np.random.RandomState(n) for n in (100, 101, seed))
    return {
        name: (
            base.randn(*shape) + bool(seed) * (common.randn(*shape) + own.randn(*shape)) / 4
        ).astype("f4")
        for name, shape in shapes.items()
    }


def write_model(folder, seed, words=WORDS, tied=False, **settings):
    folder.mkdir()
    state = weights(seed, len(words), tied)
    safetensors.numpy.save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(words),
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "tie_word_embeddings": tied,
        "eos_token_id": words.index("</s>"),
    }
    vocabulary = {word: number for number, word in enumerate(words)}
    files = {
        "config.json": config | settings,
        "tokenizer.json": {
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))


def write_models(folder):
    for seed, name in enumerate(["base", "a", "b", "c"]):
        write_model(folder / name, seed)
    write_model(folder / "tied", 4, tied=True)
    write_model(folder / "wordy", 5, ["x", *WORDS[:-2], "y", "z"])


def _models(**parameters):
    return [{"model": name, "parameters": own} for name, own in parameters.items()]


def _slice(*sources, **others):
    return {"sources": [{"model": m, "layer_range": [a, b]} for m, a, b in sources], **others}


def _merge(method, models, base=None, **others):
    inputs = {"slices" if "sources" in models[0] else "models": models}
    return {"merge_method": method, **inputs, **({"base_model": base} if base else {}), **others}


_PAIR = _models(a={"weight": 1}, b={"weight": 3})
_BY_KIND = [
    {"filter": "self_attn", "value": [0, 0.5, 0.3, 0.7, 1]},
    {"filter": "mlp", "value": [1, 0.2]},
    {"value": 0.4},
]
_TRIMMED = _models(
    a={"weight": 1, "density": [1, 0.7, 0.1]},
    b={"weight": [0, 0.3, 0.7, 1], "density": 0.5},
    c={"weight": [{"filter": "mlp", "value": 0.5}, {"value": -0.2}], "density": 0.33},
)
_ALL = _models(a={}, b={}, c={})
_ROWS = {"nuslerp_flatten": False}
MERGES = {
    "linear": _merge("linear", _PAIR),
    "linear-sum": _merge("linear", _PAIR, parameters={"normalize": False}),
    "linear-bfloat16": _merge("linear", _PAIR, dtype="bfloat16"),
    "linear-out-dtype": _merge("linear", _PAIR, dtype="float32", out_dtype="float16"),
    "linear-tied": _merge("linear", _models(a={"weight": 1}, tied={"weight": 2}), "a"),
    "slerp": _merge("slerp", _models(a={}, b={}), "b", parameters={"t": _BY_KIND}),
    "slerp-slices": _merge(
        "slerp",
        [
            _slice(("a", 0, 3), ("b", 1, 4)),
            _slice(("a", 3, 4), ("c", 0, 1), base_model="c", parameters={"t": [0.1, 0.8]}),
        ],
        "a",
        parameters={"t": _BY_KIND},
    ),
    "nuslerp": _merge("nuslerp", _PAIR),
    "nuslerp-base": _merge("nuslerp", _PAIR, "base"),
    "nuslerp-rows": _merge("nuslerp", _PAIR, "base", parameters=_ROWS),
    "nuslerp-columns": _merge("nuslerp", _PAIR, parameters=_ROWS | {"nuslerp_row_wise": True}),
    "task-arithmetic": _merge("task_arithmetic", _PAIR, "base", parameters={"lambda": 0.5}),
    "ties": _merge("ties", _TRIMMED, "base", parameters={"int8_mask": True}),
    "ties-rescaled": _merge(
        "ties", _TRIMMED, "base", parameters={"normalize": False, "rescale": True, "lambda": 1.2}
    ),
    "dare-ties-dense": _merge("dare_ties", _PAIR, "base"),
    "dare-linear-dense": _merge("dare_linear", _PAIR, "base", parameters={"normalize": True}),
    "model-stock": _merge("model_stock", _ALL, "base"),
    "model-stock-rows": _merge("model_stock", _ALL, "base", parameters={"filter_wise": True}),
    "passthrough": _merge(
        "passthrough",
        [
            _slice(("a", 0, 3)),
            _slice(("a", 1, 2)),
            _slice(("b", 2, 4), parameters={"scale": [{"filter": "o_proj", "value": 0.5}]}),
        ],
    ),
    "tokenizer-of-base": _merge(
        "ties", _models(a={"weight": 1}, wordy={"weight": 1}), "base", tokenizer_source="base"
    ),
    "tokenizer-of-one": _merge(
        "linear", _models(a={"weight": 1}, wordy={"weight": 2}), tokenizer={"source": "wordy"}
    ),
}
