"""Casts leave counters, integers and quantised groups alone, and a group is one thing."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_same

import loadstone
from loadstone import Recipe, Rule

DATA = Path(__file__).parent / "data" / "quantized"
CASES = sorted(path.parent.name for path in DATA.glob("*/expected.safetensors"))
BY_RECIPE = {"recipe": Recipe([Rule("*", "*", dtype="float64")])}


def is_plain(name):
    return "norm" in name or name.endswith("bias")


def assert_only_plain_tensors_are_cast(cast, stored):
    assert cast.keys() == stored.keys()
    for name, values in stored.items():
        assert_same(cast[name], values.astype(np.float64) if is_plain(name) else values)


@pytest.mark.parametrize("case", CASES)
def test_a_group_is_not_cast(case, tmp_path):
    stored = loadstone.load(DATA / case / "input")
    assert_only_plain_tensors_are_cast(loadstone.load(DATA / case / "input", dtype="f64"), stored)
    assert_only_plain_tensors_are_cast(loadstone.load(stored, dtype="f64"), stored)  # no config
    for options in {"dtype": "float64"}, BY_RECIPE:
        loadstone.convert(DATA / case / "input", tmp_path / "cast.safetensors", **options)
        assert_only_plain_tensors_are_cast(loadstone.load(tmp_path / "cast.safetensors"), stored)


@pytest.mark.parametrize("case", ["made-bnb", "gptq-int4", "ct-nvfp4", "mlx-affine", "fp8-block"])
def test_a_member_alone_in_a_shard_is_not_cast(case, tmp_path):
    for name, values in loadstone.load(DATA / case / "input").items():
        if not is_plain(name):
            shard = tmp_path / "model-00001-of-00002.safetensors"
            loadstone.save({name: values}, shard)
            assert_same(loadstone.load(shard, dtype="float64")[name], values)


@pytest.mark.parametrize("options", [{"dtype": "float64"}, BY_RECIPE])
def test_counters_and_integers_are_not_cast(options, tmp_path):
    counters = ["state.0.step", "global_step", "ema.num_updates", "optimizer.state.0.eta"]
    kept = {name: np.array(10_000, np.float32) for name in counters} | {"ids": np.arange(3)}
    cast = {"logit_scale": np.array(2, np.float32), "log_step": np.ones(4, np.float32)}
    report = loadstone.convert(kept | cast, tmp_path / "cast.safetensors", **options)
    for name, values in loadstone.load(tmp_path / "cast.safetensors").items():
        assert_same(values, kept[name] if name in kept else cast[name].astype(np.float64))
    assert "recipe" in options or "global_step" in str(report.notes)


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "*.absmax"},
        {"include": "*.weight"},
        {"select": "model.layers.0.self_attn.k_proj.weight"},
        {"rename": [(r"\.weight$", ".kernel")]},
        {"recipe": Recipe([Rule("*.quant_map", drop=True), Rule("*", "*")])},
        {"recipe": Recipe([Rule("*proj.weight", "*proj.weight", transpose=True), Rule("*", "*")])},
    ],
)
def test_a_group_is_not_taken_apart(options, tmp_path):
    with pytest.raises(loadstone.MismatchError, match=r"k_proj\.weight'.*--dequantize"):
        loadstone.convert(DATA / "bnb-nf4/input", tmp_path / "out.safetensors", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"exclude": "*k_proj*"}, 0),
        ({"select": "model.layers"}, 6),
        ({"rename": [("k_proj", "key")]}, 6),
        ({"rename": [(r"\.", "/")]}, 6),
    ],
)
def test_a_whole_group_is_dropped_or_renamed_and_still_not_cast(options, count, tmp_path):
    target = tmp_path / "out.safetensors"
    loadstone.convert(DATA / "bnb-nf4/input", target, dtype="float64", **options)
    assert sum(values.dtype != np.float64 for values in loadstone.load(target).values()) == count
