"""Orbax's trees, and chunks that are decoded as a stream. The cases are in test_ranks.py."""

import json
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from ranks_support import CASES, copy_case, expected
from support import assert_same

import loadstone
from loadstone import DamagedError, FormatError, LimitError
from loadstone._storage import zstd


def write_plain(folder, values, chunk=None, **changes):
    """One array 'w', cut along its columns, in zarr 2 without OCDBT."""
    chunk = chunk or values.shape[1]
    leaf = {"key_metadata": [{"key": "w", "key_type": 2}]}
    leaf["value_metadata"] = {"value_type": "jax.Array", "skip_deserialize": False}
    (folder / "w").mkdir(parents=True)
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": {"('w',)": leaf}}))
    about = {"shape": values.shape, "chunks": [len(values), chunk], "dtype": values.dtype.str}
    about |= {"compressor": {"id": "zstd"}, "order": "C", **changes}
    (folder / "w" / ".zarray").write_text(json.dumps(about))
    for place, start in enumerate(range(0, values.shape[1], chunk)):
        data = values[:, start : start + chunk].tobytes()
        (folder / "w" / f"0.{place}").write_bytes(zstd.zstd.compress(data, 1))


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 1000, shape, np.int32)


@pytest.fixture
def decoded(monkeypatch):
    """Small blocks, no room to spare, and a list of the sizes of all that were decoded."""
    sizes, blocks = [], zstd.blocks

    def counting(stored):
        for block in blocks(stored):
            sizes.append(len(block))
            yield block

    monkeypatch.setattr(zstd, "blocks", counting)
    monkeypatch.setattr(zstd, "BLOCK", 512)
    monkeypatch.setattr(zstd, "CACHED_BYTES", 4096)
    monkeypatch.setattr(zstd, "_CURSORS", 2)
    return sizes


def test_the_tree_keeps_its_nesting_and_plain_values():
    with loadstone.open(CASES / "orbax-zarr3" / "input") as checkpoint:
        tree = checkpoint.tree
        assert (tree["run"], tree["opt"][1:]) == ("tiny", [None, {}])
        assert tree["params"]["conv.v1"]["w"].shape == (5, 2)


def test_several_items_go_under_their_names(tmp_path):
    step = shutil.copytree(CASES / "orbax-manager" / "input" / "10", tmp_path / "10")
    write_plain(step / "ema", numbers(2, 3))
    names = {"ema.w", *(f"default.{name}" for name in expected("orbax-manager"))}
    assert set(loadstone.open(tmp_path)) == names


def test_a_large_chunk_takes_fixed_memory(tmp_path):
    values = np.tile(numbers(512, 1024), (64, 1))
    write_plain(tmp_path / "in", values)
    tracemalloc.start()
    loadstone.convert(tmp_path / "in", tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * values.nbytes
    assert_same(loadstone.load(tmp_path / "out.safetensors")["w"], values)


@pytest.mark.parametrize("chunk", [64, 8])
def test_reading_in_any_order_decodes_a_chunk_only_a_few_times(chunk, decoded, tmp_path):
    values = numbers(300, 64)
    write_plain(tmp_path, values, chunk)
    with loadstone.open(tmp_path) as checkpoint:
        for row in random.Random(0).sample(range(300), 300):
            assert_same(checkpoint["w"][row].read(), values[row])
    assert sum(decoded) < 6 * values.nbytes


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data * 2, lambda _: b""])
def test_a_chunk_of_the_wrong_length(change, tmp_path):
    write_plain(tmp_path, numbers(30, 40))
    path = tmp_path / "w" / "0.0"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DamagedError, match="decompress"):
        loadstone.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"compressor": {"id": "blosc"}}, FormatError, "'blosc'"),
        ({"dtype": "|S8"}, FormatError, "S8"),
        ({"chunks": [1, 1], "fill_value": 7}, FormatError, "other than zero"),
        ({"shape": [10**8, 10**8]}, LimitError, "too many chunks"),
        ({"shape": [10**6, 10**6], "chunks": [10**6, 10**6]}, LimitError, "expand"),
    ],
)
def test_arrays_that_are_refused(changes, error, words, tmp_path):
    write_plain(tmp_path, numbers(2, 2), **changes)
    with pytest.raises(error, match=words):
        loadstone.load(tmp_path)


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    write_plain(tmp_path, numbers(2, 2))
    (tmp_path / "inner").mkdir()
    text = (tmp_path / "_METADATA").read_text().replace('"w"', '"../w"')
    (tmp_path / "inner" / "_METADATA").write_text(text)
    with pytest.raises(FormatError, match="outside its folder"):
        loadstone.open(tmp_path / "inner")


def test_the_old_layout_is_refused_by_name(tmp_path):
    folder = copy_case("orbax-zarr3", tmp_path)
    (folder / "_METADATA").unlink()
    with pytest.raises(FormatError, match="Orbax checkpoint with no _METADATA"):
        loadstone.open(folder)
