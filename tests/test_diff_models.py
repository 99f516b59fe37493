"""What `diff` says of a fine-tune."""

import copy
import json

import numpy as np
import pytest
import torch
from support import run_cli

import loadstone


@pytest.fixture
def pair():
    rng = np.random.default_rng(0)
    names = [
        f"model.layers.{n}.{kind}.weight" for n in (0, 1, 10) for kind in ("q_proj", "up_proj")
    ]
    base = {name: rng.normal(size=(5, 4)).astype("f4") for name in ["embed.weight", *names]}
    tuned = {name: w * np.float32(1.5) if "q_proj" in name else w for name, w in base.items()}
    return base, tuned


def test_changes_are_rolled_up_by_layer_and_by_kind(pair):
    base, tuned = pair
    report = loadstone.diff(base, tuned)
    assert report.tensors["model.layers.1.q_proj.weight"].rel_l2 == pytest.approx(0.5)
    assert list(report.by_layer) == ["", *(f"model.layers.{n}" for n in (0, 1, 10))]
    q, up = (base[f"model.layers.10.{kind}_proj.weight"] for kind in ("q", "up"))
    expected = np.linalg.norm(q / 2) / np.linalg.norm([q, up])
    assert report.by_layer["model.layers.10"].rel_l2 == pytest.approx(expected)
    assert report.by_kind["q_proj.weight"].rel_l2 == pytest.approx(0.5)
    assert report.by_kind["up_proj.weight"].changed == 0
    assert set(report.frozen) == {name for name in base if "q_proj" not in name}


def test_filters(pair):
    assert loadstone.diff(*pair, exclude="*q_proj*").equal
    assert len(loadstone.diff(*pair, include=["model.layers.1", "embed.*"]).tensors) == 3
    with pytest.raises(loadstone.MismatchError, match=r"Try \*q_proj\*"):
        loadstone.diff(*pair, include="q_proj")
    with pytest.raises(loadstone.MismatchError, match="nothing to compare"):
        loadstone.diff(*pair, exclude="*")
    with pytest.warns(UserWarning, match="matched nothing"):
        loadstone.diff(*pair, exclude="typo")


def test_live_models(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    loadstone.save(model, tmp_path / "before.safetensors")
    tuned = copy.deepcopy(model)
    tuned[1].weight.data *= 2
    for before in (model, tmp_path / "before.safetensors"):
        report = loadstone.diff(before, tuned)
        assert report.tensors["1.weight"].rel_l2 == pytest.approx(1)
        assert set(report.frozen) == {"0.weight", "0.bias", "1.bias"}


def test_a_tensor_under_another_name(pair):
    base, _ = pair
    moved = {name.replace("embed", "wte"): w for name, w in base.items()}
    assert loadstone.diff(base, moved).renamed == {"embed.weight": "wte.weight"}
    moved["wte.weight"] = moved["wte.weight"].copy()
    moved["wte.weight"][2, 1] += 1
    assert loadstone.diff(base, moved).renamed == {}


def test_plain_values_count(tmp_path):
    files = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save({"w": torch.ones(2), "epoch": 1, "loss": float("nan"), "old": "x"}, files[0])
    torch.save({"w": torch.ones(2), "epoch": 2, "loss": float("nan")}, files[1])
    report = loadstone.diff(*files)
    assert not report.equal
    assert (report.values, report.values_only_a) == ({"epoch": (1, 2)}, {"old": "x"})
    assert loadstone.diff(*files, values=False).equal
    assert [run_cli("diff", *files, *f).exit_code for f in ([], ["--tensors-only"])] == [1, 0]


def test_the_command_shows_the_groups(pair, tmp_path):
    files = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    for state, file in zip(pair, files, strict=True):
        loadstone.save(state, file)
    lines = [line.split() for line in run_cli("diff", *files).stdout.splitlines()]
    assert ["q_proj.weight", "0.5", "3", "of", "3"] in lines and ["Frozen"] in lines
    printed = json.loads(run_cli("diff", *files, "--json").stdout)
    assert printed["by_kind"]["q_proj.weight"]["changed"] == 3


def test_many_small_tensors_give_the_figures_of_few(tmp_path):
    rng = np.random.default_rng(0)
    a = {f"w{n}": rng.normal(size=(n % 3 + 1, 4)).astype("f2") for n in range(600)}
    b = {name: w + np.float16(name.endswith("7")) for name, w in a.items()}
    b["w5"] = np.array([[np.nan, np.inf, 0, 1]] * 3, "f2")
    files = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    loadstone.save(a, files[0])
    loadstone.save(b, files[1])
    changes, summaries = loadstone.diff(*files).tensors, loadstone.stats(files[1]).tensors
    for name in ("w0", "w5", "w7", "w587"):
        for many, few in (
            (changes[name], loadstone.diff(*files, include=name).tensors[name]),
            (summaries[name], loadstone.stats(files[1], name).tensors[name]),
        ):
            for field in type(few).__dataclass_fields__:
                assert getattr(many, field) == pytest.approx(getattr(few, field)), (name, field)
    assert [run_cli("stats", file, "--fail-on-nan").exit_code for file in files] == [0, 1]
