"""raw, create and mode "r+", held against NumPy and the safetensors library."""

import errno
import json
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_same

import loadstone
from loadstone._engine import scatter
from loadstone._storage.descriptors import Descriptor
from loadstone._tensors import assign

VALUES = np.arange(6 * 7 * 8, dtype=np.float32).reshape(6, 7, 8)


@pytest.fixture(autouse=True)
def small_scratch(request, monkeypatch):
    if "in pieces" in request.node.name:
        monkeypatch.setattr(scatter, "_SCRATCH", 48)
        monkeypatch.setattr(assign, "PIECE", 64)


def with_checksums(folder, state):
    checkpointer = loadstone.Checkpointer(folder / "steps")
    checkpointer.save(1, state)
    checkpointer.wait()
    (path,) = (folder / "steps").rglob("*.safetensors")
    assert not loadstone.verify(path).unchecked
    return path


def random_index(rng, shape):
    def part(size):
        if size and rng.random() < 0.2:
            return rng.randrange(-size, size)
        ends = [rng.choice([None, None, rng.randint(-size - 1, size + 1)]) for _ in "ab"]
        return slice(*ends, rng.choice([1, 1, 1, 2, 3, -1, -2]))

    parts = [part(size) for size in shape[: rng.randint(0, len(shape))]]
    if rng.random() < 0.2:
        parts.insert(rng.randint(0, len(parts)), None)
    return (*parts, ...)


@pytest.mark.parametrize("kind", ["npy", "fortran", "big-endian", "checksums", "shards"])
def test_random_assignments_match_numpy(tmp_path, any_pieces, kind):
    rng, expected, name = random.Random(kind), VALUES.copy(), "tensor"
    state = {"before": np.ones(3, np.float32), name: expected, "zero": np.zeros(0), "z": VALUES[0]}
    if kind == "checksums":
        path = with_checksums(tmp_path, state)
    elif kind == "shards":
        loadstone.save(state, path := tmp_path / "m", max_shard_size=100)
    else:
        layouts = {"fortran": np.asfortranarray(VALUES), "big-endian": VALUES.astype(">f4")}
        np.save(path := tmp_path / "m.npy", layouts.get(kind, VALUES))
    with loadstone.open(path, "r+") as checkpoint:
        for _ in range(80):
            axes = [0, 1, 2]
            rng.shuffle(axes)
            ours, theirs = checkpoint[name].transpose(axes), expected.transpose(axes)
            first = random_index(rng, theirs.shape)
            ours, theirs = ours[first], theirs[first]
            index = random_index(rng, theirs.shape)
            shape = [rng.choice([size, size, 1]) for size in theirs[index].shape]
            values = np.random.default_rng(rng.randrange(99)).normal(
                size=shape[rng.randint(0, 2) :]
            )
            if rng.random() < 0.3:
                ours[index] += values
                theirs[index] += values
            else:
                ours[index] = theirs[index] = values
            assert_same(checkpoint[name].read(), expected)
    loadstone.verify(path)
    if path.suffix == ".npy":
        assert (np.load(path) == expected).all()
    else:
        for key, array in loadstone.load(path).items():
            assert_same(array, state[key])


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[1:], lambda t: t[:-1]),
        (np.s_[:-1], lambda t: t[1:]),
        (np.s_[:], lambda t: t[::-1]),
        (np.s_[:, :6], lambda t: t[:, :6].transpose(1, 0, 2)),
        (np.s_[1:], lambda t: t[0]),
        (np.s_[:], lambda t: t),
    ],
)
@pytest.mark.parametrize("second_handle", [False, True])
def test_values_may_overlap_the_target(tmp_path, any_pieces, target, source, second_handle):
    path, expected = with_checksums(tmp_path, {"w": VALUES}), VALUES.copy()
    files = sorted(os.listdir(path.parent))
    with loadstone.open(path, "r+") as checkpoint, loadstone.open(path) as other:
        w = checkpoint["w"]
        w[target] = source(other["w"] if second_handle else w)
        w[target] += source(w)
    expected[target] = source(expected)
    expected[target] += source(expected)
    assert_same(loadstone.load(path)["w"], expected)
    assert sorted(os.listdir(path.parent)) == files


def test_kinds_of_values_and_operators(tmp_path):
    expected = np.zeros((7, 3), ml_dtypes.bfloat16)
    with loadstone.raw(tmp_path / "t", (7, 3), "bf16", "w+") as t:
        t[0] = expected[0] = 0.1
        t[1] = expected[1] = [1, 2.5, True]
        t[2] = expected[2] = np.float64(7)
        t[3], expected[3] = torch.tensor([1.0, 2, 3], requires_grad=True), [1, 2, 3]
        t[4], expected[4] = torch.tensor([[[4, 5, 6]]]).bfloat16(), [4, 5, 6]
        t[5:], expected[5:] = loadstone.open({"x": VALUES})["x"][0, :3, :2].T, VALUES[0, :3, :2].T
        t.reshape(-1)[4] = expected.reshape(-1)[4] = -1
        for array in (t, expected):
            array *= 3
            array[1:] -= 0.25
            array[:, 1] /= 2
        assert_same(t.read(), expected)
    with loadstone.raw(tmp_path / "t", (), "uint8", "w+") as t:
        t[()] = 254
        t[...] += 3
        assert_same(t.read(), np.uint8(1))


@pytest.mark.parametrize("value", [np.ones(4), np.ones((2, 3)), "a", None, 300, 1j, [[1], [2, 3]]])
def test_values_that_do_not_fit_change_nothing(tmp_path, value):
    with loadstone.raw(tmp_path / "t", 3, "uint8", "w+") as t:
        with pytest.raises(loadstone.MismatchError, match=str(tmp_path / "t")):
            t[:] = value
        with pytest.raises(loadstone.MismatchError, match="Cast the values"):
            t[:] += 0.5
    assert (tmp_path / "t").read_bytes() == bytes(3)


def test_raw_files(tmp_path):
    path = tmp_path / "new" / "ones"
    loadstone.raw(path, (100,), "float32", "w+")[:] = 1
    assert path.read_bytes() == np.ones(100, "<f4").tobytes() and path.stat().st_size == 400
    reader, writer = (loadstone.raw(path, (10, 10), np.float32, mode) for mode in ("r", "r+"))
    writer[2:4, 5] = 9
    assert reader[1:5, 5].read().tolist() == [1, 9, 9, 1]
    with pytest.raises(loadstone.LoadstoneError, match="not open for writing"):
        reader[0] = 0
    writer.close()
    with pytest.raises(loadstone.LoadstoneError, match="closed"):
        writer[0] = 0
    for mode in ("r", "r+"):
        with pytest.raises(loadstone.MismatchError, match="404 bytes, and the file has 400"):
            loadstone.raw(path, 101, "float32", mode)
        with pytest.warns(UserWarning, match="only its start"):
            assert loadstone.raw(path, 2, "float32", mode).read().tolist() == [1, 1]
        with pytest.raises(FileNotFoundError):
            loadstone.raw(tmp_path / "missing", 1, "float32", mode)
    for arguments in [(-1, "int8", "w+"), (1.5, "int8", "w+"), (1, "oak", "w+"), (1, "int8", "a")]:
        with pytest.raises(loadstone.LoadstoneError):
            loadstone.raw(path, *arguments)
    assert path.stat().st_size == 400
    assert not loadstone.raw(path, 5, "int16", "w+").read().any() and path.stat().st_size == 10
    assert loadstone.raw(path, (0, 3), "int16", "w+").read().shape == (0, 3)
    with pytest.raises(loadstone.SourceError, match="changed"):
        reader.read()
    with pytest.raises(loadstone.SourceError, match="not a regular file"):
        loadstone.raw(tmp_path, 1, "int8", "w+")


def test_create_equals_the_reference_library(tmp_path):
    arrays = {"w": VALUES, "n": np.array(3), "e": np.zeros((0, 2), "i1"), "rest": np.zeros(4, "?")}
    path, specs = tmp_path / "m.safetensors", {k: (a.shape, a.dtype) for k, a in arrays.items()}
    with loadstone.create(path, specs, metadata={"format": "pt"}) as out:
        for row in range(6):
            out["w"][row] = VALUES[row]
        out["n"][...] = out["e"][...] = 3
        assert_same(out["w"].read(), VALUES)
        assert not path.exists()
    assert path.read_bytes() == safetensors.numpy.save(arrays, {"format": "pt"})
    assert os.listdir(tmp_path) == [path.name]
    with pytest.raises(loadstone.LoadstoneError, match="closed"):
        out["w"][0] = 1


@pytest.mark.parametrize("error", [ValueError("mine"), OSError(5, "mine"), KeyboardInterrupt()])
def test_create_leaves_the_old_file_if_the_block_fails(tmp_path, error):
    (path := tmp_path / "m.safetensors").write_bytes(b"old")
    with pytest.raises(type(error)) as caught, loadstone.create(path, {"w": (2, "int8")}) as out:
        out["w"][:] = 1
        raise error
    assert caught.value is error
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("m.pt", {"w": (2, "int8")}),
        ("m", {"w": (2, "complex128")}),
        ("m", {"w": (2, "float4_e2m1fn")}),
        ("m", {"w": ((2, -1), "int8")}),
        ("m", {"w": (2, 3)}),
        ("m", {"w": 2}),
        ("m", {1: (2, "int8")}),
        ("m", {"__metadata__": (2, "int8")}),
    ],
)
def test_create_refuses_before_it_writes(tmp_path, name, specs):
    with pytest.raises(loadstone.LoadstoneError):
        loadstone.create(tmp_path / name, specs)
    assert not os.listdir(tmp_path)


def test_memory_stays_fixed(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone._engine.sweep.local_threads", lambda: 2)
    with loadstone.create(tmp_path / "m", {"w": ((4096, 4096), "float32")}) as out:
        w = out["w"]
        tracemalloc.start()
        w[:] = np.arange(4096, dtype=np.float32)
        w[:, ::2] += 1
        w[:] = w.T
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert w[-3:, 7].read().tolist() == [4093, 4095, 4095]
    assert peak < 48 << 20  # the tensor is 64 MiB


def test_what_cannot_be_edited(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    np.savez(tmp_path / "m.npz", w=VALUES)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": "m.pt"}}))
    for name in ("m.pt", "m.npz", "index.json"):
        with pytest.raises(loadstone.FormatError, match="cannot be edited in place"):
            loadstone.open(tmp_path / name, "r+")
    loadstone.save({"w": VALUES}, path := tmp_path / "m.safetensors")
    before = path.read_bytes()
    for source in (before, {"w": VALUES}, loadstone.open(path)):
        with pytest.raises(loadstone.LoadstoneError, match="local file"):
            loadstone.open(source, "r+")
        with pytest.raises(loadstone.LoadstoneError, match="'w' is not open for writing"):
            loadstone.open(source)["w"][0] = 1
    with loadstone.open(path, "r+") as checkpoint:
        for view in (checkpoint["w"].astype("int8"), checkpoint["w"].T.reshape(-1)):
            with pytest.raises(loadstone.LoadstoneError, match="plain slice"):
                view[0] = 1
        assert path.read_bytes() == before
        loadstone.save({"v": VALUES + 1}, path)
        with pytest.raises(loadstone.SourceError, match="changed or replaced"):
            checkpoint["w"][0] = 0
    assert_same(loadstone.load(path)["v"], VALUES + 1)


def test_edits_give_the_file_that_saving_would(tmp_path):
    def state(w):
        return {"m": {"w": w, "tied": w, 'é"\\': VALUES[0]}, "a": np.arange(3), "step": 7}

    path, expected = with_checksums(tmp_path / "1", state(VALUES)), VALUES.copy()
    with loadstone.open(path, "r+") as checkpoint:
        checkpoint.subtree("m")["tied"][2, ::3] = expected[2, ::3] = -1
        assert_same(checkpoint["m.w"].read(), expected)
    assert path.read_bytes() == with_checksums(tmp_path / "2", state(expected)).read_bytes()


def test_a_header_that_another_tool_laid_out(tmp_path):
    path = with_checksums(tmp_path, {"wé": VALUES, "b": VALUES[0]})
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text = json.dumps(json.loads(data[8:end]), indent=1, sort_keys=True).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with loadstone.open(path, "r+") as checkpoint:
        checkpoint["wé"][0] = 5
        checkpoint["b"][0] = 6
    assert len(loadstone.verify(path).checked) == 2
    assert (safetensors.numpy.load_file(path)["wé"][0] == 5).all()


def test_an_edit_hides_no_damage(tmp_path):
    path = with_checksums(tmp_path, {"w": VALUES, "step": 1234})
    good = path.read_bytes()
    path.write_bytes(good[:-1] + b"?")
    with loadstone.open(path, "r+", verify=False) as checkpoint:
        checkpoint["w"][0] = 1
        checkpoint["w"][:] += 1
        with pytest.raises(loadstone.DamagedError):
            loadstone.verify(path)
        checkpoint["w"][:] = VALUES
    assert path.read_bytes() == good
    path.write_bytes(good.replace(b"1234", b"1235"))
    with pytest.raises(loadstone.DamagedError, match="header"):
        loadstone.open(path, "r+", verify=False)


def test_checksums_stay_true_when_a_write_fails(tmp_path, monkeypatch, tiny_pieces):
    path, write, calls = with_checksums(tmp_path, {"w": VALUES}), Descriptor.write, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(Descriptor, "write", failing)
    full = pytest.raises(loadstone.SourceError, match="Free some space")
    with loadstone.open(path, "r+") as checkpoint, full:
        checkpoint["w"][:] = -1
    assert 0 < (loadstone.load(path)["w"] == -1).sum() < VALUES.size


def test_threads_lose_no_update(tmp_path):
    path = with_checksums(tmp_path, {"w": np.zeros((50, 4)), "b": np.ones(9)})
    with loadstone.open(path, "r+") as checkpoint, ThreadPoolExecutor(4) as pool:

        def add(number):
            checkpoint["w"][:, number % 4] += 1
            assert checkpoint["b"].read().all()

        list(pool.map(add, range(100)))
    assert (loadstone.load(path)["w"] == 25).all()


@pytest.mark.skipif(sys.platform == "win32", reason="edits by several processes need flock")
def test_processes_lose_no_update(tmp_path):
    script = "import pickle, sys\nt = pickle.load(sys.stdin.buffer)\nfor _ in range(300): t += 1"
    with loadstone.create(tmp_path / "m", {"w": ((50, 2), "int32")}) as out:

        def work(column):
            view = pickle.dumps(out["w"][:, column])
            subprocess.run([sys.executable, "-c", script], input=view, check=True)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [0, 1, 1]))
    assert (loadstone.load(tmp_path / "m")["w"] == [300, 600]).all()


def test_a_second_handle_does_not_write_stale_checksums(tmp_path):
    path = with_checksums(tmp_path, {"a": VALUES, "b": VALUES + 1})
    with loadstone.open(path, "r+") as first, loadstone.open(path, "r+") as second:
        first["a"][0] = 0
        with pytest.raises(loadstone.SourceError, match="Open it again"):
            second["b"][0] = 0
    loadstone.verify(path)


def test_raw_does_not_take_big_endian_values_for_little(tmp_path):
    np.ones(4, ">f4").tofile(tmp_path / "big.bin")
    with pytest.raises(ValueError, match="little-endian"):
        loadstone.raw(tmp_path / "big.bin", 4, np.dtype(">f4"))
