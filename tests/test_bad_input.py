"""Files that are not what they should be get one sentence, and never wrong values."""

import gzip
import json
import struct

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_same, run_cli, torch_bytes
from torch.utils.serialization import config

import loadstone

STATE = {"first": torch.arange(600.0).reshape(20, 30), "second": torch.ones(20, 30)}
WHOLE = {
    "zip": torch_bytes(STATE),
    "legacy": torch_bytes(STATE, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.numpy.save({name: t.numpy() for name, t in STATE.items()}),
}


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def item(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n",
            "548,105,171",
        ),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "web page"),
        (b"Entry not found, or access is denied", "text file"),
        (gzip.compress(WHOLE["zip"])[:-20], "cut short"),
        (bytes(5000), "zeros"),
        (WHOLE["zip"][:-200], "cut short"),
        (WHOLE["legacy"][:-1], f"ends at byte {len(WHOLE['legacy']):,}.*cut short"),
        (WHOLE["legacy"][:200], "cut short"),
        (WHOLE["safetensors"][:-1], "tensor 'second' ends at byte.*cut short"),
        (WHOLE["safetensors"][:50], "header ends at byte.*cut short"),
        (safetensors_file({"a": item(0, 4), "b": item(2, 6)}, bytes(6)), "'b' overlaps"),
        (safetensors_file({"a": item(2, 4)}, bytes(4)), "does not follow"),
        (safetensors_file({"a": item(0, 4, "F32")}, bytes(4)), "does not fit its shape"),
        (safetensors_file({"a": item(0, 1, shape=[True])}, bytes(1)), "impossible shape"),
        (safetensors_file({"a": {"dtype": "U8"}}), "a dtype, a shape and a place"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_has_the_file_the_cause_and_no_traceback(tmp_path, content, message):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(loadstone.LoadstoneError, match=rf"model\.bin: .*{message}"):
        loadstone.open(tmp_path / "model.bin")
    result = run_cli("convert", tmp_path / "model.bin", tmp_path / "out" / "model.safetensors")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert not (tmp_path / "out").exists()


def test_a_missing_file(tmp_path):
    (tmp_path / "model.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'model\.pt'") as caught:
        loadstone.open(tmp_path / "modle.pt")
    assert isinstance(caught.value, loadstone.SourceError)


def test_harmless_oddities_of_safetensors():
    header = {"__metadata__": None, "a": item(0, 2) | {"more": 1}, "b": item(2, 3, "F9")}
    checkpoint = loadstone.open(safetensors_file(header, b"\1\2\3 trailing"))
    assert checkpoint["a"].read().tolist() == [1, 2]
    with pytest.raises(loadstone.FormatError, match=r"tensor 'b'.*dtype 'F9'"):
        checkpoint["b"].read()


def test_a_flipped_bit_is_caught_by_every_read_that_covers_it(tmp_path, any_pieces):
    data = bytearray(WHOLE["zip"])
    data[data.index(STATE["second"].numpy().tobytes()) + 2000] ^= 1
    checkpoint = loadstone.open(data)
    second = checkpoint["second"]
    for read in (
        second.read,
        second.T[::-1].astype("float16").read,
        second.T.reshape(-1).read,
        lambda: loadstone.load(data),
        lambda: loadstone.load({"second": second[:5], "second too": second[5:]}),
        lambda: loadstone.verify(data),
        lambda: loadstone.verify(loadstone.open(data, verify=False)),
        lambda: loadstone.save({"second": second.T}, tmp_path / "out.safetensors"),
    ):
        with pytest.raises(loadstone.DamagedError, match=r"tensor 'second.*checksum"):
            read()
    assert not list(tmp_path.iterdir())
    assert_same(checkpoint["first"].read(), STATE["first"])
    assert loadstone.load(data, verify=False)["second"].max() > 1


def test_verify_says_what_had_no_checksum():
    assert loadstone.verify(WHOLE["zip"]).checked == ("first", "second")
    with config.patch("save.compute_crc32", False):
        without = torch_bytes(STATE)
    for data in (without, WHOLE["legacy"], WHOLE["safetensors"]):
        report = loadstone.verify(data)
        assert (report.checked, report.unchecked) == ((), ("first", "second"))


class TestShards:
    @pytest.fixture
    def index(self, tmp_path):
        loadstone.save({name: np.full(4, ord(name)) for name in "abc"}, tmp_path, max_shard_size=32)
        return tmp_path / "model.safetensors.index.json"

    def place(self, index, **places):
        content = json.loads(index.read_text())
        content["weight_map"] |= places
        index.write_text(json.dumps(content))

    def test_a_missing_shard_is_named(self, index):
        index.with_name("model-00002-of-00003.safetensors").unlink()
        with pytest.raises(FileNotFoundError, match="model-00002-of-00003"):
            loadstone.open(index.parent)

    def test_a_tensor_that_is_not_in_its_shard(self, index):
        self.place(index, a="model-00002-of-00003.safetensors")
        with pytest.raises(loadstone.DamagedError, match="puts 'a' in 'model-00002"):
            loadstone.open(index)

    def test_the_index_decides_between_copies(self, index):
        loadstone.save({"a": np.zeros(1), "b": np.zeros(1)}, index.with_name("newer.safetensors"))
        self.place(index, a="newer.safetensors")
        loaded = loadstone.load(index)
        assert (loaded["a"][0], loaded["b"][0]) == (0, ord("b"))

    @pytest.mark.parametrize("name", ["../x.safetensors", "/x", "a/../../x", "..\\x", "C:\\x", ""])
    def test_a_shard_outside_the_folder(self, index, name):
        self.place(index, a=name)
        with pytest.raises(loadstone.FormatError, match="outside its folder"):
            loadstone.open(index)

    def test_an_index_that_names_itself(self, index):
        self.place(index, a=index.name)
        with pytest.raises(loadstone.FormatError, match="a shard is JSON"):
            loadstone.open(index)

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_an_index_that_windows_saved(self, index, encoding):
        text = "\n\n" + index.read_text() + "\n"
        index.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert list(loadstone.open(index)) == ["a", "b", "c"]
