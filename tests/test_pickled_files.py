"""joblib's dumps, files held as bytes in a pickle, several saves in one file, and whole objects."""

import enum
import io
import os
import pickle
import zipfile

import joblib
import numpy as np
import pytest
import safetensors.numpy
import torch
from omegaconf import OmegaConf
from support import CountingFile, assert_same, torch_bytes
from torch import nn

import loadstone
from loadstone import DamagedError, FormatError, LimitError, Limits
from loadstone._inspecting.scan import scan

WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)
STATE = {"w": torch.from_numpy(WEIGHT)}


class Call:
    def __reduce__(self):
        return os.getenv, ("HOME",)


class Booster:
    def __init__(self, handle):
        self.handle = handle


class Mode(enum.Enum):
    FAST = "fast"


def dumped(value, **options):
    buffer = io.BytesIO()
    joblib.dump(value, buffer, **options)
    return buffer.getvalue()


def written(write, *values, **options):
    buffer = io.BytesIO()
    write(buffer, *values, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "lzma", "xz"])
def test_joblib_arrays_are_those_that_joblib_loads(compress, protocol):
    arrays = {
        "c": WEIGHT,
        "fortran": np.asfortranarray(WEIGHT),
        "strided": WEIGHT[::2, ::3],
        "big": WEIGHT.astype(">i2"),
        "scalar": np.array(3.0),
        "empty": np.zeros((0, 2)),
    }
    others = {
        "text": np.array(["a", "bcd"]),
        "records": np.zeros(3, [("a", "f4"), ("b", "i8")]),
        "dates": np.array(["2020-01-01"], "M8[D]"),
        "objects": np.array([{"inner": WEIGHT}, None]),
    }
    data = dumped({**others, **arrays}, compress=compress, protocol=protocol)
    ours, theirs = loadstone.load(data), joblib.load(io.BytesIO(data))
    for name in arrays:
        assert_same(ours[name], theirs[name])
    assert ours["text"].tolist() == ["a", "bcd"]
    assert_same(ours["objects"][0]["inner"], WEIGHT)


@pytest.mark.parametrize("compress", [0, 3])
def test_scan_steps_over_joblibs_arrays(compress):
    assert scan(dumped([WEIGHT, np.array(["a"])], compress=compress)).clean
    for hostile in ([WEIGHT, Call()], [WEIGHT, np.array([Call()])]):
        report = scan(dumped(hostile, compress=compress))
        assert (report.unknown, report.problems) == (("os.getenv",), ())


FILES = {
    "torch": torch_bytes(STATE),
    "legacy": torch_bytes(STATE, _use_new_zipfile_serialization=False),
    "pickle": pickle.dumps({"w": WEIGHT}),
    "npz": written(np.savez_compressed, w=WEIGHT),
    "safetensors": safetensors.numpy.save({"w": WEIGHT}),
    "joblib": dumped({"w": WEIGHT}, compress=3),
}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("kind", FILES)
def test_a_checkpoint_held_as_bytes_is_opened(kind, protocol):
    data = FILES[kind]
    held = {"bytes": data, "array": bytearray(data), "id": b"PK", "plain": pickle.dumps([1] * 50)}
    held |= {"buffer": io.BytesIO(data)} if protocol > 1 else {}
    tree = loadstone.load(pickle.dumps(held, protocol))
    assert (tree.pop("id"), tree.pop("plain")) == (held["id"], held["plain"])
    for value in tree.values():
        assert_same(value["w"], WEIGHT)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("size", [1, 600])
def test_an_array_that_holds_a_file_stays_an_array(size, protocol):
    array = np.frombuffer(pickle.dumps(np.ones(size), 4), np.uint8).copy()
    assert_same(loadstone.load(pickle.dumps({"a": array}, protocol))["a"], array)


def test_a_held_checkpoint_is_not_read_until_it_is_asked_for(tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps([torch_bytes({"w": torch.ones(1 << 20)})]))
    with CountingFile(tmp_path / "m.pkl") as file:
        assert list(loadstone.open(file, limits=Limits(pickle_bytes=100_000))) == ["0.w"]
        assert file.bytes_read < 100_000


def test_bytes_that_loadstone_saved_come_back_as_bytes(tmp_path):
    loadstone.save({"held": FILES["torch"]}, tmp_path / "m.pt")
    assert loadstone.load(tmp_path / "m.pt") == {"held": FILES["torch"]}


def test_a_held_checkpoint_that_cannot_be_read_is_listed_and_raises():
    with (
        loadstone.open(torch_bytes({"held": FILES["torch"][:-100]})) as checkpoint,
        pytest.raises(DamagedError, match="holds as bytes"),
    ):
        checkpoint["held"].read()


def test_a_model_that_is_only_unknown_bytes_is_not_an_empty_checkpoint():
    with pytest.raises(FormatError, match="Booster"):
        loadstone.open(pickle.dumps(Booster(bytearray(b"{L\0\0" * 1000))))


def test_pickles_in_pickles_have_an_end():
    data = FILES["pickle"]
    for _ in range(30):
        data = pickle.dumps([data])
    with pytest.raises(LimitError, match="inside"):
        loadstone.open(data)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("inner", [pickle.dumps, torch_bytes, lambda v: dumped(v, compress=3)])
def test_scan_looks_into_held_bytes(inner, protocol):
    assert scan(pickle.dumps({"held": inner(Call())}, protocol)).unknown == ("os.getenv",)


SAVES = {
    "pickle": lambda value, file: pickle.dump({"w": value}, file),
    "joblib": lambda value, file: joblib.dump({"w": value}, file),
    "torch": lambda value, file: torch.save({"w": value}, file),
    "legacy": lambda v, file: torch.save({"w": v}, file, _use_new_zipfile_serialization=False),
    "npy": lambda value, file: np.save(file, value),
    "npz": lambda value, file: np.savez(file, w=value),
}


@pytest.mark.parametrize("second", SAVES)
@pytest.mark.parametrize("first", SAVES)
def test_every_save_in_a_file_is_read_and_scanned(first, second):
    file = io.BytesIO()
    for number, kind in enumerate((first, second, first)):
        SAVES[kind](WEIGHT + number, file)
    with loadstone.open(file) as checkpoint:
        assert [name[0] for name in checkpoint] == ["0", "1", "2"]
        for number, tensor in enumerate(checkpoint.values()):
            assert_same(tensor.read(), WEIGHT + number)
    with pytest.raises(DamagedError):
        loadstone.load(file.getvalue()[:-30])
    file.seek(0, io.SEEK_END)
    SAVES[second](np.array([Call()]), file)
    assert "os.getenv" in scan(file).unknown


def test_raw_data_after_a_header_is_not_an_empty_checkpoint():
    with pytest.raises(FormatError, match="2,400 bytes follow"):
        loadstone.open(pickle.dumps({"shape": (20, 30)}) + WEIGHT.tobytes())


def test_skipped_data_is_an_error_until_it_is_filled_in(tmp_path):
    path = tmp_path / "m.pt"
    with torch.serialization.skip_data():
        torch.save(STATE | {"zeros": torch.zeros(3)}, path)
    with loadstone.open(path) as checkpoint:
        assert checkpoint["w"].shape == WEIGHT.shape
        with pytest.raises(DamagedError, match="skip_data"):
            checkpoint["w"][0].read()
    header = zipfile.ZipFile(path).getinfo("m/data/0").header_offset
    with open(path, "r+b") as file:
        file.seek(header + 26)
        file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), io.SEEK_CUR)
        file.write(WEIGHT.tobytes())
    assert_same(loadstone.load(path)["w"], torch.load(path)["w"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
        self.again = self.body[0]
        self.register_buffer("table", torch.rand(2), persistent=False)
        self.cache, self.width = torch.rand(2), 4


@pytest.mark.parametrize("target", ["out.pt", "out.ckpt", "out.pth.tar"])
def test_a_pickled_module_converts_to_its_state_dict(tmp_path, target):
    model, fresh = Network(), Network()
    report = loadstone.convert(torch_bytes({"model": model, "epoch": 3}), tmp_path / target)
    saved = torch.load(tmp_path / target, weights_only=True)
    fresh.load_state_dict(saved["model"])
    for name, value in model.state_dict().items():
        assert_same(fresh.state_dict()[name], value)
    assert saved["epoch"] == 3
    assert "model.width" in report.left_out


@pytest.mark.parametrize("options", [{}, {"dtype": "float64", "exclude": "cache"}])
def test_a_modules_other_tensors_are_kept_out_of_its_state(tmp_path, options):
    model, fresh = Network(), Network()
    loadstone.convert(torch_bytes(model), tmp_path / "once.pt", **options)
    loadstone.convert(tmp_path / "once.pt", tmp_path / "twice.pt")
    loadstone.save(loadstone.load(tmp_path / "twice.pt", "torch"), tmp_path / "thrice.pt")
    for path in (tmp_path / f"{times}.pt" for times in ("once", "twice", "thrice")):
        for state in (torch.load(path, weights_only=True), loadstone.load(path, "torch")):
            fresh.load_state_dict(state)
            assert_same(state.table.float(), model.table)
        assert ("cache" in loadstone.open(path)) == (not options)
    report = loadstone.convert(torch_bytes(model), tmp_path / "flat.safetensors")
    assert {"table", "cache"} <= set(report.written)
    assert any("'table'" in note and "--exclude" in note for note in report.notes)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_pickled_settings_convert_to_their_values(tmp_path, suffix):
    plain = {
        "lr": 0.25,
        "net": {"widths": [4, {"a": None}], "none": []},
        "out": "${lr}",
        "b": "???",
    }
    settings = {"cfg": OmegaConf.create(plain), "mode": Mode.FAST, "on": torch.device("cuda", 1)}
    loadstone.convert(torch_bytes(STATE | settings), tmp_path / f"out{suffix}")
    tree = loadstone.load(tmp_path / f"out{suffix}")
    assert (tree["cfg"], tree["mode"], tree["on"]) == (plain, "fast", "cuda:1")


def test_a_long_list_of_numbers_counts_only_when_it_is_repeated():
    order, limits = [*range(70_000, 200_000)], Limits(names=1000, opcodes=150_000)
    assert loadstone.open(torch_bytes({"order": order}), limits=limits).tree["order"] == order
    with pytest.raises(LimitError, match="names"):
        loadstone.open(pickle.dumps([order, order]), limits=limits)


@pytest.mark.parametrize("write", [pickle.dumps, torch_bytes, lambda v: written(np.savez, **v)])
def test_tensors_with_data_pay_for_their_description(write):
    limits = Limits(opcodes=40_000)
    arrays = {f"id{n}": np.ones(16, np.float32) for n in range(1000)}
    assert len(loadstone.open(write(arrays), limits=limits)) == 1000
    with pytest.raises(LimitError, match="opcodes"):
        loadstone.open(write({name: a[:0] for name, a in arrays.items()}), limits=limits)
