"""Checkpoints inside tars, zips and compressed files."""

import base64
import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import CountingFile, assert_same, torch_bytes

import loadstone
from loadstone import DamagedError, FormatError, LimitError, Limits, LoadstoneError
from loadstone._inspecting.scan import scan

try:
    from compression import zstd
except ImportError:
    from backports import zstd

WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)
CONFIG = {"model_type": "tiny", "hidden_size": 30}
CHECKPOINT = torch_bytes({"w": torch.from_numpy(WEIGHT)})
FOLDER = {
    "config.json": json.dumps(CONFIG).encode(),
    "model.safetensors": safetensors.numpy.save({"w": WEIGHT}),
    "tokenizer.json": b"{}",
}
COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def tar_of(files, prefix="", kind=tarfile.PAX_FORMAT):
    """A value that is text makes a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=kind) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(prefix + name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(files, prefix="", method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(prefix + name, data)
    return buffer.getvalue()


PACK = {
    "tar": tar_of,
    "gnu.tar": lambda *given: tar_of(*given, kind=tarfile.GNU_FORMAT),
    **{f"tar.{end}": lambda *given, z=z: z(tar_of(*given)) for end, z in COMPRESS.items()},
    "zip": zip_of,
    "stored.zip": lambda *given: zip_of(*given, method=zipfile.ZIP_STORED),
}


class Call:
    def __reduce__(self):
        return os.getenv, ("HOME",)


@pytest.mark.parametrize("prefix", ["", "./", "runs/" + "long" * 40 + "/"])
@pytest.mark.parametrize("kind", PACK)
def test_a_model_folder_opens_as_that_folder(tmp_path, kind, prefix):
    path = tmp_path / f"model.{kind}"
    path.write_bytes(PACK[kind](FOLDER | {"._model.safetensors": b"\0\5\x16\7"}, prefix))
    with loadstone.open(path) as checkpoint:
        assert checkpoint.config == CONFIG
        assert_same(checkpoint["w"][3:, ::2].read(), WEIGHT[3:, ::2])
        assert_same(pickle.loads(pickle.dumps(checkpoint))["w"].read(), WEIGHT)
    loadstone.convert(path, f"{tmp_path}/out/")
    assert set(FOLDER) <= set(os.listdir(tmp_path / "out"))
    assert_same(loadstone.load(tmp_path / "out")["w"], WEIGHT)
    assert scan(path).clean


def test_shards_in_an_archive_are_one_model_and_a_hole_is_damage(tmp_path):
    loadstone.save({"a": WEIGHT, "b": -WEIGHT}, f"{tmp_path}/m/", max_shard_size=WEIGHT.nbytes)
    files = {path.name: path.read_bytes() for path in (tmp_path / "m").glob("model*")}
    assert_same(loadstone.load(gzip.compress(tar_of(files)))["b"], -WEIGHT)
    del files["model-00002-of-00002.safetensors"]
    with pytest.raises(DamagedError, match="00002"):
        loadstone.open(tar_of(files))


@pytest.mark.parametrize("compress", [*COMPRESS.values(), zlib.compress])
def test_a_compressed_checkpoint_opens_as_itself(compress):
    with loadstone.open(compress(CHECKPOINT)) as checkpoint:
        assert checkpoint.format == "torch-zip"
        assert_same(checkpoint["w"].read(), WEIGHT)


def test_a_gzip_of_many_members_is_one_stream():
    data = tar_of(FOLDER)
    pieces = b"".join(gzip.compress(data[at : at + 1000]) for at in range(0, len(data), 1000))
    assert_same(loadstone.load(pieces + bytes(100))["w"], WEIGHT)


def test_reading_a_long_stream_in_any_order_does_not_start_again(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {f"t{n}": rng.integers(0, 256, 1 << 19, np.uint8) for n in range(48)}
    path = tmp_path / "model.tar.gz"
    path.write_bytes(gzip.compress(tar_of({"m.safetensors": safetensors.numpy.save(tensors)}), 0))
    with CountingFile(path) as file, loadstone.open(file) as checkpoint:
        for name in sorted(tensors, reverse=True):
            assert_same(checkpoint[name].read(), tensors[name])
        assert file.bytes_read < 5 * path.stat().st_size
        for name, array in loadstone.load(checkpoint).items():
            assert_same(array, tensors[name])


@pytest.mark.parametrize("pack", [tar_of, lambda *given: gzip.compress(tar_of(*given))])
def test_nemo(pack):
    files = {
        "model_config.yaml": b"target: nemo.Model\nencoder:\n  layers: 2\n",
        "model_weights.ckpt": CHECKPOINT,
        "0a1b_tokenizer.model": b"\n\x0e\n\5<unk>" * 500,
    }
    with loadstone.open(pack(files, "./")) as checkpoint:
        assert checkpoint.config == {"target": "nemo.Model", "encoder": {"layers": 2}}
        assert_same(checkpoint["w"].read(), WEIGHT)


def test_a_nemo_in_pieces_is_refused_by_name():
    config = {"model_config.yaml": b"a: 1"}
    ranks = {f"mp_rank_0{n}/model_weights.ckpt": CHECKPOINT for n in range(2)}
    with pytest.raises(FormatError, match="cut over ranks"):
        loadstone.open(tar_of(config | ranks))
    zarr = {"model_weights/common.pt": CHECKPOINT, "model_weights/w/.zarray": b"{}"}
    with pytest.raises(FormatError):
        loadstone.open(tar_of(config | zarr))


def test_a_yaml_bomb_is_refused():
    lines = ["a0: &a0 [1]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))]
    files = {"model_config.yaml": "\n".join(lines).encode(), "model_weights.ckpt": CHECKPOINT}
    with pytest.raises(LimitError):
        loadstone.open(tar_of(files))


def agent(setting):
    serialized = {":serialized:": base64.b64encode(pickle.dumps(setting)).decode()}
    return {
        "data": json.dumps({"gamma": 0.99, "space": serialized}),
        "pytorch_variables.pth": torch_bytes({}),
        "policy.pth": CHECKPOINT,
        "policy.optimizer.pth": torch_bytes({"state": {0: {"exp_avg": torch.ones(2)}}}),
        "_stable_baselines3_version": "2.3.0",
    }


def test_a_stable_baselines_agent():
    with loadstone.open(zip_of(agent(1), method=zipfile.ZIP_STORED)) as checkpoint:
        assert set(checkpoint) == {"policy.w", "policy.optimizer.state.0.exp_avg"}
        assert_same(checkpoint["policy.w"].read(), WEIGHT)
        assert json.loads(checkpoint.metadata["data"])["gamma"] == 0.99


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("name", ["sub/b.pt", "data.pkl", "b.npy", "model.weights.h5", "weights"])
def test_no_member_of_several_vanishes(pack, name):
    import h5py

    other = io.BytesIO()
    if name.endswith(".npy"):
        np.save(other, -WEIGHT)
    elif name.endswith(".h5"):
        with h5py.File(other, "w") as file:
            file["w"] = -WEIGHT
    else:
        pickle.dump({"w": -WEIGHT}, other)
    with loadstone.open(pack({name: other.getvalue(), "a.pt": CHECKPOINT})) as checkpoint:
        sums = sorted(tensor.read().sum() for tensor in checkpoint.values())
        assert sums == [-WEIGHT.sum(), WEIGHT.sum()]


def test_what_cannot_be_read_is_an_error():
    with pytest.raises(FormatError, match="TensorFlow Lite"):
        loadstone.open(tar_of({"a.pt": CHECKPOINT, "b.pt": b"\0\0\0\0TFL3" + bytes(30)}))
    with pytest.raises(FormatError, match="no checkpoint"):
        loadstone.open(zip_of({"a.txt": "a", "b.json": "{}"}))


def test_links_stay_inside():
    linked = {"model.safetensors": "blobs/0a", "blobs/0a": FOLDER["model.safetensors"]}
    assert_same(loadstone.load(tar_of(FOLDER | linked))["w"], WEIGHT)
    with pytest.raises(FormatError, match="link to no file"):
        loadstone.open(tar_of({"model.safetensors": "../model.safetensors"}))
    for pack in (tar_of, zip_of):
        with pytest.raises(FormatError, match="outside"):
            loadstone.open(pack(FOLDER | {"../tokenizer.json": b"{}"}))


@pytest.mark.parametrize("kind", ["tar.gz", "tar.bz2", "tar.zst", "zip"])
def test_a_bomb_is_refused(kind):
    data = PACK[kind]({"model.safetensors": safetensors.numpy.save({"w": np.zeros(1 << 19)})})
    with pytest.raises(LimitError, match="expansion_bytes"):
        loadstone.open(data, limits=Limits(expansion_bytes=1 << 20))


def test_layers_of_compression_count_together():
    data = safetensors.numpy.save({"w": np.zeros(1 << 19)})
    limits = Limits(expansion_ratio=1100, expansion_bytes=1 << 20)
    assert loadstone.open(gzip.compress(data), limits=limits)
    for nested in (gzip.compress(gzip.compress(data)), gzip.compress(zip_of({"m.bin": data}))):
        with pytest.raises(LimitError, match="expansion_bytes"):
            loadstone.open(nested, limits=limits)


@pytest.mark.parametrize("wrap", [gzip.compress, lambda data: tar_of({"inner": data})])
def test_nesting_has_an_end(wrap):
    data = CHECKPOINT
    for _ in range(20):
        data = wrap(data)
    with pytest.raises(LimitError, match="inside"):
        loadstone.open(data)
    assert not scan(data).clean


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tar.xz", "zip", "stored.zip"])
def test_damage_gives_an_error_or_the_right_values(kind):
    data, rng = PACK[kind]({"a.pt": CHECKPOINT, "b.pt": CHECKPOINT}), random.Random(kind)
    for trial in range(120):
        at, broken = rng.randrange(len(data)), bytearray(data)
        broken[at] ^= 1 << rng.randrange(8)
        try:
            tree = loadstone.load(bytes(broken) if trial % 2 else data[:at])
        except LoadstoneError:
            continue
        assert_same(tree["a"]["w"], WEIGHT)
        assert_same(tree["b"]["w"], WEIGHT)


def test_a_zips_checksum_guards_a_member_that_has_none():
    member = safetensors.numpy.save({"w": np.ones(1 << 19, np.float32)})
    data = bytearray(zip_of({"model.safetensors": member}, method=zipfile.ZIP_STORED))
    data[len(data) // 2] ^= 1
    with pytest.raises(DamagedError, match="checksum"):
        loadstone.load(data)


HOSTILE = torch_bytes(Call())
HIDING_PLACES = {
    "beside the weights": tar_of(FOLDER | {"sub/args.bin": HOSTILE}),
    "under any name": gzip.compress(tar_of(FOLDER | {"notes.txt": pickle.dumps(Call())})),
    "replaced": tar_of([("a.pt", HOSTILE), ("a.pt", CHECKPOINT)]),
    "compressed": lzma.compress(pickle.dumps(Call())),
    "nested": zip_of({"m.nemo": tar_of({"model_weights.ckpt": HOSTILE}), "data.pkl": b"N."}),
    "an agent's setting": zip_of(agent(Call())),
    "an agent's policy": zip_of(agent(1) | {"policy.pth": HOSTILE}),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_scan_looks_inside(place):
    assert scan(HIDING_PLACES[place]).unknown == ("os.getenv",)


def test_scan_looks_into_subfolders(tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "weights.bin").write_bytes(HOSTILE)
    assert scan(tmp_path).unknown == ("os.getenv",)


def test_a_member_cannot_be_edited_in_place(tmp_path):
    path = tmp_path / "model.tar"
    path.write_bytes(tar_of(FOLDER))
    with pytest.raises(LoadstoneError), loadstone.open(path, "r+") as checkpoint:
        checkpoint["w"][0] = 1
    assert path.read_bytes() == tar_of(FOLDER)
