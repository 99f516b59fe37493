"""save, convert and sharded sets."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_support import snapshot
from safetensors import safe_open
from safetensors.torch import load_file
from support import assert_same, torch_bytes

import loadstone
from loadstone._sizes import parse_size

TINY = Path(__file__).parent.parent / "examples" / "tiny.ckpt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def weights():
    return torch.load(TINY, weights_only=False)["state_dict"]


def test_the_whole_tree_comes_back_and_other_readers_still_open_it(out, weights):
    report = loadstone.convert(TINY, out)
    assert report.tied == {"state_dict.head.weight": "state_dict.embed.weight"}
    assert report.notes == ("Objects were written as dicts of their contents: 'args'.",)
    loaded = loadstone.load(out, "torch")
    assert (loaded["epoch"], loaded["args"]) == (3, {"lr": 3e-4, "data": "tiny-stories"})
    assert list(loaded["state_dict"]) == list(weights)
    assert loaded["state_dict"]["head.weight"] is loaded["state_dict"]["embed.weight"]
    assert set(load_file(out)) == set(report.written)
    assert loadstone.open(out).metadata == {"format": "pt"}


def test_select_filter_rename_and_cast(out, weights):
    report = loadstone.convert(
        TINY,
        out,
        select="state_dict",
        include=["layers.[01].*", "head.weight"],
        exclude="*.bias",
        rename=[(r"^layers\.(\d)", r"h\1"), ("weight", "w")],
        dtype="bf16",
    )
    written = load_file(out)
    assert len(written) == 7
    assert_same(written["h1.up.w"], weights["layers.1.up.weight"].bfloat16())
    assert_same(written["head.w"], weights["head.weight"].bfloat16())
    assert report.renamed["h0.norm.w"] == "layers.0.norm.weight"
    assert {"epoch", "class_counts", "state_dict.embed.weight"} < set(report.left_out)
    assert "state_dict.head.weight" not in report.left_out
    with safe_open(out, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_filtering_a_list_keeps_the_indexes(out):
    loadstone.convert(torch_bytes([torch.zeros(1), torch.ones(1)]), out, exclude="0")
    assert list(loadstone.open(out)) == ["1"]


def test_tied_copy(out):
    assert not loadstone.convert(TINY, out, select="state_dict", tied="copy").tied
    assert_same(load_file(out)["head.weight"], load_file(out)["embed.weight"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "model"}, "nothing is under 'model'.*'state_dict', 'class_counts'"),
        ({"include": ["embed"]}, r"no name matches 'embed'. Did you mean '\*embed\*'"),
        ({"exclude": ["*"]}, "leave nothing"),
        ({"rename": [(r"\d", "n")]}, "the same name"),
        ({"rename": [("(", "")]}, "cannot rename"),
        ({"dtype": "int8"}, "would destroy"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"max_shard_size": "five"}, "not a size"),
        ({"tied": "twice"}, "'once' or 'copy'"),
    ],
)
def test_what_cannot_be_meant_is_refused_and_writes_nothing(out, options, message):
    with pytest.raises(loadstone.LoadstoneError, match=message):
        loadstone.convert(TINY, out, **options)
    assert not os.listdir(out.parent)


def test_a_dry_run_reports_the_same_and_writes_nothing(tmp_path):
    dry = loadstone.convert(TINY, tmp_path / "m", max_shard_size="4kB", dry_run=True)
    assert not os.listdir(tmp_path)
    real = loadstone.convert(TINY, tmp_path / "m", max_shard_size="4kB")
    assert (dry.files, dry.written, dry.nbytes) == (real.files, real.written, real.nbytes)
    assert sorted(map(str, (tmp_path / "m").iterdir())) == sorted(real.files)


def test_shards_follow_the_hub_and_give_the_tree_back(tmp_path, weights):
    loadstone.convert(TINY, tmp_path, max_shard_size=4000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 9664
    assert set(index["weight_map"].values()) == {
        f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)
    }
    for source in (tmp_path, tmp_path / "model.safetensors"):
        loaded = loadstone.load(source, "torch")
        assert loaded["epoch"] == 3
        torch.testing.assert_close(loaded["state_dict"], weights, rtol=0, atol=0)


@pytest.mark.parametrize("before", [None, 3000, 4000])
@pytest.mark.parametrize("after", [None, 4000])
def test_replacing_a_set_leaves_only_the_new_files(tmp_path, before, after):
    (tmp_path / "notes.txt").write_text("mine")
    loadstone.convert(TINY, tmp_path, max_shard_size=before)
    report = loadstone.convert(tmp_path, tmp_path, max_shard_size=after)
    assert set(map(str, tmp_path.iterdir())) == {*report.files, str(tmp_path / "notes.txt")}
    assert_same(loadstone.load(tmp_path)["class_counts"], np.arange(64))


def test_a_model_folder_takes_its_config_and_tokenizer_along(tmp_path, weights):
    source = tmp_path / "old"
    source.mkdir()
    torch.save(weights, source / "pytorch_model.bin")
    for name in ("config.json", "spiece.model", "merges.txt", "training_args.bin", "tf_model.h5"):
        (source / name).write_text(name)
    loadstone.convert(source, tmp_path / "new")
    names = ["config.json", "merges.txt", "model.safetensors", "spiece.model"]
    assert sorted(os.listdir(tmp_path / "new")) == names
    assert (tmp_path / "new" / "spiece.model").read_text() == "spiece.model"


@pytest.mark.parametrize("name", ["model.onnx", "model.7z", ".hidden"])
def test_a_target_with_an_unknown_suffix(tmp_path, name):
    with pytest.raises(loadstone.FormatError, match="with / for a folder"):
        loadstone.save({}, tmp_path / name)
    assert loadstone.save({}, f"{tmp_path / name}/").files[0].endswith("model.safetensors")


def test_a_dtype_that_safetensors_lacks_is_refused_by_name(out):
    with pytest.raises(loadstone.MismatchError, match=r"complex128 \('z'\).*--exclude"):
        loadstone.save({"z": np.zeros(1, complex), "x": np.zeros(1)}, out)


def test_saving_views_and_ties_of_live_tensors(out):
    base = torch.randn(300, 400)
    state = {"t": base.T, "a": base[::2], "b": base[::2], "big": np.arange(4, dtype=">i2")}
    assert loadstone.save(state, out).tied == {"b": "a"}
    assert_same(load_file(out)["t"], base.T)
    assert_same(loadstone.load(out)["b"], base[::2])
    assert load_file(out)["big"].tolist() == [0, 1, 2, 3]


def test_four_bit_floats_are_one_to_a_byte_in_memory_and_two_on_disk(out):
    packed = torch.arange(12, dtype=torch.uint8).mul(21).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    loadstone.convert(torch_bytes({"w": packed}), out)
    assert torch.equal(load_file(out)["w"].view(torch.uint8), packed.view(torch.uint8))
    assert loadstone.open(out)["w"][0, 1:4].read().view("u1").tolist() == [0, 5, 1]
    assert torch.equal(
        loadstone.load(out, "torch")["w"].view(torch.uint8), packed.view(torch.uint8)
    )


def test_files_get_the_umask(out):
    before = os.umask(0o027)
    try:
        loadstone.save({}, out)
    finally:
        os.umask(before)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("5GB", 5 * 10**9),
        (" 5 gb", 5 * 10**9),
        ("500MiB", 500 << 20),
        ("1.5k", 1500),
        (7, 7),
        (2e9, 2 * 10**9),
    ],
)
def test_spellings_of_a_size(text, size):
    assert parse_size(text) == size


def test_a_hub_model_with_tied_weights_gives_identical_logits(tmp_path):
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        snapshot("google-t5/t5-small")
    ).eval()
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    report = loadstone.convert(tmp_path / "old", tmp_path / "new", max_shard_size="100MB")
    assert len(report.files) > 3
    assert report.tied["lm_head.weight"] == "shared.weight"
    converted, problems = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path / "new", output_loading_info=True
    )
    assert not any(problems.values())
    tokens = torch.tensor([[13959, 1566, 12, 2968, 10, 8774, 296, 1]])
    with torch.no_grad():
        logits = [m(input_ids=tokens, decoder_input_ids=tokens).logits for m in (converted, model)]
    assert_same(*logits)


def test_saving_a_checkpoint_keeps_its_metadata(tmp_path):
    loadstone.save({"w": np.ones(2)}, tmp_path / "a", metadata={"format": "pt"})
    with loadstone.open(tmp_path / "a") as checkpoint:
        loadstone.save(checkpoint, tmp_path / "b")
        loadstone.save(checkpoint, tmp_path / "c", metadata={"new": "1"})
    assert loadstone.open(tmp_path / "b").metadata == {"format": "pt"}
    assert loadstone.open(tmp_path / "c").metadata == {"new": "1"}
