"""Merging PEFT's adapters. The merged folder must compute what PEFT does with the adapter on."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from hub_support import snapshot
from support import assert_same, run_cli
from torch import nn

import loadstone

TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {"vocab_size": 19, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(tied=False, **sizes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES | sizes, intermediate_size=24, tie_word_embeddings=tied, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=19, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def tuned(model, folder, **options):
    """The model with a PEFT adapter whose values are as if trained, saved to the folder."""
    options = copy.deepcopy({"r": 3, "lora_alpha": 5, **options})  # PEFT changes its lists
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    shake(model)
    model.save_pretrained(folder)
    return model.eval()


def shake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.05


def merged(tmp_path, lora="adapter", base="base"):
    """The merged folder, as transformers loads it with nothing missing."""
    lora = tmp_path / lora if isinstance(lora, str) else lora
    loadstone.convert(tmp_path / base, tmp_path / "merged/", lora=lora)
    (name,) = json.loads((tmp_path / "merged/config.json").read_text())["architectures"]
    kind = getattr(transformers, name)
    model, report = kind.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


def assert_same_logits(ours, theirs, tokens=TOKENS, atol=1e-5):
    with torch.no_grad():
        torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=0, atol=atol)


PATTERNS = {
    "rank_pattern": {"v_proj": 2},
    "alpha_pattern": {r"0\..*v_proj": 9, "proj": 1, "v_proj": 2},
}
ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "options", "stays_tied"),
    [
        (llama, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}, False),
        (llama, {"target_modules": ["down_proj", "embed_tokens"], "use_dora": True}, False),
        (llama, {"target_modules": ENDS, "modules_to_save": ["input_layernorm"]}, False),
        (lambda: llama(True), {"target_modules": ["q_proj"]}, True),
        (lambda: llama(True), {"target_modules": ["embed_tokens"]}, False),
        (lambda: llama(True), {"target_modules": ["lm_head"]}, False),
        (lambda: llama(True), {"target_modules": ENDS, "ensure_weight_tying": True}, True),
        (lambda: llama(True), {"modules_to_save": ["lm_head"]}, False),
        (lambda: llama(True), {"modules_to_save": ["embed_tokens"]}, False),
        (lambda: llama(True), {"modules_to_save": ENDS, "ensure_weight_tying": True}, True),
        (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "bias": "all"}, True),
        (gpt2, {"target_modules": ["c_proj"], "lora_bias": True}, True),
        (gpt2, {"target_modules": ["c_proj", "lm_head", "wte"]}, False),
    ],
)
def test_the_merged_model_computes_what_peft_does(make, options, stays_tied, tmp_path):
    base = make()
    base.save_pretrained(tmp_path / "base")
    theirs = tuned(base, tmp_path / "adapter", **options)
    ours = merged(tmp_path)
    assert_same_logits(ours, theirs)
    assert ours.config.tie_word_embeddings == stays_tied


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{"modules_to_save": ENDS}, {"target_modules": ENDS}, {}])
def test_a_grown_vocabulary(tied, options, tmp_path):
    llama(tied).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(23, mean_resizing=False)
    theirs = tuned(base, tmp_path / "adapter", **options)
    for folder in "base", "adapter":
        (tmp_path / folder / "tokenizer.json").write_text(json.dumps({"of": folder}))
    assert_same_logits(merged(tmp_path), theirs, torch.tensor([[22, 1, 20]]))
    assert "adapter" in (tmp_path / "merged/tokenizer.json").read_text()


def test_a_classifier_on_a_language_model(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = transformers.LlamaForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3
    )
    theirs = tuned(base, tmp_path / "adapter", task_type="SEQ_CLS")
    assert_same_logits(merged(tmp_path), theirs)


def test_a_base_with_or_without_its_prefix(tmp_path):
    whole = llama()
    whole.save_pretrained(tmp_path / "whole")
    whole.model.save_pretrained(tmp_path / "inner")
    tuned(llama(), tmp_path / "for-whole")
    want = tuned(llama().model, tmp_path / "for-inner").merge_and_unload().state_dict()
    name = "layers.0.self_attn.q_proj.weight"
    ours = loadstone.load(tmp_path / "whole", "torch", lora=tmp_path / "for-inner")
    torch.testing.assert_close(ours[f"model.{name}"], want[name])
    ours = loadstone.load(tmp_path / "inner", "torch", lora=tmp_path / "for-whole")
    torch.testing.assert_close(ours[name], want[name])


def test_several_adapters_with_scales(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    theirs = tuned(llama(), tmp_path / "first")
    theirs.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    theirs.base_model.set_adapter(["second"])
    shake(theirs)
    theirs.save_pretrained(tmp_path, selected_adapters=["second"])
    theirs.base_model.set_adapter(["default", "second"])
    for module in theirs.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("second", -0.5)
    with loadstone.open(tmp_path / "second") as second:
        first = tmp_path / "first/adapter_model.safetensors"
        assert_same_logits(merged(tmp_path, [first, (second, -0.5)]), theirs.eval())
        assert next(iter(second.values())).read().size  # the caller's Checkpoint stays open
    flags = "--lora", tmp_path / "first", "--lora", f"{tmp_path / 'second'}:-0.5"
    assert run_cli("convert", tmp_path / "base", f"{tmp_path}/again/", *flags).exit_code == 0
    assert loadstone.diff(tmp_path / "again", tmp_path / "merged").equal


@pytest.mark.parametrize("dora", [False, True])
def test_convolutions_and_attention(dora, tmp_path):
    layers = {"a": nn.Conv1d(3, 4, 2), "b": nn.Conv2d(4, 4, 3), "c": nn.Conv2d(3, 5, 1)}
    layers |= {"d": nn.Conv3d(2, 3, 2)} | ({} if dora else {"e": nn.MultiheadAttention(4, 2)})
    base = nn.ModuleDict(layers)
    torch.save(base.state_dict(), tmp_path / "base.pt")
    theirs = tuned(base, tmp_path / "adapter", target_modules=list(layers), use_dora=dora)
    ours = loadstone.load(tmp_path / "base.pt", "torch", lora=tmp_path / "adapter")
    torch.testing.assert_close(dict(ours), dict(theirs.merge_and_unload().state_dict()))


def test_a_sum_is_rounded_once_to_the_dtype_that_is_asked_for(any_pieces, tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "base")
    want = tuned(llama().bfloat16().float(), tmp_path / "adapter").merge_and_unload().state_dict()
    name, lora = "model.layers.0.self_attn.q_proj.weight", tmp_path / "adapter"
    wide = loadstone.load(tmp_path / "base", "torch", lora=lora, dtype="float32")[name]
    torch.testing.assert_close(wide, want[name], rtol=0, atol=1e-7)
    with loadstone.open(tmp_path / "base", lora=lora) as model:
        assert_same(model[name].read(), wide.bfloat16())
        assert_same(model[name][3:, 1::5].read(), wide.bfloat16()[3:, 1::5])


def test_a_quantised_base_is_dequantised():
    case, layer = (
        Path(__file__).parent / "data/quantized/bnb-nf4",
        "model.layers.0.self_attn.k_proj",
    )
    up, down = np.ones((32, 1), np.float32), np.full((1, 64), 0.25, np.float32)
    adapter = {f"{layer}.lora_B.weight": up, f"{layer}.lora_A.weight": down}
    weight = loadstone.load(case / "expected.safetensors")[f"{layer}.weight"]
    with loadstone.open(case / "input", lora=adapter) as model:
        assert "quantization_config" not in model.config
        want = (weight.astype(np.float32) + 0.25).astype(weight.dtype)
        assert_same(model[f"{layer}.weight"].read(), want)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    llama().save_pretrained(folder / "base")
    tuned(llama(), folder / "adapter")
    return folder


def adapter_with(plain, folder, tensors=(), without="?", **options):
    folder.mkdir(exist_ok=True)
    state = {n: v for n, v in loadstone.load(plain / "adapter").items() if without not in n}
    loadstone.save(state | dict(tensors), folder / "adapter_model.safetensors")
    config = json.loads((plain / "adapter/adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return folder


ONES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"alpha_pattern": {"(?=q)q_proj": 1}}, r"\(\?=q\)"),
        ({"lora_alpha": "8"}, "alpha"),
        ({"use_dora": True}, "magnitudes"),
        ({"without": "q_proj.lora_B"}, r"q_proj\.lora_A"),
        ({"tensors": {"base_model.model.extra.weight": ONES}}, r"extra\.weight"),
        ({"tensors": {"x.lora_A.weight": ONES, "x.lora_B.weight": ONES}}, r"x\.lora_B"),
        ({"tensors": {"base_model.model.model.norm.weight": ONES}}, r"\[2, 2\].*\[16\]"),
        ({"tensors": {"model.embed_tokens.weight": np.ones((21, 16))}}, r"lm_head.*\[19, 16\]"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(plain, changes, named, tmp_path):
    with pytest.raises(loadstone.LoadstoneError, match=named):
        loadstone.open(plain / "base", lora=adapter_with(plain, tmp_path, **changes))


def test_a_pattern_that_would_backtrack_for_ever_does_not(plain, tmp_path):
    adapter = adapter_with(plain, tmp_path, alpha_pattern={"(.*)*" * 30 + "!": 1})
    ours, want = (loadstone.open(plain / "base", lora=a) for a in (adapter, plain / "adapter"))
    assert loadstone.diff(ours, want).equal


def test_an_adapter_for_another_base_is_refused_with_the_shapes(plain, tmp_path):
    llama(hidden_size=8).save_pretrained(tmp_path / "base")
    with pytest.raises(
        loadstone.MismatchError, match=r"\[16, 16\], but .*q_proj.weight' is \[8, 8\]"
    ):
        loadstone.convert(tmp_path / "base", tmp_path / "merged/", lora=plain / "adapter")
    assert not (tmp_path / "merged").exists()


def test_a_peft_file_without_its_config_is_refused(plain):
    with pytest.raises(loadstone.FormatError, match=r"adapter_config\.json"):
        loadstone.open(plain / "base", lora=loadstone.load(plain / "adapter"))


def test_two_adapters_may_not_replace_one_tensor_differently(plain, tmp_path):
    adapters = [
        adapter_with(plain, tmp_path / str(n), {"model.norm.weight": np.full(16, n, np.float32)})
        for n in (1, 2)
    ]
    with pytest.raises(loadstone.MismatchError, match=r"norm\.weight"):
        loadstone.open(plain / "base", lora=adapters)
    assert (loadstone.load(plain / "base", lora=[adapters[1]] * 2)["model.norm.weight"] == 2).all()


def test_a_real_model_gives_pefts_logits(tmp_path):
    name = "distilbert/distilgpt2"
    base = transformers.AutoModelForCausalLM.from_pretrained(snapshot(name))
    theirs = tuned(base, tmp_path / "adapter", target_modules="all-linear", fan_in_fan_out=True)
    loadstone.convert(f"hf://{name}", tmp_path / "merged/", lora=tmp_path / "adapter")
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_logits(ours, theirs, atol=2e-3)
