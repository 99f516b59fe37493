"""Checkpoints of many small tensors, which take quicker paths."""

import json
import random

import pytest
import torch
from safetensors.torch import save, save_file
from support import assert_same, random_tensor, torch_bytes

import loadstone


@pytest.fixture(scope="module")
def state():
    rng = random.Random(0)
    shapes = [(), (0,), (3,), (2, 5), (9000,)]
    return {
        f'layers.{n}."é"': random_tensor(rng, rng.choice(shapes), rng.choice(["float32", "int8"]))
        for n in range(700)
    }


@pytest.mark.parametrize("source", ["m.pt", "m.safetensors"])
def test_they_are_written_as_the_reference_library_writes_them(tmp_path, state, source):
    torch.save(state, tmp_path / "m.pt")
    save_file(state, tmp_path / "m.safetensors", {"format": "pt"})
    loadstone.convert(tmp_path / source, tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == save(state, {"format": "pt"})
    loadstone.convert(tmp_path / source, tmp_path / "out.pt")
    assert len(loadstone.verify(tmp_path / "out.pt").checked) >= len(state) // 2
    for name, tensor in torch.load(tmp_path / "out.pt").items():
        assert_same(tensor, state[name])


def test_damage_in_one_is_found(tmp_path, state):
    marked = torch.full((4,), 77, dtype=torch.int8)
    data = torch_bytes({**state, "marked": marked}).replace(b"MMMM", b"MMMN")
    with pytest.raises(loadstone.DamagedError, match="tensor 'marked'"):
        loadstone.convert(data, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    "second",
    [
        {"dtype": "U8", "shape": [2], "data_offsets": [1, 3]},
        {"dtype": "U8", "shape": [2], "data_offsets": [2, 5]},
        {"dtype": "U8", "shape": "2", "data_offsets": [2, 4]},
        {"dtype": "U8", "shape": [[2]], "data_offsets": [2, 4]},
        {"dtype": "", "shape": [2], "data_offsets": [2, 4]},
        [2, 4],
    ],
)
def test_a_tensor_like_the_one_before_is_still_checked(second):
    first = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    header = json.dumps({"a": first, "b": second}).encode()
    with pytest.raises(loadstone.DamagedError):
        loadstone.open(len(header).to_bytes(8, "little") + header + bytes(5))
