"""PyTorch's containers and pickles, against torch itself."""

import argparse
import collections
import dataclasses
import io
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from support import CountingFile, assert_same, random_tensor, torch_bytes
from torch import nn

import loadstone

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Slotted:
    mean: torch.Tensor
    window: int


class Settings(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__.update(values)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("container", ["torch-zip", "torch-legacy", "pickle"])
def test_every_container_with_every_protocol(container, protocol):
    state = {
        "w": torch.randn(30, 40).T,
        "array": np.asfortranarray(np.random.default_rng(0).random((20, 30))),
        "swapped": np.arange(300, dtype=">i4"),
        "values": [1, -(2**70), 0.5, None, True, "é", b"\0\xff", {1, 2}, (1j, range(3))],
    }
    if container == "pickle":
        data = pickle.dumps(state, protocol)
    else:
        new = container == "torch-zip"
        data = torch_bytes(state, pickle_protocol=protocol, _use_new_zipfile_serialization=new)
    assert loadstone.open(data).format == container
    loaded = loadstone.load(data, "torch")
    assert_same(loaded["w"], state["w"])
    assert_same(loaded["array"], state["array"])
    assert_same(loaded["swapped"], np.arange(300, dtype="i4"))
    assert loaded["values"] == state["values"]
    assert isinstance(loaded["array"], torch.Tensor if container == "pickle" else np.ndarray)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_come_back_as_pickle_gives_them(protocol):
    value = {
        "text": ["", "a\nb\\", "\ud800", "x" * 70_000, "权" * 300],
        "numbers": [0, 255, 65535, -1, 2**31, 2**64, -(2**4000), 1e-300, float("inf")],
        "bytes": [b"", b"\x80" * 300, bytearray(b"abc")],
        "containers": [(), (1,), (1, 2, 3), (1, 2, 3, 4), frozenset([1]), list(range(3000))],
        "collections": [collections.Counter("aab"), collections.deque([1, 2], 5)],
        "ordered": collections.OrderedDict(b=1, a=2),
        "scalars": [np.float32(0.1), np.int64(-7), np.bool_(True)],
        (1, "key"): collections.defaultdict(list, a=[1]),
    }
    loaded = loadstone.load(pickle.dumps(value, protocol))
    assert repr(loaded) == repr(value)


def test_a_training_checkpoint_loads_as_torch_loads_it():
    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "dtype": torch.half}
    loaded = loadstone.load(torch_bytes(state), "torch")
    torch.testing.assert_close(loaded["model"], state["model"], rtol=0, atol=0)
    assert loaded["model"]._metadata == state["model"]._metadata
    assert loaded["model"]["0.weight"] is loaded["model"]["2.weight"]
    assert loaded["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert_same(
        loaded["optimizer"]["state"][0]["exp_avg"], optimizer.state_dict()["state"][0]["exp_avg"]
    )
    assert loaded["dtype"] is torch.half


def test_a_whole_module_is_named_as_its_state_dict():
    model = tied_model()
    checkpoint = loadstone.open(torch_bytes(model))
    assert list(checkpoint) == list(model.state_dict())
    assert checkpoint.tied == [["0.weight", "2.weight"]]
    record = loadstone.load(torch_bytes(model), "torch")
    assert record._type_name == "torch.nn.modules.container.Sequential"
    assert_same(record[1].running_var, model[1].running_var)
    assert record[2].in_features == 3


def test_objects_are_inert_records_that_read_like_the_originals():
    ones = torch.ones(2)
    state = {
        "args": argparse.Namespace(lr=0.1, weight=ones),
        "pair": Pair(1, ones + 1),
        "slotted": Slotted(ones + 2, 4),
        "config": Settings(depth=2, scale=ones + 3),
    }
    state["args"].everything = state
    checkpoint = loadstone.open(torch_bytes(state))
    assert list(checkpoint) == ["args.weight", "pair.1", "slotted.mean", "config.scale"]
    assert checkpoint.extras == {
        "args.lr": 0.1,
        "pair.0": 1,
        "slotted.window": 4,
        "config.depth": 2,
    }
    loaded = loadstone.load(checkpoint)
    assert isinstance(loaded["args"], loadstone.Opaque)
    assert (loaded["args"].lr, loaded["config"]["depth"], loaded["slotted"].window) == (0.1, 2, 4)
    assert loaded["args"].everything is loaded
    assert_same(loaded["pair"]._args[1], ones + 1)
    with pytest.raises(AttributeError, match="Namespace has no attribute 'other'"):
        _ = loaded["args"].other


def test_names_that_collide_are_numbered(tmp_path):
    state = {"a.b": torch.zeros(1), "a": {"b": torch.ones(1)}, 1: torch.ones(2), "1": torch.ones(3)}
    loadstone.convert(torch_bytes(state), tmp_path / "out.safetensors")
    for source in (torch_bytes(state), tmp_path / "out.safetensors"):
        checkpoint = loadstone.open(source)
        assert list(checkpoint) == ["a.b", "a.b#2", "1", "1#2"]
        assert_same(checkpoint["a.b#2"].read(), state["a"]["b"])
    loadstone.convert(checkpoint, tmp_path / "part.safetensors", include="*#2")
    assert set(loadstone.open(tmp_path / "part.safetensors")) == {"a.b#2", "1#2"}


def test_tensors_that_are_attributes_of_tensors_are_kept(tmp_path):
    weight = nn.Parameter(torch.ones(2))
    weight.scale = torch.full((1,), 3.0)
    data = torch_bytes({"w": weight})
    assert_same(loadstone.load(data, "torch")["w"].scale, weight.scale)
    loadstone.convert(data, tmp_path / "out.safetensors")
    assert set(loadstone.load(tmp_path / "out.safetensors")) == {"w", "w.scale"}


def test_slices_of_one_storage_are_not_ties():
    base = torch.arange(6.0)
    state = {"a": base[:3], "b": base[3:], "c": base[:3], "empty": base[:0], "void": base[:0]}
    assert loadstone.open(torch_bytes(state)).tied == [["a", "c"]]


def test_conjugated_and_negated_views():
    z = torch.randn(3, 4, dtype=torch.complex64)
    state = {"z": z, "conj": z.mH, "neg": z.clone().conj().imag, "both": z.conj()._neg_view()}
    for name, value in loadstone.load(torch_bytes(state)).items():
        assert_same(value, state[name].resolve_conj().resolve_neg())


def test_a_deflated_archive_reads_in_any_order(any_pieces):
    tensor = random_tensor(random.Random(0), [40, 50], "int16")
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(torch_bytes({"w": tensor}))) as old,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(f"a folder/{name}", old.read(name))
        new.comment = b"repacked" * 100
    lazy = loadstone.open(packed)["w"]
    assert_same(lazy.T.read(), tensor.T)
    for row in (39, 0, 20):
        assert_same(lazy[row].read(), tensor[row])


def test_only_what_is_asked_for_is_read(tmp_path):
    torch.save({"a": torch.zeros(500, 4096), "b": torch.zeros(500, 4096)}, tmp_path / "m.pt")
    with CountingFile(tmp_path / "m.pt") as file, loadstone.open(file) as checkpoint:
        assert file.bytes_read < 4096
        part = checkpoint["b"][:, :512].T.astype("bfloat16")
        assert file.bytes_read < 4096
        part.read()
        assert file.bytes_read < 4200 + 500 * 512 * 4


def test_a_mapped_load_is_copy_on_write(tmp_path):
    state = {"w": torch.randn(100, 100).bfloat16(), "t": torch.randn(3, 4).T}
    torch.save(state, tmp_path / "m.pt")
    first = loadstone.load(tmp_path / "m.pt", "torch", mmap=True)
    assert_same(first["t"], state["t"])
    first["w"].zero_()
    assert_same(loadstone.load(tmp_path / "m.pt", "torch", mmap=True)["w"], state["w"])


@pytest.mark.slow
def test_a_member_above_4_gib(tmp_path):
    big = torch.arange(2**29 + 1000, dtype=torch.int64)
    torch.save({"big": big, "after": torch.arange(5)}, tmp_path / "big.pt")
    loadstone.convert(tmp_path / "big.pt", tmp_path / "big.safetensors")
    assert loadstone.verify(tmp_path / "big.pt").checked == ("big", "after")
    from safetensors.torch import load_file

    for load, name in (
        (load_file, "big.safetensors"),
        (lambda p: loadstone.load(p, "torch"), "big.pt"),
    ):
        loaded = load(tmp_path / name)
        assert torch.equal(loaded["big"], big)
        assert loaded["after"].tolist() == [0, 1, 2, 3, 4]
        del loaded
        (tmp_path / name).unlink()


def test_a_traced_graph_module_is_named_as_its_state_dict():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))
    checkpoint = loadstone.open(torch_bytes(model))
    assert list(checkpoint) == list(model.state_dict())
    for name, tensor in model.state_dict().items():
        assert_same(checkpoint[name].read(), tensor)


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("kind", ["Double", "Float", "Half", "Long", "Char", "Byte"])
def test_an_early_plain_pickle_gives_its_storage_as_a_list(kind):
    storage = f"ctorch\n{kind}Storage\n".encode() + b"](K\1K\2K\3K\4K\5e\x85R"
    data = b"\x80\2ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\1K\2\x85K\2\x85tR."
    assert_same(loadstone.load(data), pickle.loads(data))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_csr_as_torch_1_11_spelled_it():
    dense = torch.eye(3)[:2]
    data = torch_bytes(dense.to_sparse_csr(), _use_new_zipfile_serialization=False)
    assert_same(loadstone.load(data.replace(b"_sparse_tensor", b"_sparse_csr_tensor")), dense)


@pytest.mark.parametrize("protocol", [2, 4])
def test_numpy_scalars_keep_their_values(protocol):
    numbers = [np.float32(0.1), np.bool_(True), np.uint64(2**63), np.complex64(1j)]
    texts = [np.str_("\ufeffé\U0001f600"), np.str_("a\0b"), np.bytes_(b"\xff")]
    loaded = loadstone.load(pickle.dumps(numbers + texts, protocol))
    assert loaded == numbers + texts
    assert list(map(type, loaded[:4])) == list(map(type, numbers))


def test_an_unzipped_checkpoint_is_named_as_one(tmp_path):
    zipfile.ZipFile(io.BytesIO(torch_bytes({"w": torch.ones(2)}))).extractall(tmp_path)
    with pytest.raises(loadstone.FormatError, match="was unzipped"):
        loadstone.open(tmp_path / "archive")


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_packages_and_exported_programs_are_named(tmp_path):
    with torch.package.PackageExporter(tmp_path / "package.pt") as exporter:
        exporter.extern("torch.**")
        exporter.save_pickle("model", "data.pkl", {"w": torch.ones(2)})
    with pytest.raises(loadstone.FormatError, match=r"torch\.package archive"):
        loadstone.open(tmp_path / "package.pt")
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    with pytest.raises(loadstone.FormatError, match=r"torch\.export"):
        loadstone.open(tmp_path / "model.pt2")


def test_python_2_strings_in_protocol_0():
    data = rb"""(lp0
S'a\x00\n\\q\'\303\251'
aS"\xff"
a."""
    assert loadstone.load(data) == ["a\0\n\\q'é", "\xff"]


@pytest.mark.parametrize("odd", ["nothing", "name", "shape"])
def test_a_long_state_dict_reads_as_torch_loads_it(odd):
    rng, base = random.Random(0), torch.arange(24.0).reshape(2, 3, 4)
    kinds = [
        lambda: base.clone(),
        lambda: base.to(torch.bfloat16).reshape(1, 2, 3, 4),
        lambda: base.clone().permute(2, 0, 1),
        lambda: base.clone()[1],
        lambda: base.clone()[:0],
        lambda: torch.tensor(rng.random()),
        lambda: torch.rand(300, requires_grad=True),
    ]
    state = {f"layer.{n}.r": rng.choice(kinds)() for n in range(400)}
    state |= {
        "view": state["layer.200.r"].detach(),
        "same": state["layer.300.r"],
        "layer.350.r2": 1,
    }
    state |= {f"é{n}" if odd == "name" else f"more.{n}": base + n for n in range(50)}
    data = torch_bytes({"state": state, "names": list(state)})
    if odd == "shape":  # Python's own pickles never refer again to a tensor's shape
        records = zipfile.ZipFile(io.BytesIO(data))
        pickled = records.read("archive/data.pkl")
        last_tuple = pickled[pickled.rindex(b"\x87r") + 2 :][:4]
        pickled = pickled[:-1] + b"j" + last_tuple + b"0."
        with zipfile.ZipFile(changed := io.BytesIO(), "w") as archive:
            for name in records.namelist():
                archive.writestr(name, pickled if name.endswith(".pkl") else records.read(name))
        data = changed.getvalue()
    ours = loadstone.load(data, "torch")
    assert list(ours["state"]) == ours["names"] == list(state)
    assert ours["state"]["same"] is ours["state"]["layer.300.r"]
    for name, tensor in state.items():
        assert_same(ours["state"][name], tensor)
