"""From a model folder to GGUF and back. test_llama_cpp.py holds the files to llama.cpp itself."""

import json
import shutil
from concurrent.futures import ProcessPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_models import CASES, LLAMA3, TEXTS, edit_json, logits, make_model, read_gguf
from safetensors.torch import load_file, save_file
from support import assert_same, run_cli

import loadstone

TOKENS = list(range(3, 43))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def model(originals, tmp_path):
    """Gives a copy of a case, to change at will."""

    def copy(case):
        if not (originals / case).exists():
            make_model(originals / case, case)
        return shutil.copytree(originals / case, tmp_path / "model")

    return copy


def edit_weights(folder, change):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    save_file(change(weights) or weights, folder / "model.safetensors")


def there_and_back(folder, **options):
    path, back = folder.parent / "a.gguf", folder.parent / "back"
    loadstone.convert(folder, path, **options)
    loadstone.convert(path, f"{back}/", layout="transformers")
    return path, back


@pytest.mark.parametrize("case", CASES)
def test_the_way_back_gives_the_same_model(model, case):
    folder = model(case)
    path, back = there_and_back(folder)
    assert loadstone.diff(folder, back).equal
    assert loadstone.diff(folder, path).equal and loadstone.diff(path, folder).equal
    torch.testing.assert_close(logits(back, TOKENS), logits(folder, TOKENS), rtol=0, atol=1e-5)

    original, returned = map(transformers.AutoTokenizer.from_pretrained, (folder, back))
    for text in [*TEXTS, "a<tool><|im_end|>"]:
        assert returned.encode(text, add_special_tokens=False) == original.encode(
            text, add_special_tokens=False
        )
    assert returned.encode("a")[0] == original.encode("a")[0]
    assert (returned.eos_token, returned.chat_template) == (
        original.eos_token,
        original.chat_template,
    )


@pytest.mark.parametrize(
    "scaling",
    [
        {"factor": 32.0, "original_max_position_embeddings": 8192},
        {"factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 30.0},
        {"low_freq_factor": 1.5, "high_freq_factor": 2.0, "original_max_position_embeddings": 100},
        {"low_freq_factor": 1.0, "high_freq_factor": 1.1, "original_max_position_embeddings": 48},
    ],
)
def test_rope_scaling_is_recovered_from_its_tensor(model, scaling):
    folder = model("llama3")
    edit_json(folder / "config.json", rope_parameters={**LLAMA3, "rope_theta": 5e5, **scaling})
    _, back = there_and_back(folder)
    torch.testing.assert_close(logits(back, TOKENS), logits(folder, TOKENS), rtol=0, atol=1e-3)


def test_queries_are_interleaved_and_norms_are_float32(model, any_pieces):
    folder = model("mistral")
    weights = load_file(folder / "model.safetensors")
    loadstone.convert(folder, folder / "a.gguf", include=["*"])
    written = loadstone.load(folder / "a.gguf")
    heads = weights["model.layers.1.self_attn.k_proj.weight"].reshape(2, 32, 64)
    pairs = torch.stack([heads[:, :16], heads[:, 16:]], dim=2)
    assert_same(written["blk.1.attn_k.weight"], pairs.reshape(64, 64))
    assert_same(written["output_norm.weight"], weights["model.norm.weight"].float())


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stacked_already(model, tmp_path, case):
    stacked = make_model(tmp_path / "stacked", case, saving={"save_original_format": False})
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    loadstone.convert(model(case), tmp_path / "a.gguf")
    loadstone.convert(stacked, tmp_path / "b.gguf")
    assert read_gguf(tmp_path / "a.gguf")[1] == read_gguf(tmp_path / "b.gguf")[1]
    assert loadstone.diff(stacked, tmp_path / "a.gguf").equal


def test_names_without_their_prefix_and_buffers_are_understood(model, tmp_path):
    folder = model("gpt2")
    loadstone.convert(folder, tmp_path / "a.gguf")
    edit_weights(folder, lambda w: {n.removeprefix("transformer."): t for n, t in w.items()})
    edit_weights(folder, lambda w: w.update({"h.0.attn.bias": torch.ones(1, 1, 4, 4)}))
    report = loadstone.convert(folder, tmp_path / "b.gguf")
    assert report.left_out == ("h.0.attn.bias",)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert loadstone.diff(folder, tmp_path / "b.gguf").equal


def test_a_head_is_stored_only_if_it_is_a_tensor_of_its_own(model, tmp_path):
    folder, embedding = model("qwen3"), "model.embed_tokens.weight"
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for head, is_stored in ((weights[embedding], False), (weights[embedding] + 1, True)):
        torch.save({**weights, "lm_head.weight": head}, folder / "pytorch_model.bin")
        report = loadstone.convert(folder, tmp_path / "a.gguf")
        assert ("output.weight" in report.written) == is_stored
        assert loadstone.diff(folder, tmp_path / "a.gguf").equal


def test_an_adapter_is_merged_and_quantised_in_one_pass(model, tmp_path):
    import peft

    folder = model("llama3")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tuned = peft.get_peft_model(base, config)
    tuned.save_pretrained(tmp_path / "adapter")
    arguments = "--lora", tmp_path / "adapter", "--quantize", "q4_k_m"
    assert run_cli("convert", folder, tmp_path / "a.gguf", *arguments).exit_code == 0
    tuned.merge_and_unload().save_pretrained(folder)
    loadstone.convert(folder, tmp_path / "b.gguf", quantize="Q4_K_M")
    assert read_gguf(tmp_path / "a.gguf")[1] == read_gguf(tmp_path / "b.gguf")[1]
    with pytest.raises(loadstone.FormatError, match=r"adapter.*--lora"):
        loadstone.convert(tmp_path / "adapter", tmp_path / "c.gguf")


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0"])
def test_blocks_equal_the_gguf_packages_and_diff_shows_their_error(model, tmp_path, mix):
    folder, path = model("mistral"), tmp_path / "a.gguf"
    loadstone.convert(folder, path, quantize=mix)
    name, kind = "model.layers.1.mlp.down_proj.weight", gguf.GGMLQuantizationType[mix]
    weight = load_file(folder / "model.safetensors")[name].float().numpy()
    blocks = gguf.quantize(weight, kind)
    assert read_gguf(path)[1]["blk.1.ffn_down.weight"] == (mix, [96, 64], blocks.tobytes())
    report = loadstone.diff(folder, path)
    assert (report.only_a, report.only_b) == ((), ())
    error = np.abs(gguf.dequantize(blocks, kind) - weight).max()
    assert report.tensors[name].max_abs == pytest.approx(error)
    assert report.tensors["model.layers.0.self_attn.q_proj.weight"].cosine > 0.99
    assert report.tensors["model.norm.weight"].equal


def test_a_quantised_folder_is_dequantised(model, tmp_path):
    folder, name = model("llama3"), "model.layers.0.mlp.up_proj.weight"
    codes = load_file(folder / "model.safetensors")[name].to(torch.float8_e4m3fn)
    edit_weights(
        folder, lambda w: w.update({name: codes, f"{name}_scale_inv": torch.full((1, 1), 2.0)})
    )
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=settings)
    loadstone.convert(folder, tmp_path / "a.gguf")
    assert_same(loadstone.load(tmp_path / "a.gguf")["blk.0.ffn_up.weight"], codes.bfloat16() * 2)


def test_save_and_workers_write_the_same_files(model, tmp_path):
    folder, options = model("gemma3"), {"max_shard_size": "300kB"}
    with loadstone.open(folder) as checkpoint:
        saved = loadstone.save(checkpoint, tmp_path / "a.gguf", **options)
    with ProcessPoolExecutor(1) as pool:
        sent = loadstone.convert(folder, tmp_path / "b.gguf", executor=pool, **options)
    assert len(saved.files) > 1
    assert list(map(read_gguf, saved.files)) == list(map(read_gguf, sent.files))


def test_an_embedding_model_keeps_its_pooling(model, tmp_path):
    folder, prefix = model("qwen3"), "sentence_transformers.models."
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": f"{prefix}Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": f"{prefix}Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(modes))
    loadstone.convert(folder, tmp_path / "a.gguf")
    assert read_gguf(tmp_path / "a.gguf")[0]["qwen3.pooling_type"][1] == gguf.PoolingType.LAST


def assert_refused(folder, message, **options):
    with pytest.raises(loadstone.LoadstoneError, match=message):
        loadstone.convert(folder, folder.parent / "a.gguf", **options)
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"model_type": "phi3"}, "phi3"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "a.B"}}, "auto_map"),
        ("llama", {"hidden_act": "relu"}, "hidden_act.*relu"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.*dynamic"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "mscale"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "'factor' is null"),
        ("llama", {"attention_bias": False}, "no place for .*bias"),
        ("llama", {"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ("llama", {"num_hidden_layers": 10**9}, "1,000,000,000 layers"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight' has the shape \[32, 64\]"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama3", {"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        ("mistral", {"sliding_window": 16}, "sliding_window = 16"),
        ("qwen2", {"rope_scaling": LLAMA3}, "llama3"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
            | {"layer_types": None},
            "use_sliding_window",
        ),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(model, case, changes, message):
    folder = model(case)
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_weights_that_are_not_finite_are_not_quantised(model, name, value):
    folder = model("llama3")
    edit_weights(folder, lambda weights: weights[name].view(-1).__setitem__(5, value))
    assert_refused(folder, "(ffn_up|output_norm).*not finite", quantize="Q8_0")


def test_other_refusals(model):
    folder, name = model("llama3"), "model.layers.1.mlp.up_proj.weight"
    assert_refused(folder, "Q3_K_S.*Q4_K_M", quantize="Q3_K_S")
    assert_refused(folder, "float8_e4m3fn", dtype="float8_e4m3fn")
    edit_weights(folder, lambda weights: weights.update({name: weights[name] * 1e6}))
    assert_refused(folder, "ffn_up.*overflow float16", dtype="f16")
    edit_weights(folder, lambda weights: weights.update({name: weights[name].to(torch.int8)}))
    assert_refused(folder, "up_proj.weight' is int8")
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.add_uint32("llama.attention.q_lora_rank", 8), "llama.attention.q_lora_rank"),
        (lambda w: w.add_uint32("llama.rope.dimension_count", 8), "rope.dimension_count"),
        (lambda w: w.add_string("llama.rope.scaling.type", "longrope"), "longrope"),
        (lambda w: w.add_string("general.architecture", "mamba"), "mamba"),
        (lambda w: w.add_string("tokenizer.ggml.pre", "chameleon"), "chameleon"),
        (lambda w: w.add_string("tokenizer.ggml.model", "t5"), "t5"),
        (lambda w: w.add_tensor("blk.0.extra.weight", np.ones(2, "f4")), "blk.0.extra.weight"),
    ],
)
def test_the_way_back_refuses_what_it_does_not_understand(model, tmp_path, change, message):
    loadstone.convert(model("llama3"), tmp_path / "a.gguf", dtype="f32")
    reader, writer = gguf.GGUFReader(tmp_path / "a.gguf"), gguf.GGUFWriter(tmp_path / "b.gguf", "")
    for key, field in list(reader.fields.items())[3:]:
        writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(loadstone.LoadstoneError, match=message):
        loadstone.convert(tmp_path / "b.gguf", f"{tmp_path}/back/", layout="transformers")
    assert not (tmp_path / "back").exists()
