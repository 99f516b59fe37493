"""A folder means what its own loader takes it to mean."""

import os
import pickle

import numpy as np
import pytest
from folder_support import index_of, read_json, write
from safetensors.numpy import save_file

import loadstone

DIFFUSERS = {"config.json": {"_class_name": "UNet2DModel"}}
UNET = "diffusion_pytorch_model"


def sharded(stem, suffix, value, variant=""):
    shard = f"{stem}{variant}-00001-of-00001.{suffix}"
    return {shard: value, f"{stem}.{suffix}.index{variant}.json": index_of(shard)}


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": 1, **sharded("model", "safetensors", 0)},
        {"model.safetensors": 1, "model.safetensors.index.json": index_of("gone.safetensors")},
        {**sharded("model", "safetensors", 1), "pytorch_model.bin": 0},
        {"pytorch_model.bin": 1, **sharded("pytorch_model", "bin", 0)},
        {"pytorch_model.bin": 1, "model.fp16.safetensors": 0},
        {"model.safetensors": 1, "adapter_model.safetensors": 0, "consolidated.safetensors": 0},
        {"model.safetensors": 1, **sharded("other", "safetensors", 0)},
        {**DIFFUSERS, f"{UNET}.safetensors": 0, **sharded(UNET, "safetensors", 1)},
        {**DIFFUSERS, f"{UNET}.safetensors": 1, "model.safetensors": 0, f"{UNET}.bin": 0},
        {f"{UNET}.safetensors": 1, f"{UNET}.fp16.safetensors": 0, f"{UNET}.non_ema.bin": 0},
        {f"{UNET}.fp16.safetensors": 1, f"{UNET}.fp16.bin": 0},
        {**sharded("model", "safetensors", 1, ".fp16"), "pytorch_model.fp16.bin": 0},
        {"adapter_model.safetensors": 1, "adapter_model.bin": 0, "training_args.bin": 0},
        {"last.pt": 1, "optimizer.pt": 0, "rng_state_0.pth": 0, "scheduler.pt": 0},
        {
            "config.json": {"transformers_weights": "tuned.safetensors"},
            "tuned.safetensors": 1,
            "model.safetensors": 0,
        },
        {"config.json": "not JSON", "model.safetensors": 1},
    ],
    ids=lambda files: " ".join(files),
)
def test_which_weights_win(tmp_path, files):
    assert loadstone.load(write(tmp_path, files))["w"][0] == 1


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        (
            {f"{UNET}.fp16.safetensors": 1, f"{UNET}.non_ema.safetensors": 0},
            loadstone.FormatError,
            "several variants",
        ),
        (
            {"config.json": {"transformers_weights": "a.safetensors"}, "model.safetensors": 0},
            loadstone.DamagedError,
            "names 'a.safetensors', which is missing",
        ),
        (
            {"config.json": {"transformers_weights": "../a.safetensors"}},
            loadstone.FormatError,
            "outside its folder",
        ),
        (
            {"model.safetensors.index.json": index_of("model-00001-of-00001.safetensors")},
            loadstone.DamagedError,
            "which is missing",
        ),
        (
            {"model-00001-of-00003.safetensors": 0, "model-00003-of-00003.safetensors": 0},
            loadstone.DamagedError,
            "missing: 'model-00002-of-00003.safetensors'",
        ),
        ({"x-00002-of-00002.pt": 0}, loadstone.DamagedError, "missing: 'x-00001-of-00002.pt'"),
        (
            {"model-00001-of-00002.safetensors": 0, "model-00002-of-00002.safetensors": 0},
            loadstone.DamagedError,
            "both hold 'w'",
        ),
        (
            {"model-00001-of-00002.safetensors": 0, "model-00001-of-00003.safetensors": 0},
            loadstone.FormatError,
            "several saves",
        ),
        (
            {"model_index.json": {"vae": ["a", "B"], "unet": ["a", "C"]}, f"vae/{UNET}.bin": 0},
            loadstone.DamagedError,
            "component 'unet', whose folder is missing",
        ),
        (
            {"model_index.json": {"a": ["a", "B"]}, "a/config.json": {"model_type": "clip"}},
            loadstone.DamagedError,
            "no safetensors or .bin weights",
        ),
    ],
)
def test_what_is_not_one_whole_model_is_refused(tmp_path, files, error, words):
    with pytest.raises(error, match=words):
        loadstone.open(write(tmp_path, files))


@pytest.mark.parametrize(
    "pattern", ["model-0000{}-of-00002", "model.fp16-0000{}-of-00002", "net-{}-of-2"]
)
@pytest.mark.parametrize("numbers", [(1, 2), (0, 1, 2)])
def test_a_complete_set_of_shards_needs_no_index(tmp_path, pattern, numbers):
    for number in numbers:
        save_file({f"t{number}": np.ones(1)}, tmp_path / f"{pattern.format(number)}.safetensors")
    assert list(loadstone.open(tmp_path)) == [f"t{number}" for number in numbers]


def test_an_index_that_has_lost_a_shard_is_damage(tmp_path):
    loadstone.save({name: np.ones(4) for name in "abc"}, tmp_path, max_shard_size=32)
    index = read_json(tmp_path / "model.safetensors.index.json")
    del index["weight_map"]["b"]
    write(tmp_path, {"model.safetensors.index.json": index})
    with pytest.raises(loadstone.DamagedError, match="lists nothing in 'model-00002-of-00003"):
        loadstone.open(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config(tmp_path, encoding, monkeypatch):
    write(tmp_path / "m", {"model.safetensors": 1, "other.safetensors": 1})
    (tmp_path / "m/config.json").write_bytes('{\r\n"a": {"é": 1}}'.encode(encoding))
    monkeypatch.chdir(tmp_path)
    folder, file, other = map(loadstone.open, ["m", "m/model.safetensors", "m/other.safetensors"])
    os.chdir("/")
    folder.config["a"].clear()
    assert folder.config == file.config == {"a": {"é": 1}}
    assert pickle.loads(pickle.dumps(folder)).config == folder.config
    assert other.config is None


def test_a_broken_config_is_named_when_it_is_wanted(tmp_path):
    checkpoint = loadstone.open(write(tmp_path, {"model.safetensors": 1, "config.json": "{,}"}))
    with pytest.raises(loadstone.DamagedError, match=r"config\.json: it is not valid JSON"):
        _ = checkpoint.config


def test_a_pipeline_lists_its_components(tmp_path):
    index = {"_class_name": "P", "unet": ["d", "U"], "text": ["t", "T"], "off": [None, None]}
    files = {"unet/config.json": {"a": 1}, f"unet/{UNET}.fp16.bin": 1, "text/model.safetensors": 2}
    write(tmp_path, {"model_index.json": index, "single-file.safetensors": 0, **files})
    with loadstone.open(tmp_path) as pipeline:
        assert {name: t.read()[0] for name, t in pipeline.items()} == {"unet.w": 1, "text.w": 2}
        assert pipeline.config == index
        assert (list(pipeline.subtree("unet")), pipeline.subtree("unet").config) == (
            ["w"],
            {"a": 1},
        )


def test_the_ties_that_save_model_records_are_ties(tmp_path):
    metadata = {"head.weight": "embed.weight", "best": "embed.weight"}
    save_file({"embed.weight": np.ones(2)}, tmp_path / "m.safetensors", metadata)
    with loadstone.open(tmp_path / "m.safetensors") as checkpoint:
        assert checkpoint.tied == [["embed.weight", "head.weight"]]
        assert checkpoint.metadata == {"best": "embed.weight"}
