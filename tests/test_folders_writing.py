"""What is written to a folder, and that the folder's own loader takes it."""

import os

import numpy as np
import pytest
import torch
import transformers
from folder_support import files_in, llama, loaded_whole, read_json, write
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same, run_cli

import loadstone

TOKENS = torch.tensor([[1, 5, 9, 2]])
LLAMA = transformers.LlamaForCausalLM


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("size", [None, "3kB"])
def test_a_cast_folder_loads_in_its_new_dtype(size):
    model = llama()
    model.save_pretrained("m")
    report = loadstone.convert("m", "out", dtype="bf16", max_shard_size=size)
    assert "The config's dtype is now bfloat16." in report.notes
    with torch.no_grad():
        assert_same(
            loaded_whole(LLAMA, "out")(TOKENS).logits,
            LLAMA.from_pretrained("m", dtype=torch.bfloat16)(TOKENS).logits,
        )


def test_every_dtype_entry_is_made_true_and_nothing_else_changes():
    config = {
        "torch_dtype": "float32",
        "text_config": {"dtype": "float32", "name": "é"},
        "quantization_config": {"dtype": "float32"},
    }
    write("m", {"model.safetensors": 1, "config.json": config})
    loadstone.convert("m", "same")
    assert (os.path.getsize("same/config.json")) == os.path.getsize("m/config.json")
    config["torch_dtype"] = config["text_config"]["dtype"] = "float16"
    for source, target in [("m", "out"), ("m/model.safetensors", "m/model.safetensors")]:
        loadstone.convert(source, target, dtype="fp16")
        assert read_json(f"{target.partition('/')[0]}/config.json") == config


def test_a_cast_is_refused_if_the_config_cannot_be_made_true():
    write("m", {"model.safetensors": 1, "config.json": '{"dtype": "float32",}'})
    with pytest.raises(loadstone.DamagedError, match=r"config\.json"):
        loadstone.convert("m", "out", dtype="fp16")
    assert not os.path.exists("out")


@pytest.mark.parametrize("order", [list, sorted, reversed])
def test_a_tie_is_stored_under_the_name_that_the_loader_needs(order):
    config = transformers.T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    state = transformers.T5ForConditionalGeneration(config).state_dict()
    config.save_pretrained("m")
    torch.save({name: state[name] for name in order(list(state))}, "m/pytorch_model.bin")
    assert set(loadstone.convert("m", "out").tied.values()) == {"shared.weight"}
    assert_same(
        transformers.T5EncoderModel.from_pretrained("out").shared.weight.data,
        state["shared.weight"],
    )
    assert_same(
        loaded_whole(transformers.T5ForConditionalGeneration, "out").lm_head.weight.data,
        state["shared.weight"],
    )


@pytest.mark.parametrize("config_ties", [True, False])
def test_a_tie_that_the_loader_would_not_make_is_copied(config_ties):
    model = llama(tie_word_embeddings=config_ties)
    model.lm_head.weight = model.model.embed_tokens.weight
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    model.config.save_pretrained("m")
    report = loadstone.save(model.state_dict(), "m")
    assert list(report.tied) == ["lm_head.weight"] * config_ties
    assert metadata_of("m/model.safetensors")["format"] == "pt"
    with torch.no_grad():
        assert_same(loaded_whole(LLAMA, "m")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("change", [0, 1])
def test_a_head_of_its_own_unties_the_config(change):
    model = llama(tie_word_embeddings=True)
    model.config.save_pretrained("m")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["lm_head.weight"][-1, -1] += change
    save_file(state, "m/model.safetensors")
    loadstone.convert("m", "out")
    assert read_json("out/config.json")["tie_word_embeddings"] is (not change)


def test_metadata_that_a_tie_brings_names_the_framework():
    weight = torch.ones(2)
    loadstone.save({"a": weight, "b": weight}, "tied.safetensors")
    loadstone.save({"a": weight}, "plain.safetensors")
    assert metadata_of("tied.safetensors")["format"] == "pt"
    assert metadata_of("plain.safetensors") is None


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"adapter_model.bin": 1, "adapter_config.json": {}}, "adapter_model.safetensors"),
        ({"diffusion_pytorch_model.fp16.bin": 1}, "diffusion_pytorch_model.safetensors"),
        ({"x.pt": 1, "config.json": {"_class_name": "U"}}, "diffusion_pytorch_model.safetensors"),
        ({"pytorch_lora_weights.bin": 1}, "pytorch_lora_weights.safetensors"),
        (
            {"x.safetensors": 1, "config.json": {"transformers_weights": "x.safetensors"}},
            "model.safetensors",
        ),
    ],
)
def test_the_file_gets_its_loaders_name(files, name):
    assert loadstone.convert(write("m", files), "out").files == (f"out/{name}",)
    assert loadstone.load("out")["w"][0] == 1
    assert metadata_of(f"out/{name}") == {"format": "pt"}


WANTED = {
    "config.json": {"auto_map": {"AutoModel": "modeling_x.X", "AutoTokenizer": ["tok.T", None]}},
    "modeling_x.py": "from .layers import A\nfrom . import rope\nimport train",
    "layers.py": "from .modeling_x import X",
    "rope.py": "",
    "tok.py": 'VOCAB_FILES_NAMES = {"vocab_file": "words.dat"}',
    **dict.fromkeys(["words.dat", "qwen.tiktoken", "tokenizer.model.v3", "tekken.json"], "x"),
    **dict.fromkeys(["source.spm", "dict.txt", "prophetnet.tokenizer", "merges.txt"], "x"),
    **dict.fromkeys(["chat_template.jinja", "additional_chat_templates/tools.jinja"], "x"),
}
PRIVATE = ["credentials.json", "hf_token.txt", "logs", "train.py", "trainer_state.json"]


@pytest.mark.parametrize(
    "job", [loadstone.convert, lambda m, out: loadstone.save(loadstone.open(m), out)]
)
def test_only_what_loaders_read_goes_along(job):
    private = {name if "." in name else f"{name}/vocab.txt": "secret" for name in PRIVATE}
    write("m", {"model.safetensors": 1, ".env": "secret", **WANTED, **private})
    report = job("m", "out")
    assert files_in("out") == sorted([*WANTED, "model.safetensors"])
    assert (sorted(report.copied), list(report.files_left_out)) == (sorted(WANTED), PRIVATE)
    assert "'credentials.json'" in run_cli("convert", "m", "again").output


@pytest.mark.parametrize("name", ["config.json", "vocab.txt", "additional_chat_templates"])
def test_a_link_out_of_the_folder_is_not_followed(name):
    write(".", {"m/model.safetensors": 1, "private/a.jinja": {"dtype": "float32"}})
    os.symlink("../private/a.jinja" if "." in name else "../private", f"m/{name}")
    with pytest.raises(loadstone.SourceError, match="link out of the folder"):
        loadstone.convert("m", "out", dtype="fp16")
    assert not os.path.exists("out")


def test_the_links_of_the_hubs_cache_are_followed():
    write("repo", {"blobs/1a": "words", "snapshots/f0/model.safetensors": 1})
    os.symlink("../../blobs/1a", "repo/snapshots/f0/vocab.txt")
    loadstone.convert("repo/snapshots/f0", "out")
    assert not os.path.islink("out/vocab.txt")
    assert files_in("out") == ["model.safetensors", "vocab.txt"]


def test_a_listing_that_fails_is_an_error(monkeypatch):
    checkpoint = loadstone.open(write("m", {"model.safetensors": 1, "vocab.txt": "x"}))

    def failing(path):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "listdir", failing)
    with pytest.raises(loadstone.SourceError, match="cannot list it"):
        loadstone.convert(checkpoint, "out")


@pytest.mark.parametrize("target", ["m", "other/", "m/model.safetensors"])
def test_a_shard_never_passes_for_the_model(target):
    loadstone.save({name: np.ones(4) for name in "ab"}, "m", max_shard_size=32)
    before = files_in(".")
    with pytest.raises(loadstone.MismatchError, match="one part of the 2 shards"):
        loadstone.convert("m/model-00001-of-00002.safetensors", target)
    assert files_in(".") == before
    assert loadstone.convert("m/model-00001-of-00002.safetensors", "part.pt").written == ("a",)


def test_older_weights_that_would_win_are_set_aside_unless_they_are_the_same():
    loadstone.save({"w": np.zeros(2)}, "m/")
    loadstone.convert("m", "m/pytorch_model.bin")
    assert files_in("m") == ["model.safetensors", "pytorch_model.bin"]
    loadstone.save({"w": np.ones(2)}, "m/pytorch_model.bin")
    assert files_in("m") == ["model.safetensors.old", "pytorch_model.bin"]
    assert (loadstone.load("m")["w"][0], loadstone.load("m/model.safetensors.old")["w"][0]) == (
        1,
        0,
    )


def test_no_older_config_or_tokenizer_is_mixed_with_the_new():
    write("m", {"model.safetensors": 1, "config.json": {}, "tokenizer.model": "new"})
    old = {"tokenizer.json": "old", "adapter_config.json": {}, "quantize_config.json": {}}
    write("out", {**old, "notes.txt": "mine"})
    assert "already exists" in run_cli("convert", "m", "out").stderr
    loadstone.convert("m", "out")
    assert files_in("out") == sorted([*files_in("m"), "notes.txt", *(f"{n}.old" for n in old)])


def test_a_config_in_the_target_does_not_keep_naming_older_weights():
    write("m", {"config.json": {"transformers_weights": "old.safetensors"}, "old.safetensors": 0})
    loadstone.save({"w": np.ones(2)}, "m")
    assert loadstone.load("m")["w"][0] == 1


def test_an_adapter_beside_a_model_goes_along():
    write("m", {"model.safetensors": 1, "adapter_model.safetensors": 2, "adapter_config.json": {}})
    loadstone.convert("m", "out")
    assert files_in("out") == files_in("m")


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"exclude": "b"}])
def test_hashes_of_the_tensors_stay_only_while_they_are_true(options):
    others = {"ss_sd_model_hash": "1", "modelspec.title": "2"}
    own = {"modelspec.hash_sha256": "3", "sshs_model_hash": "4"}
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, "in.safetensors", others | own)
    loadstone.convert("in.safetensors", "out.safetensors", **options)
    assert metadata_of("out.safetensors") == (others if options else others | own)


@pytest.mark.parametrize("others", [{}, {"a": "1"}, {"z": "1"}])
def test_an_edit_in_place_drops_those_hashes(others):
    loadstone.save(
        {"w": np.ones(2)}, "m.safetensors", metadata={"md5": "1", "sha256": "2", **others}
    )
    with loadstone.open("m.safetensors", "r+") as one, loadstone.open("m.safetensors", "r+") as two:
        assert "md5" in metadata_of("m.safetensors")
        one["w"][0] = two["w"][1] = 5
    assert (metadata_of("m.safetensors") or {}) == others
    assert load_file("m.safetensors")["w"].tolist() == [5, 5]


def test_a_pipeline_converts_component_by_component():
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.save_pretrained("m", safe_serialization=False, variant="ema")
    write("m", {"unet/notes.txt": "mine"})
    report = loadstone.convert("m", "out", dtype="fp16", max_shard_size="10kB")
    assert len(report.files) > 2
    assert report.files_left_out == ("unet/notes.txt",)
    converted = diffusers.DDPMPipeline.from_pretrained("out")
    for name, weight in converted.unet.state_dict().items():
        assert_same(weight, unet.state_dict()[name].half().float())
    assert converted.scheduler.config.beta_end == pipeline.scheduler.config.beta_end
    loadstone.convert("out", "unet", select="unet")
    assert files_in("unet") == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_a_component_can_be_left_out_of_a_pipeline_but_not_renamed_away():
    index = {"a": ["t", "A"], "b": ["t", "B"]}
    write("m", {"model_index.json": index, "a/model.safetensors": 1, "b/model.safetensors": 2})
    loadstone.convert("m", "out", exclude="b")
    assert files_in("out") == ["a/model.safetensors", "model_index.json"]
    assert read_json("out/model_index.json") == {**index, "b": [None, None]}
    with pytest.raises(loadstone.MismatchError, match=r"'c\.w' would belong to none"):
        loadstone.convert("m", "out", rename={"^b": "c"})


def test_the_modules_of_a_sentence_transformer_are_converted_too():
    paths = ["", "1_Pooling", "2_Dense", "3_Normalize"]
    files = {"1_Pooling/config.json": {}, "2_Dense/config.json": {"in_features": 2}}
    files["modules.json"] = [{"path": path, "type": "st.Module"} for path in paths]
    write("m", {**files, "pytorch_model.bin": 1, "2_Dense/pytorch_model.bin": 2})
    assert list(loadstone.open("m")) == ["w"]
    report = loadstone.convert("m", "out", dtype="fp16")
    assert report.written == ("w", "2_Dense.w")
    assert files_in("out") == sorted([*files, "model.safetensors", "2_Dense/model.safetensors"])
    assert_same(load_file("out/2_Dense/model.safetensors")["w"], torch.full((2,), 2.0).half())
    assert "'2_Dense'" in loadstone.convert("m", "one.safetensors").notes[0]
