"""Reading .npy and .npz, with NumPy as the oracle."""

import io
import pickle
import random
import struct
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest
from support import CountingFile, assert_same

import loadstone

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def npy(array, version=None):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        np.lib.format.write_array(buffer, np.asanyarray(array), version)
    return buffer.getvalue()


def npz(compress=False, **arrays):
    buffer = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text.encode() + data


def ragged(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_order_and_version(dtype):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for byteorder, order, version in [("<", "C", 1), (">", "F", 2), ("<", "F", 3), (">", "C", 1)]:
        saved = values.astype(values.dtype.newbyteorder(byteorder), order=order)
        with loadstone.open(npy(saved, (version, 0))) as checkpoint:
            assert (checkpoint.format, list(checkpoint)) == ("npy", ["tensor"])
            assert_same(checkpoint["tensor"].read(), values)
            assert_same(checkpoint["tensor"][1, ::-2].read(), values[1, ::-2])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 32])
def test_degenerate_shapes(shape):
    values = np.ones(shape, "f4")
    assert_same(loadstone.load(npy(values)), values)
    assert_same(loadstone.load(npz(a=values))["a"], values)


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1L, 2L), }\n",
        '{"shape":(1,2),"fortran_order":False,"descr":"float32"}',
        "{'descr': '<f', 'fortran_order': False, 'shape': (1, 2)}" + " " * 2000,
    ],
)
def test_headers_of_other_writers(text):
    data = with_header(text, struct.pack("<2f", 1, 2))
    with warnings.catch_warnings(action="ignore"):
        assert_same(loadstone.load(data), np.load(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        ("'<f4'", "(-1,)"),
        ("'<f4'", "(1000,)"),
        ("'<f4'", f"({1 << 70},)"),
        ("'<f4'", "(2.0,)"),
        ("'<f4'", "(" * 500),
        ("'<f4'", "(" + "1," * 400_000 + ")"),
        ("'<q9'", "(1,)"),
        ("'<U1'", "(1,)"),
        ("'<U999999999'", "(1,)"),
        ("[('a', '<U1')]", "(1,)"),
        (f"[('a', 'U1', {(1,) * 64})]", "(1,)"),
        ("'M8'", "(1,)"),
        ("'M8[s/0]'", "(1,)"),
        ("[('a', 'i8', 'M8[s/0]')]", "(1,)"),
        ("[('a',)]", "(1,)"),
        ("('<f4', (2,))", "(1,)"),
        ("None", "(1,)"),
        ("__import__('os')", "(1,)"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_headers_are_refused(descr, shape):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"
    with pytest.raises(loadstone.LoadstoneError):
        loadstone.open(with_header(text, b"\xff" * 16))


def test_borrowed_dtypes_are_read_only_where_the_code_has_one_meaning():
    values = np.arange(4)
    known = {name: values.astype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e5m2")}
    with loadstone.open(npz(vague=values.astype(ml_dtypes.float8_e4m3fn), **known)) as checkpoint:
        for name, array in known.items():
            assert_same(checkpoint[name].read(), array)
        with pytest.raises(loadstone.FormatError, match=r"'vague'.*V1"):
            checkpoint["vague"].read()


@pytest.mark.parametrize("compress", [False, True])
def test_arrays_of_other_things_are_extras(compress):
    others = {
        "words": np.array([["é", "bc"], ["d", ""]]).T,
        "raw": np.array([b"a", b"bc"]),
        "days": np.array(["2020-01-01"], "M8[D]"),
        "rows": np.array([(1, "a")], [("n", ">i4"), ("s", "U2")]),
        "deep": np.ones(
            2, np.dtype([("a", "u1"), (("title", "b"), [("c", "m8[3s]")])], align=True)
        ),
        "mixed": np.array([[1, "a"], [None, 2.5]], object),
        "none": np.array([], "U3"),
    }
    with loadstone.open(npz(compress, w=np.ones(2), name="net", **others)) as checkpoint:
        assert list(checkpoint) == ["w"]
        assert checkpoint.extras["name"] == "net"
        for name, array in others.items():
            assert checkpoint.extras[name].dtype == array.dtype
            assert checkpoint.extras[name].tolist() == array.tolist()


def test_tensors_inside_object_arrays_are_found():
    a, b = np.arange(300.0), np.arange(3, dtype="u2")
    grid = ragged(a, None, 1, b).reshape(2, 2)
    data = npz(True, params={"w": a, "step": 3}, rows=ragged(a, b), grid=grid)
    with loadstone.open(data) as checkpoint:
        wanted = {"params.w": a, "rows.0": a, "rows.1": b, "grid.0.0": a, "grid.1.1": b}
        assert list(checkpoint) == list(wanted)
        for name, array in wanted.items():
            assert_same(checkpoint[name].read(), array)
        assert checkpoint.extras["params.step"] == 3
    assert_same(loadstone.load(npy({"conv": [a, b]}))["conv"][1], b)


def test_an_object_array_runs_nothing(tmp_path):
    class Hostile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with loadstone.open(npy({"w": np.ones(2), "x": Hostile()})) as checkpoint:
        assert list(checkpoint) == ["w"]
    assert not list(tmp_path.iterdir())


def test_other_members_of_an_archive():
    buffer = io.BytesIO(npz(w=np.ones(2)))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("notes.txt", "hello")
        archive.writestr("folder/", "")
        archive.writestr("__MACOSX/._w.npy", "junk")
        archive.writestr("bare", npy(np.ones(3)))
        archive.writestr("video", bytes(2 << 20))
    with pytest.warns(UserWarning, match="'video'"):
        checkpoint = loadstone.open(buffer.getvalue())
    assert (list(checkpoint), checkpoint.extras) == (["w", "bare"], {"notes.txt": b"hello"})
    assert loadstone.load(npz()) == {}


def test_bytes_after_the_array_are_mentioned():
    with pytest.warns(UserWarning, match="4 bytes follow"):
        assert_same(loadstone.load(npy(np.ones(2)) + b"junk"), np.ones(2))


@pytest.mark.parametrize("order", "CF")
def test_reading_a_whole_member_checks_its_crc(order, any_pieces):
    values = np.arange(600, dtype="f4").reshape(20, 30).copy(order)
    data = npz(w=values)
    assert loadstone.verify(data).checked == ("w",)
    flipped = data.replace(struct.pack("<f", 599), struct.pack("<f", 0))
    for damaged in (flipped, data.replace(b"<f4", b"<i4")):
        with pytest.raises(loadstone.DamagedError, match=r"'w'.*CRC-32"):
            loadstone.load(damaged)
    assert loadstone.load(flipped, verify=False)["w"][-1, -1] == 0
    assert_same(loadstone.open(flipped)["w"][:3].read(), values[:3])
    with pytest.raises(loadstone.DamagedError, match="CRC-32"):
        loadstone.open(data.replace(b"(20, 30)", b"(10, 30)"))


@pytest.mark.parametrize("compress", [False, True])
def test_damage_is_refused_or_harmless(compress):
    arrays = {"a": np.arange(6.0), "b": np.zeros((0, 3)), "c": np.array(["x"]), "d": {"e": 1}}
    data, rng = npz(compress, **arrays), random.Random(0)
    right = repr(loadstone.load(data))
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert repr(loadstone.load(damaged)) == right
        except loadstone.LoadstoneError:
            continue


def test_a_damaged_name_does_not_hide_an_array():
    before, _, after = npz(a=np.ones(1), c=np.ones(2)).rpartition(b"a.npy")
    with pytest.raises(loadstone.DamagedError):
        loadstone.open(before + b"c.npy" + after)


def test_strings_count_against_the_limit_on_memory():
    with pytest.raises(loadstone.LimitError, match="pickle_bytes"):
        loadstone.open(npy(np.array(["abc"] * 100)), limits=loadstone.Limits(pickle_bytes=1000))


def test_listing_reads_little_and_the_checkpoint_pickles(tmp_path):
    arrays = {f"w{n}": np.full(1 << 18, n, "f4") for n in range(4)}
    np.savez(tmp_path / "a.npz", **arrays)
    with CountingFile(tmp_path / "a.npz") as file:
        assert list(loadstone.open(file)) == list(arrays)
        assert file.bytes_read < (4 << 20) / 100
    np.savez_compressed(tmp_path / "b.npz", **arrays)
    for name in ("a.npz", "b.npz"):
        with loadstone.open(tmp_path / name) as first, pickle.loads(pickle.dumps(first)) as twin:
            assert_same(twin["w3"].read(), arrays["w3"])
