"""The `loadstone` metadata entry. The files in data/stored-format are never written again."""

import datetime as dt
import json
import struct
import zlib
from collections import Counter, OrderedDict, deque, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import loadstone
from loadstone._formats import entry

DATA = Path(__file__).parent / "data" / "stored-format"


def version_1():
    """Every kind of value that version 1 has."""
    weight = torch.arange(6.0).reshape(2, 3)
    model = OrderedDict([("z.weight", weight), ("a.weight", weight)])
    model._metadata = OrderedDict([("", {"version": 1}), ("z", {"version": 2})])
    payload = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
    return {
        "model": model,
        "arrays": [np.arange(3, dtype=np.int16), torch.ones((), dtype=torch.bfloat16)],
        "collision": {1: torch.zeros(0, 2), "1": torch.tensor([True])},
        "scalars": [None, True, False, 0, -7, 2**53 - 1, 0.1, -0.0, 1.0, 5e-324, "", "é\n😀\ud800"],
        "big": [2**53, -(2**200)],
        "odd floats": [float("inf"), float("-inf"), float("nan"), payload],
        "complex": complex(1.5, float("inf")),
        "bytes": [b"", b"\x00\xff", bytearray(b"abc")],
        "range": range(1, 2**70, 3),
        "numpy": [np.float32(0.1), np.float64(2), np.uint64(2**64 - 1), np.True_, np.complex64(1j)],
        "ml_dtypes": ml_dtypes.bfloat16(1.5),
        "containers": [(), (1, (2,)), [], {}, {1, "a"}, frozenset({(1, 2)}), set()],
        "queues": [deque([1, 2], maxlen=5), deque()],
        "counter": Counter({30: 1, 80: 2}),
        "keys": {0: "a", None: "b", (1, "x"): "c", 2.5: "d", b"k": "e", "tensor": "f"},
    }


def version_2():
    """Every kind of value that version 2 adds."""
    import jax

    zone = dt.timezone(dt.timedelta(hours=5, minutes=30))
    return {
        "adam": namedtuple("Adam", "count mu")(3, {"w": jax.numpy.arange(2.0)}),
        "key": jax.random.key(7, impl="rbg"),
        "paths": {PurePosixPath("/data/é x"): PureWindowsPath("C:/runs/1")},
        "times": [
            dt.date(2024, 2, 29),
            dt.datetime(2024, 2, 29, 1, 2, 3, 4),
            dt.datetime(1, 1, 2, tzinfo=zone),
            dt.time(23, 59, tzinfo=dt.UTC),
            dt.timedelta(-1, 2, 3),
        ],
    }


def exactly(value):
    """Equal only for the same types, order and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return kind, value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, exactly(list(value.items())), getattr(value, "_metadata", None)
    if kind in (list, tuple, deque):
        return kind, list(map(exactly, value)), getattr(value, "maxlen", None)
    return kind, struct.pack(">d", value) if kind is float else value


def with_entry(text):
    return safetensors.numpy.save({"w": np.ones(2)}, {"loadstone": text})


def with_tree(tree):
    return with_entry(f'{{"version":1,"tree":[{{"tensor":"w"}},{tree}]}}')


def test_every_version_has_a_file():
    names = {f"version-{number}.safetensors" for number in range(1, entry.VERSION + 1)}
    assert names <= {path.name for path in DATA.iterdir()}


@pytest.mark.parametrize("name", ["version-1.safetensors", "version-1-shards"])
def test_version_1_reads_as_it_always_did(name):
    loaded = loadstone.load(DATA / name, "torch")
    assert exactly(loaded) == exactly(version_1())
    assert loaded["model"]["a.weight"] is loaded["model"]["z.weight"]


def test_version_1_is_written_as_it_always_was(tmp_path):
    checkpointer = loadstone.Checkpointer(tmp_path)
    checkpointer.save(1, version_1())
    checkpointer.wait()
    (written,) = tmp_path.iterdir()
    assert written.read_bytes() == (DATA / "version-1.safetensors").read_bytes()


def test_version_2_reads_as_it_always_did():
    loaded, expected = loadstone.load(DATA / "version-2.safetensors", "jax"), version_2()
    count, mu = loaded["adam"]
    assert count == loaded["adam"].count == 3 and mu is loaded["adam"]["mu"]
    assert mu["w"].tolist() == [0, 1] and loaded["key"] == expected["key"]
    assert loaded["paths"] == expected["paths"]
    assert repr(loaded["times"]) == repr(expected["times"])


def test_version_2_is_written_as_it_always_was(tmp_path):
    checkpointer = loadstone.Checkpointer(tmp_path)
    checkpointer.save(1, version_2(), metric=0.25)
    checkpointer.wait()
    (written,) = tmp_path.iterdir()
    assert written.read_bytes() == (DATA / "version-2.safetensors").read_bytes()


def test_what_ranks_saved_reads_as_it_always_did():
    loaded = loadstone.load(DATA / "version-2-ranks")
    assert loaded["w"].tolist() == np.arange(15).reshape(5, 3).tolist()
    assert loaded["tied"] is loaded["w"]
    assert (loaded["common"].tolist(), loaded["own"].tolist()) == ([1, 1], [0, 0])
    assert (loaded["rank"], loaded["only1"].tolist()) == (0, [7])


def sealed(fields, described=None):
    text = json.dumps(
        [fields, described] if described else fields, separators=(",", ":"), sort_keys=True
    )
    return {**fields, "seal": f"{zlib.crc32(text.encode()):08x}"}


def test_a_step_of_1024_ranks_written_as_the_manual_says(tmp_path):
    save, ranks = "0123456789ab", 1024
    for rank in range(ranks):
        name, row = f"w@{rank},0", np.full((1, 2), rank, np.int32)
        part = {"save": save, "rank": rank}
        if not rank:
            part["state"] = {"tensors": {"w": ["int32", [ranks, 2]]}}
        checksums = {name: f"{zlib.crc32(row.tobytes()):08x}"}
        fields = sealed(
            {"version": 2, "part": part, "checksums": checksums}, [[name, "I32", [1, 2]]]
        )
        file = tmp_path / f"rank-{rank:05}.{save}.safetensors"
        safetensors.numpy.save_file({name: row}, file, {"loadstone": json.dumps(fields)})
    index = sealed({"version": 2, "save": save, "ranks": ranks})
    (tmp_path / "loadstone.json").write_text(json.dumps(index))
    assert loadstone.load(tmp_path)["w"][:, 1].tolist() == list(range(ranks))


def test_the_checksums_are_as_the_manual_says():
    data = (DATA / "version-1.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    fields = json.loads(header.pop("__metadata__")["loadstone"])
    for name, item in header.items():
        begin, end = item["data_offsets"]
        assert int(fields["checksums"][name], 16) == zlib.crc32(data[start:][begin:end])
    seal, _ = fields.pop("seal"), fields.pop("version")
    tensors = [[name, item["dtype"], item["shape"]] for name, item in sorted(header.items())]
    text = json.dumps([fields, tensors], separators=(",", ":"), sort_keys=True)
    assert int(seal, 16) == zlib.crc32(text.encode())


def test_a_newer_version_is_refused():
    with pytest.raises(loadstone.FormatError, match=r"newer loadstone.*version 99.*Upgrade"):
        loadstone.open(with_entry('{"version":99,"ties":"in a form yet to come"}'))


def test_unknown_fields_are_ignored():
    assert list(loadstone.open(with_entry('{"version":1,"hint":[1]}'))) == ["w"]


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version":0}', '{"version":true}', '{"version":1,"ties":{"a":1}}']
)
def test_a_malformed_entry(text):
    with pytest.raises(loadstone.DamagedError, match="loadstone metadata"):
        loadstone.open(with_entry(text))


_COLLIDING = ",".join(f'{{"int":"{n * (2**61 - 1):#x}"}}' for n in range(1000))
_BAD_VALUES = {
    "unknown tag": '{"pickle":"gAQu"}',
    "odd dict": '{"dict":[1]}',
    "list as a key": '{"dict":[[],1]}',
    "huge key": f'{{"dict":[{{"int":"{"f" * 5000}"}},1]}}',
    "colliding members": f'{{"set":[{_COLLIDING}]}}',
    "base64": '{"bytes":"!"}',
    "numpy size": '{"numpy":["int32","00"]}',
    "range step": '{"range":[0,1,0]}',
    "date": '{"date":"2023-02-29"}',
    "duration": '{"timedelta":[1e99,0,0]}',
    "field name": '{"fields":[1,2]}',
    "deque length": '{"deque":[],"maxlen":-1}',
}


@pytest.mark.parametrize("fault", _BAD_VALUES)
def test_a_malformed_value(fault):
    with pytest.raises(loadstone.DamagedError, match="makes no sense"):
        loadstone.open(with_tree(_BAD_VALUES[fault]))


@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_deep_nesting_names_the_limit(depth):
    with pytest.raises(loadstone.LimitError, match="depth"):
        loadstone.open(with_tree("[" * depth + "]" * depth))


def test_an_entry_left_behind_by_another_tool():
    with pytest.warns(UserWarning, match="opens as flat tensors"):
        assert list(loadstone.open(with_tree('{"tensor":"removed"}'))) == ["w"]
