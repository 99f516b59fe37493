"""TensorFlow checkpoints. data/tensorflow/make.py has TensorFlow write most of the files."""

import hashlib
import io
import json
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_tables as tables
from support import CountingFile, assert_same
from tensorflow_tables import dims, entry, extents, field, header, write_bundle, write_files

import loadstone
from loadstone import DamagedError, FormatError, LimitError, Limits, LoadstoneError
from loadstone._formats.tensorflow.variables import slice_key
from loadstone._storage.descriptors import Descriptor

DATA = Path(__file__).parent / "data" / "tensorflow"
EXPECTED = json.loads((DATA / "expected.json").read_text())
RNG = np.random.default_rng(0)
ARRAYS = {
    "a/count": RNG.integers(-(2**62), 2**62, (40, 3)),
    "a/weight": RNG.random((4, 5), np.float32),
}
FOUR = bytes(4)


@pytest.fixture
def copied(tmp_path):
    return Path(shutil.copytree(DATA, tmp_path / "copy"))


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def hexes(value):
    if isinstance(value, list):
        return [hexes(item) for item in value]
    return (value.encode() if isinstance(value, str) else value).hex()


def contents(source):
    return {
        name: (value.dtype, value.shape, digest(value)) if hasattr(value, "dtype") else repr(value)
        for name, value in loadstone.load(source).items()
    }


def assert_holds(source, arrays):
    loaded = loadstone.load(source)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert_same(loaded[name], array)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("prefix", EXPECTED)
def test_values_are_those_that_tensorflow_reads(prefix, any_pieces):
    with loadstone.open(DATA / prefix) as opened:
        checkpoint = pickle.loads(pickle.dumps(opened))
    assert checkpoint.format == ("tf-bundle" if prefix in ("kinds", "iterator") else "tf-v1")
    assert list(checkpoint.tree) == list(EXPECTED[prefix])
    for name, want in EXPECTED[prefix].items():
        if "strings" in want:
            assert hexes(checkpoint.tree[name]) == want["strings"]
        elif "variant" in want:
            assert checkpoint.extras[name]._type_name == "tensorflow.variant"
        else:
            array = checkpoint[name].read()
            found = {"dtype": array.dtype.name, "shape": list(array.shape)}
            assert found | {"sha256": digest(array)[:16]} == want, name
            if array.ndim:
                assert_same(checkpoint[name][::-2, ...].T.read(), array[::-2].T)
    report = loadstone.verify(checkpoint)
    assert (report.checked, report.unchecked) == (tuple(checkpoint), ())
    checkpoint.close()


@pytest.mark.parametrize("case", sorted(path.parent.name for path in DATA.glob("*/expected.json")))
def test_shards_slices_and_moved_folders(case):
    want = json.loads((DATA / case / "expected.json").read_text())
    with loadstone.open(DATA / case / want["open"]) as checkpoint:
        found = {name: digest(tensor.read()) for name, tensor in checkpoint.items()}
    assert found == {name: tensor["sha256"] for name, tensor in want["tensors"].items()}


def test_strings_are_text_where_they_can_be():
    with loadstone.open(DATA / "kinds") as checkpoint:
        assert (checkpoint.extras["text"], checkpoint.extras["words.1.1"]) == ("één", "ü")
        assert checkpoint.tree["binary"] == [b"\xff\0", b"a"]


@pytest.mark.parametrize("prefix", ["iterator", "split"])
def test_converting_keeps_every_value(prefix, tmp_path):
    loadstone.convert(DATA / prefix, tmp_path / "out.safetensors")
    with loadstone.open(DATA / prefix) as before, loadstone.open(tmp_path) as after:
        assert {n: digest(t.read()) for n, t in after.items()} == {
            n: digest(t.read()) for n, t in before.items()
        }


@pytest.mark.parametrize(
    "name", ["", ".index", ".data-00001-of-00003", ".meta", "/", "/checkpoint"]
)
def test_any_file_opens_the_whole(copied, name):
    folder = copied / "tf1-three-data-shards"
    (folder / "model.ckpt.meta").write_bytes(field(1, field(2, b"ops")))
    path = f"{folder}{name}" if name.startswith("/") else f"{folder}/model.ckpt{name}"
    assert contents(path) == contents(DATA / folder.name / "model.ckpt")


@pytest.mark.parametrize("name", ["split", "split-00001-of-00002"])
def test_any_v1_shard_opens_the_whole(name):
    assert contents(DATA / name) == contents(DATA / "split-?????-of-00002")


@pytest.mark.parametrize("name", ["", "saved_model.pb", "variables", "variables/variables"])
def test_saved_model(tmp_path, name):
    (tmp_path / "variables").mkdir()
    (tmp_path / "saved_model.pb").write_bytes(field(1, 1) + field(2, field(1, b"\x12\0")))
    write_bundle(tmp_path / "variables" / "variables", ARRAYS)
    assert_holds(tmp_path / name, ARRAYS)


def test_a_data_shard_that_looks_like_another_format(tmp_path):
    arrays = {"w": np.frombuffer(b"PK\3\4" * 20, np.float32)}
    write_bundle(tmp_path / "m", arrays)
    assert_holds(tmp_path / "m.data-00000-of-00001", arrays)


@pytest.mark.parametrize(
    ("gone", "name"),
    [
        ("kinds.data-00000-of-00001", "kinds"),
        ("kinds.index", "kinds"),
        ("kinds.index", "kinds.data-00000-of-00001"),
        ("split-00001-of-00002", "split"),
        ("split-00000-of-00002", "split"),
    ],
)
def test_a_missing_file_is_named(copied, gone, name):
    (copied / gone).unlink()
    with pytest.raises(FileNotFoundError, match=f"'{gone}'"):
        loadstone.open(copied / name)


@pytest.mark.parametrize("name", ["kinds.data-00000-of-00001", "kinds.index"])
def test_a_git_lfs_pointer_is_named(copied, name):
    (copied / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 1861\n")
    (copied / "checkpoint").write_text('model_checkpoint_path: "kinds"')
    with pytest.raises(FormatError, match=f"{name}: this is a Git LFS pointer"):
        loadstone.open(copied)


def test_an_index_without_its_folder_asks_for_the_path():
    with pytest.raises(LoadstoneError, match="by its path"):
        loadstone.open((DATA / "kinds.index").read_bytes())
    assert contents(io.BytesIO((DATA / "old.ckpt").read_bytes())) == contents(DATA / "old.ckpt")


@pytest.mark.parametrize(
    "text",
    [
        'model_checkpoint_path: "né-2"\n',
        '\ufeff\r\n\r\n  model_checkpoint_path : "né-2"\r\n\r\n',
        'model_checkpoint_path: "né-2"'.encode("utf-16"),
        "# model_checkpoint_path: 'né-1'\nmodel_checkpoint_path:'né-2' # the best",
        'all_model_checkpoint_paths: "né-1"\nmodel_checkpoint_path: "./né-2"',
        r'model_checkpoint_path: "n\303\251-2"',
        r'model_checkpoint_path: "n\xc3\xa9-2"',
        r'model_checkpoint_path: "n\u00e9-2"',
        r'model_checkpoint_path: "C:\\Users\\me\\run\\né-2"',
        r'model_checkpoint_path: "C:\temp\né-2"',
        'model_checkpoint_path: "/gone/run/né-2"',
        'model_checkpoint_path: "gs://bucket/run/né-2"',
        'model_checkpoint_path: "runs/first/né-2"',
        'model_checkpoint_path: "sub/né-1"',
        'model_checkpoint_path: "{folder}/sub/né-1"',
    ],
)
def test_checkpoint_files_as_people_leave_them(tmp_path, text):
    (tmp_path / "sub").mkdir()
    write_bundle(tmp_path / "né-1", {})
    write_bundle(tmp_path / "né-2", ARRAYS if "/sub/" not in str(text) else {})
    write_bundle(tmp_path / "sub" / "né-1", ARRAYS)
    if isinstance(text, str):
        text = text.replace("{folder}", tmp_path.as_posix()).encode()
    (tmp_path / "checkpoint").write_bytes(text)
    assert_holds(tmp_path, ARRAYS)


@pytest.mark.parametrize(
    ("path", "error", "words"),
    [
        ("../outside", FormatError, "outside its folder"),
        ("{folder}/outside", FileNotFoundError, "missing from this folder"),
        ("{folder}/run/../outside", FileNotFoundError, "missing from this folder"),
        ("deleted-9", FileNotFoundError, "'deleted-9'.*Open one of 'kept-1'"),
        ("checkpoint", DamagedError, "footer"),
        ("", DamagedError, "no line"),
    ],
)
def test_checkpoint_files_that_lead_nowhere(tmp_path, path, error, words):
    (tmp_path / "run").mkdir()
    write_bundle(tmp_path / "outside", ARRAYS)
    write_bundle(tmp_path / "run" / "kept-1", ARRAYS)
    path = path.format(folder=tmp_path.as_posix())
    (tmp_path / "run" / "checkpoint").write_text(f'model_checkpoint_path: "{path}"')
    with pytest.raises(error, match=words):
        loadstone.open(tmp_path / "run")


def test_big_endian(tmp_path):
    arrays = ARRAYS | {"z": np.array([1 + 2j, -3j], np.complex64)}
    assert_holds(write_bundle(tmp_path / "m", arrays, big=True), arrays)


def test_snappy(tmp_path, monkeypatch, any_pieces):
    assert_holds(write_bundle(tmp_path / "m", ARRAYS, snappy=True), ARRAYS)
    with loadstone.open(tables.v1_bytes(ARRAYS, snappy=True)) as checkpoint:
        assert_holds(pickle.loads(pickle.dumps(checkpoint)), ARRAYS)
        assert loadstone.verify(checkpoint).checked == tuple(ARRAYS)
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(FormatError, match="pip install cramjam"):
        loadstone.open(tmp_path / "m")


def test_a_flipped_bit_names_the_tensor(tmp_path):
    prefix = write_bundle(tmp_path / "m", ARRAYS)
    flip(tmp_path / "m.data-00000-of-00001", -1)
    for action in (loadstone.load, loadstone.verify):
        with pytest.raises(DamagedError, match=r"'a/weight'.*CRC-32C"):
            action(prefix)
    assert_same(loadstone.load(prefix, verify=False)["a/count"], ARRAYS["a/count"])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_v1_blocks_are_checked_by_the_reads_that_cover_them(tmp_path, dtype):
    large = RNG.integers(2**20, 2**27, 300_000).astype(dtype)
    arrays = {"a": large[:5], "b": large, "c": large[:7], "d": large[:9]}
    path = tmp_path / "m.ckpt"
    path.write_bytes(whole := tables.v1_bytes(arrays))
    assert_holds(path, arrays)
    small = large[:9].tobytes() if dtype is np.float32 else tables.varint(int(large[8]))
    for name, at in [("b", 600_000), ("c", whole.rindex(small)), ("d", whole.rindex(small))]:
        path.write_bytes(whole)
        flip(path, at)
        with loadstone.open(path) as checkpoint, pytest.raises(DamagedError, match=f"'{name}'"):
            checkpoint[name].read()
        with pytest.raises(DamagedError, match="CRC-32C"):
            loadstone.verify(path)
        assert loadstone.load(path, verify=False).keys() == arrays.keys()


def test_verify_covers_strings_and_variants(copied):
    path = copied / "iterator.data-00000-of-00001"
    for at in range(0, path.stat().st_size, 7):
        flip(path, at)
        with pytest.raises(DamagedError):
            loadstone.verify(loadstone.open(copied / "iterator", verify=False))
        flip(path, at)


@pytest.mark.parametrize(("prefix", "name"), [("kinds", "kinds.index"), ("old.ckpt", "old.ckpt")])
def test_damage_never_gives_other_values(copied, prefix, name):
    rng, whole, right = random.Random(0), (copied / name).read_bytes(), contents(DATA / prefix)
    for trial in range(150):
        at = rng.randrange(len(whole))
        rest = bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        (copied / name).write_bytes(whole[:at] + (rest if trial % 4 else b""))
        try:
            assert contents(copied / prefix) == right
        except LoadstoneError as error:
            assert trial % 4 or at < 16 or "cut short" in str(error)


def test_listing_reads_under_one_percent(tmp_path, monkeypatch):
    arrays = {f"layer{n:02}": np.zeros((512, 256), np.float32) for n in range(20)}
    size, read, read_into = 20 * 512 * 1024, [], Descriptor.read_into
    (tmp_path / "v1").write_bytes(tables.v1_bytes(arrays))
    with CountingFile(tmp_path / "v1") as file, loadstone.open(file) as checkpoint:
        assert len(checkpoint) == 20
        assert 0 < file.bytes_read < size / 100
    monkeypatch.setattr(
        Descriptor, "read_into", lambda *args: read.append(len(args[2])) or read_into(*args)
    )
    with loadstone.open(write_bundle(tmp_path / "m", arrays)) as checkpoint:
        assert sum(tensor.nbytes for tensor in checkpoint.values()) == size
    assert 0 < sum(read) < size / 100


def test_slice_keys():
    assert slice_key(b"w", [(0, 70), (0, -1)]).hex(" ") == "00 77 00 01 01 02 80 c0 46 80 7f"
    assert slice_key(b"\0\xff", [(63, 8192)]).hex(" ") == "00 00 ff ff 00 00 01 01 01 bf e0 20 00"


def sliced(*pairs):
    """A vector of four floats, from slices that are each (start, length)."""
    entries, offset = {}, 0
    for start, length in pairs:
        entries[slice_key(b"w", [(start, length)])] = entry(1, [length], offset, FOUR * length)
        offset += 4 * length
    slices = b"".join(field(7, extents([pair])) for pair in pairs)
    return [header(), *sorted(entries.items()), (b"w", field(1, 1) + field(2, dims([4])) + slices)]


MALFORMED = {
    "gap": (sliced((0, 1), (2, 2)), "overlap or leave a gap"),
    "overlapping slices": (sliced((0, 3), (2, 2)), "overlap or leave a gap"),
    "slice outside": (sliced((0, 2), (2, 3)), "does not fit"),
    "slice twice": (sliced((0, 2), (0, 2)), "does not fit"),
    "slice absent": ([sliced((0, 4))[n] for n in (0, 2)], "missing"),
    "size": ([header(), (b"w", entry(1, [2], 0, FOUR))], "does not fit its shape"),
    "past the end": ([header(), (b"w", entry(1, [1], 1 << 40, FOUR))], "cut short"),
    "negative offset": ([header(), (b"w", entry(1, [1], -4, FOUR))], "impossible place"),
    "negative size": ([header(), (b"w", entry(1, [-1], 0, FOUR))], "impossible shape"),
    "shard": ([header(), (b"w", entry(1, [1], 0, FOUR, shard=1))], "shard 1 of 1"),
    "shared data": ([header(), *((k, entry(1, [1], 0, FOUR)) for k in (b"a", b"b"))], "overlap"),
    "order": ([header(), (b"b", entry(1, [0], 0, b"")), (b"a", b"")], "out of order"),
    "no header": ([(b"w", entry(1, [1], 0, FOUR))], "out of order"),
    "many strings": ([header(), (b"w", entry(7, [1 << 40], 0, FOUR))], "fewer strings"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_an_index_that_contradicts_itself(tmp_path, case):
    entries, words = MALFORMED[case]
    with pytest.raises(DamagedError, match=words):
        loadstone.open(write_files(tmp_path / "m", entries, bytes(64)))


def test_what_is_too_new(tmp_path):
    entries = [header(), (b"new", entry(99, [2], 0, FOUR)), (b"old", entry(1, [1], 4, FOUR))]
    with loadstone.open(write_files(tmp_path / "m", entries, bytes(8))) as checkpoint:
        assert checkpoint["old"].read().tolist() == [0]
        with pytest.raises(FormatError, match=r"'new'.*dtype 99"):
            checkpoint["new"].read()
    with pytest.raises(FormatError, match="Upgrade"):
        loadstone.open(write_files(tmp_path / "m", [header(consumer=2)], b""))


@pytest.mark.parametrize("limit", ["opcodes", "header_bytes", "rank", "names"])
@pytest.mark.parametrize("prefix", ["kinds", "old.ckpt"])
def test_limits(prefix, limit):
    with pytest.raises(LimitError, match=limit):
        loadstone.open(DATA / prefix, limits=Limits(**{limit: 1}))


def test_keys_that_share_a_long_prefix_count_in_full(tmp_path):
    keys = [(bytes([1] * 10_000 + [n]), entry(1, [0], 0, b"")) for n in range(200)]
    prefix = write_files(tmp_path / "m", [header(), *keys], b"")
    assert (tmp_path / "m.index").stat().st_size < 30_000
    with pytest.raises(LimitError, match="header_bytes"):
        loadstone.open(prefix, limits=Limits(header_bytes=1_000_000))
