"""GGUF files beside llama.cpp's converter, quantiser and runtime. Run `make test-llama-cpp`."""

# ruff: noqa: E402

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

if "LLAMA_CPP" not in os.environ:
    pytest.skip("needs llama.cpp, which `make test-llama-cpp` installs", allow_module_level=True)
PROGRAMS = Path(os.environ["LLAMA_CPP"], "programs", "bin")
SOURCE = Path(os.environ["LLAMA_CPP"], "source")
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]  # the converter needs its own gguf package

import conversion.base
import convert_hf_to_gguf
import numpy as np
import sentencepiece
import torch
import transformers
from gguf_models import CASES, TEXTS, edit_json, logits, make_model, randomize, read_gguf
from hub_support import snapshot
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import loadstone
from loadstone._models.tokenizers import pretokenizers, vocabulary, writing

MIXES = ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def run(program, *arguments):
    command = [PROGRAMS / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout + result.stderr


def their_conversion(folder, target, outtype="auto", pre_tokenizer=None):
    """The converter knows a pre-tokenizer only with its usual vocabulary, unless it is told."""
    with pytest.MonkeyPatch.context() as patch:
        if pre_tokenizer:
            patch.setattr(conversion.base.TextModel, "get_vocab_base_pre", lambda *_: pre_tokenizer)
        patch.setattr(sys, "argv", ["", str(folder), f"--outfile={target}", f"--outtype={outtype}"])
        convert_hf_to_gguf.main()
    return target


def their_tokens(model, text):
    prompt = model.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    output = run("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape")
    return json.loads(re.search(r"^\[[\d, ]*\]$", output, re.MULTILINE)[0])


def assert_runs_as_in_transformers(model, folder, tolerance=0.01):
    out = model.parent / "logits"
    options = "--threads", 1, "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-c", 256
    run("llama-debug", "-m", model, "-p", TEXTS[0] * 2, "--save-logits", *options,
        "--logits-output-dir", out)  # fmt: skip
    tokens = np.fromfile(out / f"llamacpp-{model.stem}-tokens.bin", np.int32).tolist()
    theirs = np.fromfile(out / f"llamacpp-{model.stem}.bin", np.float32)
    expected = logits(folder, tokens)[-1].numpy()
    assert len(tokens) > 16
    assert np.linalg.norm(theirs - expected) < tolerance * np.linalg.norm(expected)


def assert_same_file(ours, theirs):
    """All but the model card's entries."""

    def about_the_model(metadata):
        kept = "general.architecture", "general.file_type", "general.quant", "general.sampling."
        return {
            key: value
            for key, value in metadata.items()
            if not key.startswith("general.") or key.startswith(kept)
        }

    (our_metadata, our_tensors), (metadata, tensors) = read_gguf(ours), read_gguf(theirs)
    assert about_the_model(our_metadata) == about_the_model(metadata)
    assert {n: t[:2] for n, t in our_tensors.items()} == {n: t[:2] for n, t in tensors.items()}
    assert [name for name in tensors if our_tensors[name] != tensors[name]] == []


@pytest.mark.parametrize("case", CASES)
def test_files_equal_the_converters_and_run(tmp_path, case):
    folder = make_model(tmp_path / "model", case)
    edit_json(folder / "generation_config.json", temperature=0.7, top_k=20, top_p=0.8)
    for dtype in ("bf16", "f16", "f32"):
        loadstone.convert(folder, tmp_path / "ours.gguf", dtype=dtype)
        their_conversion(folder, tmp_path / "theirs.gguf", dtype, CASES[case][1])
        assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    assert_runs_as_in_transformers(tmp_path / "ours.gguf", folder)


def test_float16_norms_are_offset_as_the_converter_does_it(tmp_path):
    folder = make_model(tmp_path / "model", "gemma3", torch.float16)
    loadstone.convert(folder, tmp_path / "ours.gguf")
    assert_same_file(tmp_path / "ours.gguf", their_conversion(folder, tmp_path / "theirs.gguf"))


@pytest.mark.parametrize(("head", "factor"), [(64, 32.0), (128, 8.0), (128, 32.0)])
def test_the_rope_factors_of_llama_3_equal_the_converters(tmp_path, head, factor):
    scaling = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": factor}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 8192}
    folder = make_model(tmp_path / "m", "llama", head_dim=head, rope_parameters=scaling)
    loadstone.convert(folder, tmp_path / "ours.gguf")
    assert_same_file(tmp_path / "ours.gguf", their_conversion(folder, tmp_path / "theirs.gguf"))


def test_gemma_with_a_vision_tower_gives_its_language_model(tmp_path):
    folder = make_model(tmp_path / "model", "gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = transformers.AutoConfig.from_pretrained(folder)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    randomize(transformers.Gemma3ForConditionalGeneration(config)).bfloat16().save_pretrained(
        folder
    )
    report = loadstone.convert(folder, tmp_path / "ours.gguf")
    assert_same_file(tmp_path / "ours.gguf", their_conversion(folder, tmp_path / "theirs.gguf"))
    assert any("vision_tower" in name for name in report.left_out)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("gemma3", {"layer_types": ["full_attention"] * 4}),
        ("gemma3", {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}),
        ("gpt2", {"n_inner": 96}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_options_that_the_converter_drops_run_too(tmp_path, case, settings):
    folder = make_model(tmp_path / "model", case, **{"num_hidden_layers": 4, **settings})
    loadstone.convert(folder, tmp_path / "ours.gguf", dtype="f32")
    # llama.cpp looks GELU up in float16, and those errors add up with depth.
    tolerance = 0.05 if "num_hidden_layers" in settings else 0.01
    assert_runs_as_in_transformers(tmp_path / "ours.gguf", folder, tolerance)


def test_split_files_run_and_join(tmp_path):
    folder = make_model(tmp_path / "model", "qwen3")
    loadstone.convert(folder, tmp_path / "whole.gguf", dtype="f32")
    report = loadstone.convert(folder, tmp_path / "a.gguf", dtype="f32", max_shard_size="170kB")
    assert len(report.files) > 3
    assert_runs_as_in_transformers(Path(report.files[0]), folder)
    run("llama-gguf-split", "--merge", report.files[0], tmp_path / "joined.gguf")
    assert read_gguf(tmp_path / "joined.gguf")[1] == read_gguf(tmp_path / "whole.gguf")[1]


_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 11}
_THIN = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 8, "head_dim": 2}


@pytest.mark.parametrize(
    ("case", "settings", "mixes"),
    [
        ("llama", _WIDE, MIXES),
        ("qwen3", {"intermediate_size": 72}, MIXES[2:]),  # fallbacks, down to float16
        ("mixtral", {**_WIDE, "num_hidden_layers": 2}, MIXES),
        ("qwen3_moe", {"hidden_size": 256, "num_hidden_layers": 4}, ["Q4_K_M"]),
        ("gemma3", {"hidden_size": 256}, ["Q4_0", "Q4_K_M"]),
        ("gpt2", {**_WIDE, "num_hidden_layers": 3}, ["Q4_0", "Q4_K_M", "Q5_K_M"]),
        ("llama", {**_THIN, "num_hidden_layers": 80}, ["Q4_K_M"]),  # taken for the 70B model
    ],
)
def test_quantised_files_equal_those_of_llama_quantize(tmp_path, case, settings, mixes):
    folder = make_model(tmp_path / "model", case, **settings)
    loadstone.convert(folder, tmp_path / "bf16.gguf")
    for mix in mixes:
        run("llama-quantize", tmp_path / "bf16.gguf", tmp_path / "theirs.gguf", mix, 1)
        for source in (folder, tmp_path / "bf16.gguf"):
            loadstone.convert(source, tmp_path / "ours.gguf", quantize=mix)
            assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    if settings.get("num_hidden_layers", 0) < 10:
        decoded = tmp_path / "decoded.gguf"
        loadstone.convert(tmp_path / "ours.gguf", f"{tmp_path}/back/", layout="transformers")
        # With quantised weights llama.cpp rounds the activations too, so it decodes them first.
        run("llama-quantize", "--allow-requantize", tmp_path / "ours.gguf", decoded, "F32", 1)
        assert_runs_as_in_transformers(decoded, tmp_path / "back")


@pytest.mark.parametrize("name", pretokenizers.pre_tokenizers())
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, name):
    folder, entry = make_model(tmp_path / "model", "gpt2"), pretokenizers.named(name)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    # No merge makes this token, so it shows whether a whole word is looked up first.
    model["vocab"]["Ġtwo"] = len(model["vocab"])
    model["ignore_merges"] = entry.ignore_merges
    stages = {"pre_tokenizer": pretokenizers.definition(entry), "added_tokens": []}
    edit_json(folder / "tokenizer.json", model=model, **stages)
    loadstone.convert(folder, tmp_path / "ours.gguf")
    assert read_gguf(tmp_path / "ours.gguf")[0]["tokenizer.ggml.pre"][1] == name
    text = "  1 two ".join(TEXTS)
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert their_tokens(tmp_path / "ours.gguf", text) == expected


@pytest.mark.parametrize("case", ["mistral", "gemma3"])
def test_sentencepiece_gives_the_same_tokens_from_either_file(tmp_path, case):
    folder, text = make_model(tmp_path / "model", case), " ".join(TEXTS)
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    expected = [1, *original.encode(text), 601, 600]
    loadstone.convert(folder, tmp_path / "ours.gguf")
    assert their_tokens(tmp_path / "ours.gguf", text + "<tool><|im_end|>") == expected

    # transformers 5 saves only tokenizer.json, which has merges and no scores.
    kind = transformers.GemmaTokenizer if case == "gemma3" else transformers.LlamaTokenizer
    kind.from_pretrained(folder).save_pretrained(folder)
    for _ in ("beside tokenizer.model", "alone"):
        loadstone.convert(folder, tmp_path / "ours.gguf")
        assert their_tokens(tmp_path / "ours.gguf", text + "<tool><|im_end|>") == expected
        (folder / "tokenizer.model").unlink(missing_ok=True)


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "deepseek-coder"])
def test_real_vocabularies_come_back_with_their_tokens(tmp_path, name):
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    with loadstone.open(path) as checkpoint:
        found = vocabulary.vocabulary_of_gguf(checkpoint.metadata, None)
    tokenizer = Tokenizer.from_buffer(writing.tokenizer_files(found, 256, None)["tokenizer.json"])
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    answers = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, answer in zip(texts, answers, strict=True):
        # transformers, unlike SentencePiece, puts no second space before a text that has one.
        if name != "llama-spm" or not text.startswith(" "):
            tokens = tokenizer.encode(text, add_special_tokens=False).ids
            assert tokens == list(map(int, answer.split())), text


_FILES = ["*config.json", "model.safetensors", "tokenizer.json"]


def download(repository, folder):
    shutil.copytree(snapshot(repository, _FILES), folder)
    return folder


def test_smollm2_equals_the_converters_file_and_comes_back(tmp_path):
    folder, back = download(SMOL, tmp_path / "model"), tmp_path / "back"
    loadstone.convert(folder, tmp_path / "ours.gguf")
    assert_same_file(tmp_path / "ours.gguf", their_conversion(folder, tmp_path / "theirs.gguf"))
    loadstone.convert(tmp_path / "ours.gguf", f"{back}/", layout="transformers")
    original, returned = map(transformers.AutoTokenizer.from_pretrained, (folder, back))
    chat = [{"role": "user", "content": "  1".join(TEXTS)}]
    tokens = original.apply_chat_template(chat)["input_ids"]
    assert returned.apply_chat_template(chat)["input_ids"] == tokens
    assert torch.equal(logits(back, tokens), logits(folder, tokens))

    original.save_pretrained(folder)  # which drops the pre-tokenizer's step for digits
    loadstone.convert(folder, tmp_path / "ours.gguf")
    with loadstone.open(tmp_path / "ours.gguf") as written:
        assert written.metadata["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.slow
def test_gpt2_equals_the_converters_file(tmp_path):
    folder = download(GPT2, tmp_path / "model")
    loadstone.convert(folder, tmp_path / "ours.gguf", dtype="f16")
    weights = load_file(folder / "model.safetensors")  # the converter stops at the causal masks
    weights = {name: w.clone() for name, w in weights.items() if not name.endswith(".attn.bias")}
    save_file(weights, folder / "model.safetensors")
    assert_same_file(tmp_path / "ours.gguf", their_conversion(folder, tmp_path / "theirs.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIXES)
def test_smollm2_quantises_as_well_as_with_llama_quantize(tmp_path, mix):
    folder = download(SMOL, tmp_path / "model")
    loadstone.convert(folder, tmp_path / "bf16.gguf")
    loadstone.convert(folder, tmp_path / "ours.gguf", quantize=mix)
    run("llama-quantize", tmp_path / "bf16.gguf", tmp_path / "theirs.gguf", mix)
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    perplexities = []
    for name in ("ours.gguf", "theirs.gguf"):
        options = "-f", SOURCE / "CONTRIBUTING.md", "-c", 256, "--chunks", 2, "--threads", 1
        output = run("llama-perplexity", "-m", tmp_path / name, *options)
        perplexities.append(float(re.search(r"PPL = ([\d.]+)", output)[1]))
    print(mix, perplexities)
    assert perplexities[0] <= 1.01 * perplexities[1] < 100
