"""Keras files, and the ways in which HDF5 can store a dataset."""

import io
import pickle
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from support import CountingFile, assert_same

import loadstone

DATA = Path(__file__).parent / "data/keras"
NAMES = [f"layers/{layer}/vars/{index}" for layer in ("dense", "dense_1") for index in (0, 1)]
VALUES = np.random.default_rng(0).normal(size=(9, 11)) * 50


def check_model(source):
    with loadstone.open(source) as checkpoint, np.load(DATA / "values.npz") as values:
        assert (checkpoint.format, list(checkpoint)) == ("keras", NAMES)
        for index, name in enumerate(NAMES):
            dtype = ml_dtypes.bfloat16 if index < 2 else np.float32
            assert_same(checkpoint[name].read(), values[f"arr_{index}"].astype(dtype))
        return checkpoint.metadata


def test_an_archive():
    metadata = check_model(DATA / "model.keras")
    assert metadata["keras_version"].startswith("3.")
    assert "Sequential" in metadata["model_config"]
    assert list(loadstone.verify(DATA / "model.keras").checked) == NAMES


def test_a_deflated_archive(tmp_path):
    with (
        zipfile.ZipFile(DATA / "model.keras") as old,
        zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    check_model(tmp_path / "m.keras")


def test_shards(tmp_path):
    for path in DATA.glob("sharded*"):
        shutil.copy(path, tmp_path)
    check_model(tmp_path / "sharded.weights.json")
    check_model(tmp_path)
    (tmp_path / "sharded_00001.weights.h5").unlink()
    with pytest.raises(FileNotFoundError, match="sharded_00001"):
        loadstone.open(tmp_path / "sharded.weights.json")


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (4, 3)}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}],
)
@pytest.mark.parametrize("block", [0, 512, 2048])
def test_layouts_and_dtypes(tmp_path, options, block):
    codes = ["<f2", "<f4", ">f8", ">i2", "u1", "?", "<c8", ml_dtypes.bfloat16]
    with h5py.File(tmp_path / "w.h5", "w", userblock_size=block) as file:
        for index, code in enumerate(codes):
            dataset = file.create_dataset(f"g/{index}", data=VALUES.astype(code), **options)
        dataset.attrs["dtype"] = "bfloat16"
    with loadstone.open(tmp_path / "w.h5") as checkpoint:
        for index, code in enumerate(codes):
            expected = VALUES.astype(np.dtype(code).newbyteorder("=") if index < 7 else code)
            tensor = pickle.loads(pickle.dumps(checkpoint[f"g/{index}"]))
            assert_same(tensor.read(), expected)
            assert_same(tensor[::-2, 3:].T.read(), expected[::-2, 3:].T)


def test_odd_datasets(tmp_path, any_pieces):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.attrs.update(backend="jax", names=[b"a", b"b"], count=3)
        file["scalar"], file["empty"], file["text"] = 2.5, np.zeros((0, 3)), "words"
        file["null"], file["record"] = h5py.Empty("f4"), np.zeros(2, "i4,f4")
        file.create_dataset("unwritten", (5, 9), "f4", fillvalue=7)
        file.create_dataset("huge", (1 << 20, 1 << 20), "f4", chunks=True)
    with loadstone.open(tmp_path / "w.h5") as checkpoint:
        assert checkpoint.metadata == {"backend": "jax", "names": ["a", "b"], "count": 3}
        assert checkpoint.extras == {"text": "words"}
        assert_same(checkpoint["scalar"].read(), np.array(2.5))
        assert_same(checkpoint["empty"].read(), np.zeros((0, 3)))
        assert_same(checkpoint["unwritten"].read(), np.full((5, 9), 7, "f4"))
        with pytest.raises(loadstone.LimitError):
            checkpoint["huge"].read()
        with pytest.raises(loadstone.FormatError, match="dtype"):
            checkpoint["record"].read()


def test_nothing_outside_the_file_is_followed(tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    raw.write_bytes(b"12345678")
    with h5py.File(other, "w") as file:
        file["g/x"] = np.ones(8)
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["link"], file["through"] = h5py.ExternalLink(other, "/g"), h5py.SoftLink("/link/x")
        file.create_dataset("storage", (8,), "u1", external=[(str(raw), 0, 8)])
        layout = h5py.VirtualLayout((8,), "f8")
        layout[:] = h5py.VirtualSource(other, "g/x", (8,))
        file.create_virtual_dataset("virtual", layout)
    with loadstone.open(tmp_path / "w.h5") as checkpoint:
        assert list(checkpoint) == ["link", "storage", "through", "virtual"]
        for tensor in checkpoint.values():
            with pytest.raises(loadstone.FormatError):
                tensor.read()


def test_links_inside_the_file(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["a/w"] = VALUES
        file["a/up"], file["b"], file["c"] = file["/"], file["a"], h5py.SoftLink("b/w")
    assert loadstone.open(tmp_path / "w.h5").tied == [["a/w", "b/w", "c"]]
    with h5py.File(tmp_path / "bomb.h5", "w") as file:
        file["0/w"] = 1.0
        for level in range(1, 50):
            file[f"{level}/a"] = file[f"{level}/b"] = file[str(level - 1)]
    with pytest.raises(loadstone.LimitError, match="names"):
        loadstone.open(tmp_path / "bomb.h5")


def test_listing_reads_little(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        for index in range(4):
            file[f"layers/{index}/vars/0"] = np.zeros(1 << 20, "f4")
    with CountingFile(tmp_path / "w.h5") as file:
        assert len(loadstone.open(file)) == 4
        assert file.bytes_read < (16 << 20) // 100


def test_a_cut_file_and_a_missing_package(monkeypatch):
    data = (DATA / "sharded_00000.weights.h5").read_bytes()
    with pytest.raises(loadstone.DamagedError):
        loadstone.open(data[:-10])
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(loadstone.FormatError, match="pip install h5py"):
        loadstone.open(data)


def old_style_file():
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs["backend"] = "tensorflow"
        file["dense/kernel"] = np.ones((2, 2), np.float32)
    return bytearray(buffer.getvalue())


def test_damage_that_would_make_hdf5_loop_is_an_error():
    strings, siblings, names, length = (old_style_file() for _ in range(4))
    length[length.index(struct.pack("<IQ", len("tensorflow"), length.index(b"GCOL"))) + 3] = 0xFF
    strings[strings.index(b"GCOL") + 24] ^= 0xFF
    node = siblings.index(b"TREE")
    struct.pack_into("<Q", siblings, node + 16, node)
    free, data = struct.unpack_from("<QQ", names, names.index(b"HEAP") + 16)
    struct.pack_into("<Q", names, data + free, free)
    for damaged in (strings, siblings, names, length):
        with pytest.raises(loadstone.DamagedError, match=r"HDF5 .* is garbled"):
            loadstone.open(damaged)
