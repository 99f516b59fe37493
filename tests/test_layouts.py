"""transformers loads what layout="transformers" writes, and computes what the original did."""

import argparse
import base64
import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks_support import (
    CASES,
    MEGATRON_ARGS,
    megatron_state,
    meta_state,
    write_megatron,
    write_meta,
)
from torch.nn import functional

import loadstone
from loadstone import FormatError, MismatchError

transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6, 11, 0])
PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 12, "norm_eps": 1e-3}


def rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def frequencies(size, theta, factor=None):
    plain = theta ** -(torch.arange(0, size, 2) / size)
    if factor is None:
        return plain
    blend = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
    return plain * (blend + (1 - blend) / factor)


def rotate(x, speeds, interleaved):
    """`x` is (tokens, heads, size). Each pair of values turns as a complex number."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    angles = torch.arange(len(x))[:, None, None] * speeds
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attend(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    heads = (x.transpose(0, 1) for x in (q, k, v))
    return (
        functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
    )


def meta_logits(state, params):
    eps, size = params["norm_eps"], params["dim"] // params["n_heads"]
    speeds = frequencies(
        size, params.get("rope_theta", 1e4), 8 if "use_scaled_rope" in params else None
    )
    x = state["tok_embeddings.weight"][TOKENS]
    for layer in range(params["n_layers"]):
        w = {n.split(".")[-2]: t for n, t in state.items() if n.startswith(f"layers.{layer}.")}
        h = rms_norm(x, w["attention_norm"], eps)
        q, k, v = ((h @ w[name].T).view(len(x), -1, size) for name in ("wq", "wk", "wv"))
        x = x + attend(rotate(q, speeds, True), rotate(k, speeds, True), v) @ w["wo"].T
        h = rms_norm(x, w["ffn_norm"], eps)
        x = x + (functional.silu(h @ w["w1"].T) * (h @ w["w3"].T)) @ w["w2"].T
    return rms_norm(x, state["norm.weight"], eps) @ state["output.weight"].T


def megatron_layer(x, w, args):
    eps, size = args["norm_epsilon"], args["kv_channels"]
    speeds = frequencies(size, args["rotary_base"], args.get("rope_scaling_factor"))
    speeds /= args.get("rotary_seq_len_interpolation_factor", 1)

    def linear(h, name):
        return functional.linear(h, w[f"{name}.weight"], w.get(f"{name}.bias"))

    mixed = linear(rms_norm(x, w["input_layernorm.weight"], eps), "linear_qkv")
    mixed = mixed.view(len(x), args["num_query_groups"], -1, size)
    q, k, v = mixed[:, :, :-2].flatten(1, 2), mixed[:, :, -2], mixed[:, :, -1]
    if args.get("qk_layernorm"):
        q, k = rms_norm(q, w["q_layernorm.weight"], eps), rms_norm(k, w["k_layernorm.weight"], eps)
    q, k = (rotate(part, speeds, args.get("rotary_interleaved")) for part in (q, k))
    x = x + linear(attend(q, k, v), "linear_proj")
    gate, up = linear(rms_norm(x, w["pre_mlp_layernorm.weight"], eps), "linear_fc1").chunk(2, -1)
    return x + linear(functional.silu(gate) * up, "linear_fc2")


def megatron_logits(state, args):
    words = state["embedding.word_embeddings.weight"]
    x = words[TOKENS]
    for layer in range(args["num_layers"]):
        own = {n: t for n, t in state.items() if n.startswith(f"decoder.layers.{layer}.")}
        x = megatron_layer(x, {".".join(n.split(".")[-2:]): t for n, t in own.items()}, args)
    x = rms_norm(x, state["decoder.final_layernorm.weight"], args["norm_epsilon"])
    return (x @ state.get("output_layer.weight", words).T)[:, : args["vocab_size"]]


def assert_logits(source, target, logits, **options):
    loadstone.convert(source, target, layout="transformers", **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        target, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS[None]).logits[0], logits, atol=2e-4, rtol=1e-4)
    return model.config


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, {}), (2, {"n_kv_heads": 2, "rope_theta": 5e5, "use_scaled_rope": True})],
)
def test_meta(ranks, more, tmp_path, any_pieces):
    params = PARAMS | more
    state = meta_state(params)
    write_meta(tmp_path / "in", state | {"rope.freqs": torch.ones(4)}, params, ranks)
    assert_logits(tmp_path / "in", tmp_path / "out", meta_logits(state, params))
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


def test_the_case_from_metas_own_code(tmp_path):
    source = CASES / "meta-llama3" / "input"
    state = loadstone.load(source.with_name("expected.safetensors"), "torch", dtype="float32")
    logits = meta_logits(state, json.loads((source / "params.json").read_text()))
    assert_logits(source, tmp_path, logits, dtype="float32")


def test_a_tiktoken_file_becomes_a_tokenizer(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [b"ll", b"he", b"hell", b" \xc3"]
    params = PARAMS | {"vocab_size": len(tokens) + 256}
    write_meta(tmp_path, meta_state(params), params, 1)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    loadstone.convert(tmp_path, tmp_path / "out", layout="transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer("hello é<|eot_id|>").input_ids == [260, 258, ord("o"), 259, 0xA9, 269]
    assert loadstone.open(tmp_path / "out").config["eos_token_id"] == [261, 268, 269]


@pytest.mark.parametrize(
    ("more", "model_type"),
    [
        ({}, "llama"),
        ({"untie_embeddings_and_output_weights": False, "add_bias_linear": True}, "llama"),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32, "rotary_base": 10**6}, "llama"),
        ({"add_qkv_bias": True, "rotary_seq_len_interpolation_factor": 4}, "qwen2"),
        ({"qk_layernorm": True, "rotary_interleaved": True}, "qwen3"),
    ],
)
def test_megatron_ranks(more, model_type, tmp_path):
    args = MEGATRON_ARGS | more
    state = megatron_state(args)
    write_megatron(tmp_path / "in", state, args, 2, 2)
    config = assert_logits(tmp_path / "in", tmp_path / "out", megatron_logits(state, args))
    assert (config.model_type, config.vocab_size) == (model_type, 21)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatron_distributed(tmp_path, any_pieces):
    state = megatron_state(MEGATRON_ARGS)
    saved = {name: tensor for name, tensor in state.items() if ".layers." not in name}
    for first in [name for name in state if ".layers.0." in name]:
        name = first.replace(".0.", ".")
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        saved[name] = torch.stack([state[first.replace(".0.", f".{n}.")] for n in range(4)])
    saved["optimizer.state.exp_avg.output_layer.weight"] = torch.ones(3)
    dcp.save(saved, checkpoint_id=tmp_path / "in", no_dist=True)
    common = {"args": argparse.Namespace(**MEGATRON_ARGS), "checkpoint_version": 3.0}
    torch.save(common, tmp_path / "in" / "common.pt")
    (tmp_path / "in" / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert_logits(tmp_path / "in", tmp_path / "out", megatron_logits(state, MEGATRON_ARGS))


@pytest.mark.parametrize(
    "change",
    [
        {"rotary_percent": 0.5},
        {"normalization": "LayerNorm"},
        {"apply_layernorm_1p": True},
        {"window_size": (4, 0)},
        {"position_embedding_type": "none"},
        {"swiglu": False},
    ],
)
def test_megatron_arguments_that_change_the_model_are_refused(change, tmp_path):
    write_megatron(tmp_path / "in", megatron_state(MEGATRON_ARGS), MEGATRON_ARGS | change, 1)
    with pytest.raises(FormatError, match=next(iter(change))):
        loadstone.convert(tmp_path / "in", tmp_path / "out", layout="transformers")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", ["megatron-dist", "megatron-mprank"])
def test_learned_positions_are_refused(case, tmp_path):
    with pytest.raises(FormatError, match="learned position embeddings"):
        loadstone.convert(CASES / case / "input", tmp_path / "out", layout="transformers")


@pytest.mark.parametrize(
    ("params", "tensors", "error", "words"),
    [
        ({"use_qk_norm": True}, {}, FormatError, "use_qk_norm"),
        ({"n_layers": 3}, {}, MismatchError, r"needs 'layers\.2"),
        ({"n_kv_heads": 2}, {}, MismatchError, "wk.weight' has the shape"),
        ({}, {"output.bias": torch.ones(12)}, MismatchError, "no place for 'output.bias'"),
    ],
)
def test_what_meta_models_may_not_have(params, tensors, error, words, tmp_path):
    write_meta(tmp_path / "in", meta_state(PARAMS) | tensors, PARAMS | params, 1)
    with pytest.raises(error, match=words):
        loadstone.convert(tmp_path / "in", tmp_path / "out", layout="transformers")


def test_other_layouts(tmp_path):
    loadstone.convert(CASES / "meta-llama3" / "input", tmp_path / "a", layout="transformers")
    loadstone.convert(tmp_path / "a", tmp_path / "b", layout="transformers")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    with pytest.raises(ValueError, match="'meta' is not a layout"):
        loadstone.convert(tmp_path / "a", tmp_path / "c", layout="meta")
    with pytest.raises(FormatError, match=r"no config\.json"):
        loadstone.convert(CASES / "orbax-plain" / "input", tmp_path / "c", layout="transformers")
