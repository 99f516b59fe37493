"""The cases that real trainers wrote, and writers of the same layouts at other sizes."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from support import assert_same

import loadstone

CASES = Path(__file__).parent / "data" / "ranks"
READABLE = sorted(path.parent.name for path in CASES.glob("*/expected.safetensors"))


def copy_case(name, tmp_path):
    return shutil.copytree(CASES / name / "input", tmp_path / name)


def expected(name):
    return loadstone.load(CASES / name / "expected.safetensors")


def assert_model(source, state):
    with loadstone.open(source) as checkpoint:
        assert sorted(checkpoint) == sorted(state)
        for name, values in state.items():
            assert_same(checkpoint[name].read(), values)


def save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def write_zero3(folder, state, ranks, *, per_group=2, **model_fields):
    """As DeepSpeed does with a small sub_group_size: several flat groups for one of names."""
    shares = []
    for tensor in state.values():
        padded = torch.cat([tensor.flatten(), torch.zeros(-tensor.numel() % ranks)])
        shares.append(padded.view(ranks, padded.numel() // ranks))
    model = {
        "module": {name: torch.zeros(0) for name in state},
        "param_shapes": [{name: tensor.shape for name, tensor in state.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    groups = [torch.cat(shares[at : at + per_group], 1) for at in range(0, len(shares), per_group)]
    for rank in range(ranks):
        flat = [group[rank].clone() for group in groups]
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": flat}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        save({"optimizer_state_dict": optimizer}, folder / f"{stem}_optim_states.pt")
        save(model | model_fields, folder / f"{stem}_model_states.pt")


def meta_state(params, mlp=24):
    width, vocabulary = params["dim"], params["vocab_size"]
    keys = width // params["n_heads"] * params.get("n_kv_heads", params["n_heads"])
    shapes = {
        "tok_embeddings": (vocabulary, width),
        "norm": (width,),
        "output": (vocabulary, width),
    }
    for layer in range(params["n_layers"]):
        in_layer = {
            **dict.fromkeys(("attention.wq", "attention.wo"), (width, width)),
            **dict.fromkeys(("attention.wk", "attention.wv"), (keys, width)),
            **dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), (mlp, width)),
            **dict.fromkeys(("attention_norm", "ffn_norm"), (width,)),
            "feed_forward.w2": (width, mlp),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    torch.manual_seed(0)
    return {f"{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}


def write_meta(folder, state, params, ranks, *, embedding_axis=0):
    def part(name, tensor, rank):
        if tensor.ndim == 1:
            return tensor
        if name.endswith(("wk.weight", "wv.weight")) and params.get("n_kv_heads", ranks) < ranks:
            heads = params["n_kv_heads"]
            return tensor.chunk(heads)[rank * heads // ranks]
        axis = embedding_axis if "embed" in name else name.endswith(("wo.weight", "w2.weight"))
        return tensor.chunk(ranks, int(axis))[rank]

    for rank in range(ranks):
        own = {name: part(name, tensor, rank).clone() for name, tensor in state.items()}
        save(own, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps(params))


MEGATRON_ARGS = {
    **{"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 12, "kv_channels": 8},
    **{"num_attention_heads": 4, "num_query_groups": 2, "group_query_attention": True},
    **{"normalization": "RMSNorm", "norm_epsilon": 1e-3, "swiglu": True},
    **{"position_embedding_type": "rope", "rotary_base": 50, "max_position_embeddings": 64},
    **{"vocab_size": 21, "padded_vocab_size": 24, "make_vocab_size_divisible_by": 4},
    **{"untie_embeddings_and_output_weights": True, "add_bias_linear": False},
}


def megatron_state(args):
    width, mlp, size = args["hidden_size"], args["ffn_hidden_size"], args["kv_channels"]
    heads = args["num_attention_heads"]
    fused = (heads + 2 * args["num_query_groups"]) * size
    in_layer = {
        "input_layernorm.weight": (width,),
        "self_attention.linear_qkv.weight": (fused, width),
        "self_attention.linear_proj.weight": (width, heads * size),
        "pre_mlp_layernorm.weight": (width,),
        "mlp.linear_fc1.weight": (2 * mlp, width),
        "mlp.linear_fc2.weight": (width, mlp),
    }
    if args["add_bias_linear"]:
        linears = {name: shape for name, shape in in_layer.items() if "linear" in name}
        in_layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in linears.items()}
    if args.get("add_qkv_bias"):
        in_layer["self_attention.linear_qkv.bias"] = (fused,)
    if args.get("qk_layernorm"):
        in_layer |= {f"self_attention.{role}_layernorm.weight": (size,) for role in "qk"}
    shapes = {"embedding.word_embeddings.weight": (args["padded_vocab_size"], width)}
    for layer in range(args["num_layers"]):
        shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    shapes["decoder.final_layernorm.weight"] = (width,)
    if args["untie_embeddings_and_output_weights"]:
        shapes["output_layer.weight"] = (args["padded_vocab_size"], width)
    torch.manual_seed(0)
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def _tensor_parallel_part(name, tensor, rank, width):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(width)[rank] for half in tensor.chunk(2)])
    if name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return tensor.chunk(width, 1)[rank].clone()
    if any(word in name for word in ("linear_qkv", "word_embeddings", "output_layer")):
        return tensor.chunk(width)[rank].clone()
    return tensor


def _pipeline_chunks(state, layers, count):
    chunks = [{} for _ in range(count)]
    for name, tensor in state.items():
        if name.startswith("decoder.layers."):
            _, _, number, rest = name.split(".", 3)
            chunk, local = divmod(int(number), layers // count)
            chunks[chunk][f"decoder.layers.{local}.{rest}"] = tensor
        else:
            chunks[0 if name.startswith("embedding") else -1][name] = tensor
    if count > 1:  # a tied embedding is copied to the last stage
        chunks[-1].setdefault("output_layer.weight", state["embedding.word_embeddings.weight"])
    return chunks


def write_megatron(folder, state, args, width, stages=1, virtual=1):
    sizes = {"tensor_model_parallel_size": width, "pipeline_model_parallel_size": stages}
    common = {"args": argparse.Namespace(**args | sizes), "checkpoint_version": 3.0, "iteration": 7}
    chunks = _pipeline_chunks(state, args["num_layers"], stages * virtual)
    for stage in range(stages):
        for rank in range(width):
            models = {
                f"model{lap if virtual > 1 else ''}": {
                    name: _tensor_parallel_part(name, tensor, rank, width)
                    for name, tensor in chunk.items()
                }
                for lap, chunk in enumerate(chunks[stage::stages])
            }
            name = f"mp_rank_{rank:02}" + (f"_{stage:03}" if stages > 1 else "")
            save(common | models, folder / name / "model_optim_rng.pt")
