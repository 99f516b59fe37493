import argparse
import contextlib
import io
import json
import os
import pickle
import random
import struct
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import torch
from support import run_cli, torch_bytes

import loadstone
from loadstone._inspecting.scan import scan
from loadstone._pickles.imports import COMPUTED, FROM_BYTES

GETCWD = f"{os.getcwd.__module__}.getcwd"
STATE = {"w": torch.ones(400), "a": np.arange(300), "n": np.float32(1), "s": {1}, "b": b"x"}


class Call:
    def __init__(self, function=os.getcwd, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


CALL = pickle.dumps(Call(), 2)
HARMLESS = pickle.dumps({}, 2)


def legacy_bytes(value, **options):
    return torch_bytes(value, _use_new_zipfile_serialization=False, **options)


def zipped(*members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(*members):
    buffer = io.BytesIO()
    tables = [("storages", pickle.dumps(0) + pickle.dumps([])), ("tensors", pickle.dumps(0))]
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in (*tables, *members):
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


class Recorder(pickle.Unpickler):
    """Python's own answer to what a pickle imports."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        self.names.add(f"{module}.{name}")
        return type(
            "Anything", (dict,), {"__init__": lambda *_: None, "__setstate__": lambda *_: None}
        )


@pytest.mark.parametrize("protocol", range(6))
def test_imports_are_those_that_python_asks_for(protocol):
    shared = [1.5, 2**70, "é" * 2000, b"\xff" * 2000, None, True, (1, 2, 3, 4), frozenset({1})]
    data = pickle.dumps([shared, shared, Call(), argparse.Namespace(a=shared), 1j], protocol)
    (recorder := Recorder(data)).load()
    report = scan(data)
    assert ({*report.known, *report.unknown}, report.problems) == (recorder.names, ())
    assert report.unknown == tuple(sorted(["argparse.Namespace", GETCWD]))


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("dump", [torch_bytes, legacy_bytes, None])
def test_plain_checkpoints_are_clean(dump, protocol):
    report = scan(dump(STATE, pickle_protocol=protocol) if dump else pickle.dumps(STATE, protocol))
    assert (report.unknown, report.problems, report.clean) == ((), (), True)
    assert {"torch._utils._rebuild_tensor_v2", "torch.FloatStorage"} <= set(report.known)


@pytest.mark.parametrize(("suffix", "most"), [(".safetensors", 260), (".npz", 1), (".pt", 1)])
def test_what_loadstone_writes_is_clean(tmp_path, suffix, most):
    for length in range(0, most, 8):  # the first byte of safetensors is each opcode in turn
        loadstone.save({"w" * length + "x": np.ones(3)}, tmp_path / f"m{suffix}")
        assert scan(tmp_path / f"m{suffix}").clean


HIDING_PLACES = {
    "zip": torch_bytes({"w": torch.ones(1), "x": Call()}),
    "legacy": legacy_bytes(Call()),
    "before the magic number": CALL[:-1] + b"0" + legacy_bytes({})[2:],
    "in place of the list of storages": legacy_bytes({})[: -len(pickle.dumps([], 2))] + CALL,
    "second pickle": HARMLESS + CALL,
    "no signature": b"N0" + CALL[2:],
    "cut after the global": CALL[:-3],
    "garbled after the global": CALL[:-1] + b"\xff" * 20,
    "after a number that only C parses": b"I0x10\n0" + CALL[2:],
    "after a tensor that open refuses": b"ctorch._utils\n_rebuild_tensor_v2\n)R0" + CALL[2:],
    "after a value that open refuses": b"\x80\x02]Nb0" + CALL[2:],
    "instance": b"(i" + GETCWD.replace(".", "\n").encode() + b"\n.",
    "constants": zipped(("a/data.pkl", HARMLESS), ("a/constants.pkl", CALL)),
    "upper case": zipped(("a/DATA.PKL", CALL)),
    "deflated": zipped(("a/data.pkl", CALL), method=zipfile.ZIP_DEFLATED),
    "wrong checksum": zipped(("a/data.pkl", CALL[:-1] + b"x")).replace(CALL[:-1] + b"x", CALL),
    "zip cut short": torch_bytes(Call())[:300],
    "tar": tarred(("pickle", CALL)),
    "repeated in a tar": tarred(("pickle", HARMLESS), ("pickle", CALL)),
    "pickled storage": pickle.dumps(Call(torch.storage._load_from_bytes, legacy_bytes(Call())), 2),
    "pickled zip": pickle.dumps(Call(torch.storage._load_from_bytes, torch_bytes(Call())), 4),
    "npy": npy(np.array([Call()])),
    "npz": zipped(("a.npy", npy(np.ones(2))), ("b.npy", npy(np.array([Call()])))),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_an_import_is_found(tmp_path, place):
    (tmp_path / "m.pt").write_bytes(HIDING_PLACES[place])
    result = run_cli("scan", tmp_path / "m.pt", "--json")
    assert (result.exit_code, json.loads(result.stdout)["unknown"]) == (1, [GETCWD])


def test_a_safetensors_file_that_is_a_pickle_too():
    body = b"\n" + CALL  # the header's length starts with V, which takes a line of text
    header = json.dumps(
        {"w": {"dtype": "U8", "shape": [len(body)], "data_offsets": [0, len(body)]}}
    )
    data = struct.pack("<Q", ord("V")) + header.encode().ljust(ord("V")) + body
    assert (loadstone.open(data).format, pickle.loads(data)) == ("safetensors", os.getcwd())
    assert scan(data).unknown == (GETCWD,)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (pickle.dumps(Call(eval, "data", {"data": np.ones(2)}), 2), "builtins.eval"),
        (pickle.dumps(Call(getattr, dict, "get"), 4), "builtins.getattr"),
        (b"Vos\nc_codecs\nencode\n(Vflfgrz\nVrot13\ntR\x93.", COMPUTED),
        (b"\x80\x02\x82\x07.", "(copyreg extension 7)"),
        (pickle.dumps(Call(torch.storage._load_from_bytes, Call(bytes, [46])), 4), FROM_BYTES),
        (pickle.dumps(Call(list, [torch.storage._load_from_bytes]), 4), FROM_BYTES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_run_anything_is_never_known(tmp_path, data, name):
    (tmp_path / "m.pdparams").write_bytes(data)
    report = scan(tmp_path / "m.pdparams")
    assert (report.unknown, name in report.known) == ((name,), False)


UNFOLLOWED = {
    "empty": b"",
    "text": b"version https://git-lfs.github.com/spec/v1\n",
    "cut": pickle.dumps(STATE)[:-20],
    "cut in its storages": legacy_bytes(STATE)[:-20],
    "cut zip": torch_bytes(STATE)[:-200],
    "trailing bytes": HARMLESS + b"\xff\xfe",
    "repeated record": zipped(("a/data.pkl", CALL), ("a/data.pkl", HARMLESS)),
    "zip of a cut checkpoint": zipped(("model.pt", torch_bytes(STATE)[:-200])),
    "unknown compression": zipped(("a/data.pkl", CALL), method=zipfile.ZIP_BZIP2),
    "repeated table": tarred(("pickle", HARMLESS), ("storages", CALL)),
    "stopped inside its frame": b"\x80\x04\x95" + struct.pack("<Q", 4) + b"N.N.",
    "past its frame": b"\x80\x04\x95" + struct.pack("<Q", 3) + b"C\x04abcd.",
}


@pytest.mark.parametrize("case", UNFOLLOWED)
def test_what_cannot_be_followed_is_not_clean(tmp_path, case):
    (tmp_path / "m.pt").write_bytes(UNFOLLOWED[case])
    result = run_cli("scan", tmp_path / "m.pt")
    assert (result.exit_code, "No verdict" in result.stdout) == (2, True)
    assert "m.pt" in result.stderr


def test_a_limit_leaves_no_verdict(tmp_path):
    (tmp_path / "m.pt").write_bytes(b"N0" * 5000 + CALL)
    result = run_cli("scan", tmp_path / "m.pt", "--limit", "opcodes=100")
    assert (result.exit_code, "opcodes=100" in result.stderr) == (2, True)


def test_every_shard_and_every_pickle_in_a_folder(tmp_path):
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "missing", "b": "shard"}}))
    torch.save({"b": Call()}, tmp_path / "shard")
    report = scan(index)
    assert (report.unknown, len(report.problems)) == ((GETCWD,), 1)
    (tmp_path / "other").mkdir()
    loadstone.save({"w": np.ones(1)}, tmp_path / "other" / "model.safetensors")
    torch.save(Call(), tmp_path / "other" / "training_args.bin")
    assert scan(tmp_path / "other").unknown == (GETCWD,)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("extra", "unknown"), [(3, ()), (Call(), (GETCWD,))])
def test_the_items_of_a_distributed_checkpoint(tmp_path, extra, unknown):
    from torch.distributed.checkpoint import save

    save({"w": torch.ones(2), "extra": extra}, checkpoint_id=tmp_path, no_dist=True)
    for source in (tmp_path, tmp_path / "__0_0.distcp"):
        report = scan(source)
        assert (report.unknown, report.problems, report.pickles) == (unknown, (), 3)


def test_names_stay_text(tmp_path):
    (tmp_path / "m.pkl").write_bytes(b"c\x1b[2J\n[red]x\n.")
    result = run_cli("scan", tmp_path / "m.pkl")
    assert (result.exit_code, r"\x1b[2J.[red]x" in result.stdout) == (1, True)


def test_garbled_pickles_hide_nothing_from_a_clean_verdict():
    rng, whole = random.Random(0), [{"a": (1, "b", [2.0])}, Call(), {3}, Call(dict)]
    for _ in range(600):
        data = bytearray(pickle.dumps(whole, rng.choice([0, 2, 4])))
        for _ in range(2):
            data[rng.randrange(len(data))] = rng.choice(b"(0.12NKUChq)}]\x85\x93\x94\n")
        report, recorder = scan(data), Recorder(data)
        if not report.problems and COMPUTED not in report.unknown:
            with contextlib.suppress(Exception):
                recorder.load()
            assert recorder.names <= {*report.known, *report.unknown}, data
