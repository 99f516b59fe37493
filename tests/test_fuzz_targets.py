"""Every fuzz target has seeds, and a few changed values in its JSON files give no crash."""

import contextlib
import random
from pathlib import Path

import pytest

import loadstone

ROOT = Path(__file__).parent.parent
FOLDERS = [
    "zero",
    "fsdp",
    "meta",
    "megatron",
    "orbax",
    "ocdbt",
    "quantized",
    "ranks",
    "archive",
    "adapter",
    "hub",
]


@pytest.mark.parametrize("trials", [3, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", FOLDERS)
@pytest.mark.filterwarnings("ignore")
def test_a_target(target, trials, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from fuzz.targets import TARGETS, mutate_json

    seeds, rng = TARGETS[target]([ROOT / "tests" / "data"], tmp_path), random.Random(target)
    assert seeds
    for data, attempt in seeds:
        for _ in range(trials if data.lstrip().startswith(b"{") else 1):
            with contextlib.suppress(loadstone.LoadstoneError):
                attempt(mutate_json(data, rng) or data)
