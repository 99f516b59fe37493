"""The drop-in functions, beside those that they replace."""

import argparse
import datetime as dt
import io
import pickle
import types
import uuid
from collections import OrderedDict
from decimal import Decimal
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, torch_bytes

import loadstone
from loadstone.compat import load_file, safe_open, save_file, torch_load

VALUES = {
    "args": argparse.Namespace(lr=0.1, root=Path("/data/x"), inner=types.SimpleNamespace(a=[1])),
    "paths": [PureWindowsPath("C:/runs"), Path("relative")],
    "times": [dt.date(2024, 2, 29), dt.datetime(2024, 1, 2, 3, tzinfo=dt.UTC), dt.timedelta(3)],
    "others": (Decimal("1.10"), uuid.UUID(int=7), torch.float16, torch.device("cpu"), {1, 2}),
}


class Custom:
    pass


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_load_gives_what_torch_does(tmp_path, zipped):
    weight = torch.randn(3, 4).bfloat16()
    state = {"model": OrderedDict(a=weight, b=weight), "array": np.arange(3), **VALUES}
    state["held"] = argparse.Namespace(mean=torch.ones(2))
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    for options in ({}, {"map_location": "cpu", "weights_only": True}, {"mmap": True}):
        loaded = torch_load(tmp_path / "a.pt", **options)
        assert {key: loaded[key] for key in VALUES} == VALUES
        assert type(loaded["model"]) is OrderedDict and type(loaded["array"]) is np.ndarray
        assert loaded["model"]["a"] is loaded["model"]["b"]
        assert_same(loaded["model"]["a"], weight)
        assert_same(loaded["held"].mean, torch.ones(2))


def test_saves_that_follow_one_another_in_a_file_object():
    buffer = io.BytesIO()
    buffer.write(b"header")
    for number in range(2):
        torch.save({"n": torch.tensor(number)}, buffer, _use_new_zipfile_serialization=False)
    buffer.seek(6)
    assert [torch_load(buffer)["n"].item() for _ in range(2)] == [0, 1] and not buffer.read()
    assert torch_load(io.BytesIO(torch_bytes(torch.tensor(3)))).item() == 3


@pytest.mark.parametrize("count", [2, 400])
def test_map_location_knows_the_saved_devices(monkeypatch, count):
    tags = ["cuda:1", "cpu"]
    monkeypatch.setattr(torch.serialization, "location_tag", lambda s: tags[s.nbytes() == 4])
    data = torch_bytes({f"w{n}": torch.ones(2 - n % 2) for n in range(count)})

    def devices(map_location):
        loaded = torch_load(io.BytesIO(data), map_location)
        return [tensor.device.type for tensor in loaded.values()][-2:]

    assert devices({"cuda:1": "meta"}) == ["meta", "cpu"]
    assert devices(torch.device("meta")) == ["meta", "meta"]
    assert devices(lambda storage, location: storage) == ["cpu", "cpu"]
    on_meta = torch.UntypedStorage(0, device="meta")
    assert devices(lambda storage, tag: None if tag == "cpu" else on_meta) == ["meta", "cpu"]
    assert devices(None) == ["cuda" if torch.cuda.device_count() > 1 else "cpu", "cpu"]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ({}, {"pickle_module": pickle}, "pickle_module"),
        ({}, {"encoding": "latin1"}, "encoding='latin1'"),
        (torch.ones(1), {"map_location": "nowhere"}, "nowhere"),
        (torch.nn.Linear(1, 1), {}, "cannot give a torch.nn.modules.linear.Linear"),
        ([Custom()], {"weights_only": True}, "Custom with weights_only"),
        ({"w": torch.eye(2).to_sparse()}, {}, "'w' as a sparse"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(value, options, message):
    with pytest.raises(loadstone.LoadstoneError, match=message):
        torch_load(io.BytesIO(torch_bytes(value)), **options)


@pytest.mark.parametrize("count", [1, 400])
def test_parameters_and_gradients_are_as_saved(count):
    parameter = torch.nn.Parameter(torch.ones(2))
    state = {f"w{n}": torch.ones(2, requires_grad=n % 7 == 0) for n in range(count)}
    state |= {"p": parameter, "again": parameter, "data": parameter.data}
    state["frozen"] = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    loaded = torch_load(io.BytesIO(torch_bytes(state)))
    for name, tensor in state.items():
        assert (type(loaded[name]), loaded[name].requires_grad) == (
            type(tensor),
            tensor.requires_grad,
        )
    assert loaded["p"] is loaded["again"]


def test_other_objects_are_inert():
    assert type(torch_load(io.BytesIO(torch_bytes([Custom()])))[0]) is loadstone.Opaque


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_the_functions_of_safetensors(tmp_path, metadata):
    state = {"z": torch.randn(4, 6).half(), "a": torch.arange(5), "flag": torch.tensor(True)}
    save_file(state, tmp_path / "ours.bin", metadata)
    safetensors.torch.save_file(state, tmp_path / "theirs", metadata)
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "theirs").read_bytes()
    torch.testing.assert_close(load_file(tmp_path / "theirs"), state)
    for framework in ("pt", "np"):
        with (
            safe_open(tmp_path / "theirs", framework) as ours,
            safetensors.safe_open(tmp_path / "theirs", framework) as theirs,
        ):
            for method in ("keys", "offset_keys", "metadata"):
                assert getattr(ours, method)() == getattr(theirs, method)()
            assert_same(ours.get_tensor("a"), theirs.get_tensor("a"))
            mine, other = ours.get_slice("z"), theirs.get_slice("z")
            assert (mine.get_shape(), mine.get_dtype()) == (other.get_shape(), other.get_dtype())
            assert_same(mine[1:3, :4], other[1:3, :4])
            assert type(mine[0]) is type(other[0])


def test_the_functions_of_safetensors_refuse_what_it_would(tmp_path):
    with pytest.raises(loadstone.MismatchError, match="'step' is a int"):
        save_file({"step": 1}, tmp_path / "a.safetensors")
    weight = torch.ones(2)
    save_file({"a": weight, "b": weight}, tmp_path / "a.safetensors")
    assert list(safetensors.torch.load_file(tmp_path / "a.safetensors")) == ["a", "b"]
    for arguments in (["tf"], ["np", "cuda"]):
        with pytest.raises(ValueError, match=arguments[-1]):
            safe_open(tmp_path / "a.safetensors", *arguments)
