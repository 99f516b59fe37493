"""Long chains, shared operands and many parts cost what they have to, and no more."""

import io
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from support import CountingFile, assert_same

import loadstone

VALUES = np.arange(60, dtype=np.float32).reshape(6, 10)


@pytest.fixture
def file(tmp_path):
    loadstone.save({"w": VALUES, "big": np.ones(1 << 16, np.float32)}, tmp_path / "w.safetensors")
    with CountingFile(tmp_path / "w.safetensors") as counting:
        yield counting


@pytest.fixture
def w(file):
    with loadstone.open(file) as checkpoint:
        yield checkpoint["w"]


def test_a_shared_operand_is_computed_once(w):
    sizes = []

    def double(x):
        sizes.append(x.size)
        return x * 2

    x = loadstone.apply(double, w)
    for _ in range(60):
        x = loadstone.apply(np.maximum, loadstone.apply(np.abs, x), x + 0)
    assert_same(x.read(), VALUES * 2)
    assert sizes.count(VALUES.size) == 1


STEPS = {
    "average": lambda x, w, n, join: x + (w * n - x) / n,
    "casts": lambda x, w, n, join: x.astype("float64" if n % 2 else "float32"),
    "views": lambda x, w, n, join: (x.T + 1)[::-1],
    "shuffles": lambda x, w, n, join: x.T.reshape(6, 10),
    "rolls": lambda x, w, n, join: join([x[1:], x[:1] + 1]),
    "products": lambda x, w, n, join: x @ np.eye(10, dtype="float32")[::-1],
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_chain_of_any_length(tmp_path, step):
    loadstone.save({"w": VALUES}, tmp_path / "w.safetensors")
    with loadstone.open(tmp_path / "w.safetensors") as checkpoint:
        first = second = w = checkpoint["w"]
        expected = VALUES
        for n in range(1, 501):
            first, second = (step(x, w, n, loadstone.concatenate) for x in (first, second))
            expected = step(expected, VALUES, n, np.concatenate)
        report = loadstone.save({"a": first, "b": second}, tmp_path / "x.safetensors")
        assert report.tied == ({} if step is STEPS["products"] else {"b": "a"})
        assert_same(pickle.loads(pickle.dumps(first))[1, ::3].read(), expected[1, ::3].copy())
    assert_same(loadstone.load(tmp_path / "x.safetensors")["a"], expected.copy())


def test_a_running_average_takes_fixed_memory_and_one_read_a_step(file):
    with loadstone.open(file) as checkpoint:
        mean = big = checkpoint["big"]
        for n in range(2, 301):
            mean = (big[::-1] * n - mean) / n + mean
        before = file.bytes_read
        tracemalloc.start()
        try:
            result = mean.read()
            assert tracemalloc.get_traced_memory()[1] < 60 * big.nbytes
        finally:
            tracemalloc.stop()
    assert file.bytes_read - before == 300 * big.nbytes
    np.testing.assert_allclose(result, 150.5, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_chains_of_transposes_and_reshapes_match_numpy(w, any_pieces, monkeypatch, seed):
    monkeypatch.setattr("loadstone._engine.passes.HELD", 100 if seed % 2 else 1000)
    monkeypatch.setattr("loadstone._engine.views.PIECE", 32 if seed % 4 < 2 else 1000)
    rng, expected = random.Random(seed), VALUES
    shapes = [(60,), (6, 10), (10, 6), (2, 3, 10), (4, 15), (5, 2, 3, 2), (2, 1, 30), (30, 2)]
    if seed % 3 == 0:
        w = w.astype("float64").astype("float32")
    for _ in range(14):
        shape = rng.choice(shapes)
        axes = rng.sample(range(len(shape)), len(shape))
        w, expected = (x.reshape(shape).transpose(axes) for x in (w, expected))
        if rng.random() < 0.2:
            w, expected = w[::-1], expected[::-1]
        assert_same(w[..., 1::2].read(), expected[..., 1::2].copy())
    assert_same(w.read(), expected.copy())


@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_that_grows_in_a_loop(w, file, axis):
    rng = random.Random(axis)
    parts, grown, expected = [w[:2, :2], w[2:4, 3:5]], w[:2, :2], VALUES[:2, :2]
    for n in range(1500):
        order = rng.choice([1, 1, -1])
        grown = loadstone.concatenate([grown, parts[n % 2]][::order], axis)
        expected = np.concatenate([expected, parts[n % 2].read()][::order], axis)
    assert_same(grown.read(), expected)
    before = file.bytes_read
    window = (slice(None),) * axis + (slice(1001, 1004),)
    assert_same(grown[window].read(), expected[window].copy())
    assert file.bytes_read - before < 3 * VALUES.nbytes


def test_a_compressed_fortran_array_is_not_inflated_for_every_piece(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone._engine.sweep.PIECE", 1 << 15)
    monkeypatch.setattr("loadstone._engine.spool._LEAST_COPIED", 0)
    monkeypatch.setattr("loadstone._storage.base.Root.run", 256)
    array = np.random.default_rng(0).integers(0, 256, (256, 4096), np.uint8).T
    with zipfile.ZipFile(tmp_path / "f.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        member = io.BytesIO()
        np.save(member, array)
        archive.writestr("w.npy", member.getvalue())
    with CountingFile(tmp_path / "f.npz") as file:
        loadstone.convert(file, tmp_path / "f.safetensors")
        assert file.bytes_read < 4 * array.nbytes
    assert_same(loadstone.load(tmp_path / "f.safetensors")["w"], array.copy())


@pytest.mark.parametrize("index", [0, 5, -1, slice(2, 3), slice(1, 99), slice(-3, -1), slice(4, 2)])
def test_rows_are_arrays_of_their_own(w, index):
    rows = w[index].read()
    assert_same(rows, VALUES[index])
    assert rows.flags.writeable
    assert rows.flags.aligned
