"""Which file a folder means, and what is said of files that are not read."""

import pickle
import struct

import pytest
from tensorflow_tables import field

import loadstone
from loadstone import FormatError, LoadstoneError
from loadstone._filesets.search import find
from loadstone._storage.folders import Folder, LocalFolder

ORDER = [".metadata", "__0.metadata", "checkpoint", "variables/variables.index", "last.ckpt"]


def folder_of(path, *names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text('model_checkpoint_path: "m"' if name == "checkpoint" else "?")
    return LocalFolder(str(path))


class Unlisted(Folder):
    """Like a folder on a web server."""

    def __init__(self, *files):
        super().__init__("far")
        self.files, self.requests = files, 0

    def has(self, name):
        self.requests += 1
        return name in self.files


@pytest.mark.parametrize("first", range(len(ORDER)))
def test_the_order_of_search(tmp_path, first):
    assert find(folder_of(tmp_path, *ORDER[first:]), "") == ORDER[first]


@pytest.mark.parametrize(
    "names",
    [
        "m-00001-of-00002.gguf m-00002-of-00002.gguf",
        "m.pt.index.json m-00001-of-00002.pt m-00002-of-00002.pt",
        "m.index m.data-00000-of-00002 m.data-00001-of-00002 m.meta",
        "m.ckpt-5.index m.ckpt-5.data-00000-of-00001 graph.pbtxt",
        "export-00000-of-00002 export-00001-of-00002 export.meta",
        "m.weights.json m_00000.weights.h5 m_00001.weights.h5",
        " ".join(f"shard-0000{n}-model-00001-of-00002.safetensors" for n in (1, 2)),
        "m.onnx m.onnx.data",
        "m.onnx m.onnx_data",
        "checkpoint_1 notes",
        "flax_model.msgpack tokenizer.model",
        "model.weights.h5 metadata.json",
        "m.PDPARAMS m.pdmodel",
        "m.npz old.pt/x",
        "weights.dat tokenizer.model LICENSE",
    ],
)
def test_the_only_candidate(tmp_path, names):
    folder = folder_of(tmp_path, *names.split(), "config.json", "README.md", ".gitattributes")
    assert find(folder, "") == names.split()[0]


@pytest.mark.parametrize(
    "names",
    [
        "a.pt b.npz",
        "checkpoint_1 checkpoint_2",
        "a.index b.index",
        "q4-00001-of-00002.gguf q8-00001-of-00002.gguf",
    ],
)
def test_several_candidates_are_listed(tmp_path, names):
    with pytest.raises(FormatError, match="several checkpoints: '{}', '{}'".format(*names.split())):
        find(folder_of(tmp_path, *names.split()), "")


def test_a_file_called_checkpoint_may_be_the_weights(tmp_path):
    (tmp_path / "checkpoint").write_bytes(pickle.dumps({"step": 3}))
    assert loadstone.load(tmp_path) == loadstone.load(tmp_path / "checkpoint") == {"step": 3}


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        ("", FormatError, "no checkpoint.*empty"),
        ("config.json", FormatError, "no checkpoint.*'config.json'"),
        ("model-00001-of-00002.safetensors", FileNotFoundError, "other shards"),
        ("m.data-00000-of-00002 m.data-00001-of-00002", FileNotFoundError, "'m.index'"),
        ("__0_0.distcp", LoadstoneError, r"\.metadata"),
        ("m.json m.pdiparams", FormatError, "Paddle inference"),
        ("__model__ __params__", FormatError, "Paddle inference"),
    ],
)
def test_folders_with_nothing_to_read(tmp_path, names, error, words):
    folder_of(tmp_path, *names.split())
    with pytest.raises(error, match=words):
        loadstone.open(tmp_path)


def test_the_prefix_of_a_paddle_export_is_named(tmp_path):
    (tmp_path / "m.pdiparams").write_bytes(bytes(16) + b"\6\0\0\0\x08\5\x10\2")
    with pytest.raises(FormatError, match="Paddle inference"):
        loadstone.open(tmp_path / "m")


def test_a_folder_that_cannot_be_listed():
    folder = Unlisted("m.pt", "m.index")
    assert (find(folder, "m.pt"), folder.requests) == ("m.pt", 1)
    assert find(folder, "m") == "m.index"
    assert find(Unlisted("variables/variables.index"), "") == "variables/variables.index"


UNSUPPORTED = [
    ("TFLite", b"\x1c\0\0\0TFL3"),
    ("ExecuTorch", b"\x1c\0\0\0ET12"),
    ("ONNX Runtime", b"\x14\0\0\0ORTM"),
    ("GGML", b"lmgg"),
    ("Lua Torch", struct.pack("<3i", 4, 1, 3) + b"V 1"),
    ("Lua Torch", struct.pack("<4i", 3, 1, 2, 2)),
    ("MXNet", struct.pack("<2Q", 0x112, 0)),
    ("joblib", b"ZF0x1f"),
    ("frozen graph", field(1, field(1, b"input") + field(2, b"Placeholder"))),
    ("Paddle inference", bytes(16) + b"\6\0\0\0\x08\5\x10\2\x10\3"),
    ("Paddle inference", field(1, field(1, 0) + field(2, -1))),
    ("Paddle inference", b'{"base_code":{"magic":"pir","trainable":true}}'),
]


@pytest.mark.parametrize(("words", "start"), UNSUPPORTED)
def test_formats_that_are_not_read_are_named(words, start):
    with pytest.raises(FormatError, match=f"{words}.*does not read"):
        loadstone.open(start.ljust(64, b" "))


def test_the_suffix_names_a_format_only_when_content_cannot(tmp_path):
    (tmp_path / "m.caffemodel").write_bytes(field(1, b"AlexNet") + field(100, bytes(40)))
    with pytest.raises(FormatError, match="Caffe"):
        loadstone.open(tmp_path)
    (tmp_path / "m.caffemodel").write_bytes(pickle.dumps({"step": 3}))
    assert loadstone.load(tmp_path) == {"step": 3}
