"""One transaction: kills, other writers, readers, permissions and file objects."""

import io
import itertools
import json
import multiprocessing
import os
import signal
import stat
import threading

import numpy as np
import pytest
import torch
from folder_support import files_in, write
from support import assert_same
from test_faults import die_at

import loadstone

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def state(value):
    return {f"t{n}": np.full(100, value, np.int32) for n in range(3)}


def values(source):
    return {int(array[0]) for array in loadstone.load(source).values()}


def model(folder, value):
    loadstone.save(state(value), folder)
    templates = {"additional_chat_templates/a.jinja": str(value)}
    return write(folder, {"config.json": {"save": value}, "vocab.txt": str(value), **templates})


def saves_in(folder):
    """As any program sees them, before loadstone has looked."""
    texts = ["vocab.txt", "additional_chat_templates/a.jinja"]
    found = {int((folder / name).read_text()) for name in texts}
    return found | {json.loads((folder / "config.json").read_text())["save"]} | values(folder)


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda number: None)


@pytest.mark.parametrize(("old", "new"), [(None, 400), (800, None)])
@pytest.mark.parametrize("lacking", [(), ("link",), ("link", "symlink")], ids="-".join)
@pytest.mark.usefixtures("no_sync")
def test_weights_config_and_assets_commit_together(tmp_path, monkeypatch, old, new, lacking):
    for call in lacking:
        monkeypatch.delattr(os, call, raising=False)
    first, second = model(tmp_path / "1", 1), model(tmp_path / "2", 2)
    folder, outcomes = tmp_path / "out", set()
    for step in itertools.count(0, 2):
        loadstone.convert(first, folder, max_shard_size=old)
        assert not [name for name in os.listdir(folder) if name.startswith(".")]
        died = die_at(
            step, signal.SIGKILL, lambda: loadstone.convert(second, folder, max_shard_size=new)
        )
        if not hasattr(os, "link"):
            loadstone.open(folder).close()  # which finishes or undoes the commit
        outcomes.add(tuple(saves_in(folder)))
        if not died:
            break
    assert outcomes == {(1,), (2,)}


def test_a_commit_that_fails_is_undone(tmp_path, monkeypatch):
    folder, second = model(tmp_path / "1", 1), model(tmp_path / "2", 2)
    before, replace, calls = files_in(folder), os.replace, itertools.count()

    def failing(*paths):
        if next(calls) == 3:
            raise OSError(28, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(loadstone.SourceError, match="no space"):
        loadstone.convert(second, folder, max_shard_size=400)
    assert (saves_in(folder), files_in(folder)) == ({1}, before)
    assert not any(path.is_symlink() for path in folder.rglob("*"))


def keep_converting(source, target, size):
    import fcntl

    fcntl.flock = fcntl.lockf = lambda *_: None  # as on a mount where each node has its own locks
    for _ in range(12):
        loadstone.convert(source, target, max_shard_size=size)


@pytest.mark.usefixtures("no_sync")
def test_writers_and_a_reader_with_no_shared_locks(tmp_path):
    folder, context = model(tmp_path / "0", 0), multiprocessing.get_context("fork")
    writers = [
        context.Process(target=keep_converting, args=(model(tmp_path / str(n), n), folder, size))
        for n, size in enumerate([400, 400, None], 1)
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        try:
            with loadstone.open(folder) as checkpoint:
                seen = values(checkpoint) | {checkpoint.config["save"]}
        except loadstone.LoadstoneError:
            continue
        assert len(seen) == 1
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert len(saves_in(folder)) == 1
    assert not [name for name in os.listdir(folder) if name.startswith(".")]


def test_an_open_model_does_not_take_a_later_saves_tokenizer(tmp_path):
    with loadstone.open(model(tmp_path / "1", 1)) as checkpoint:
        loadstone.convert(model(tmp_path / "2", 2), tmp_path / "1")
        assert checkpoint.config == {"save": 1}
        with pytest.raises(loadstone.SourceError, match="changed or replaced"):
            loadstone.save(checkpoint, tmp_path / "out")


def test_a_signal_handler_may_save_to_the_folder_that_is_being_committed(tmp_path, monkeypatch):
    replace, calls = os.replace, itertools.count()

    def interrupted(*paths):
        if next(calls) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        replace(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    before = signal.signal(
        signal.SIGUSR1, lambda *_: loadstone.save(state(2), tmp_path, max_shard_size=400)
    )
    try:
        loadstone.save(state(1), tmp_path, max_shard_size=400)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert values(tmp_path) == {2}


@pytest.mark.parametrize("size", [None, 400])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_what_is_replaced_keeps_its_permissions(tmp_path, size, mode):
    loadstone.save(state(1), tmp_path)
    (tmp_path / "model.safetensors").chmod(mode)
    loadstone.save(state(2), tmp_path, max_shard_size=size)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {mode}


class Pipe(io.RawIOBase):
    """Cannot seek, and takes a little at a time."""

    data = b""

    def writable(self):
        return True

    def write(self, data):
        self.data += bytes(data[:1000])
        return min(len(data), 1000)


@pytest.mark.parametrize(
    ("format", "suffix"),
    [(None, "safetensors"), ("torch", "pt"), ("NPZ", "npz"), ("paddle", "pdparams")],
)
def test_a_file_object_gets_the_bytes_of_the_file(tmp_path, format, suffix, monkeypatch):
    monkeypatch.setattr("loadstone._saving.in_order._WINDOW", 500)
    weight = torch.randn(7, 30, 3)
    tree = {"w": weight.transpose(0, 2), "tied": weight, "b": weight, "none": weight[:0], "n": 3}
    loadstone.save(tree, pipe := Pipe(), format=format)
    loadstone.save(tree, tmp_path / f"m.{suffix}")
    assert pipe.data == (tmp_path / f"m.{suffix}").read_bytes()
    assert_same(loadstone.load(pipe.data)["w"], tree["w"])


def test_a_file_object_that_cannot_take_it():
    with pytest.raises(ValueError, match="open for text"):
        loadstone.save({}, io.StringIO())
    with pytest.raises(ValueError, match="takes one file"):
        loadstone.save(state(1), io.BytesIO(), max_shard_size=400)


@pytest.mark.parametrize(
    ("name", "format", "file", "found"),
    [
        ("weights", "torch", "weights", "torch-zip"),
        ("m.dat", "safetensors", "m.dat", "safetensors"),
        ("m/", "pt", "m/pytorch_model.bin", "torch-zip"),
        ("m.pth.tar", None, "m.pth.tar", "torch-zip"),
        ("SmolLM2-1.7B", None, "SmolLM2-1.7B/model.safetensors", "safetensors"),
        ("Qwen2.5-7B-Instruct", None, "Qwen2.5-7B-Instruct/model.safetensors", "safetensors"),
    ],
)
def test_what_a_name_and_a_format_mean(tmp_path, name, format, file, found):
    loadstone.save(state(1), f"{tmp_path}/{name}", format=format)
    assert files_in(tmp_path) == [file]
    assert loadstone.open(tmp_path / file).format == found


@pytest.mark.parametrize(
    ("format", "words"), [("torch", "names another format"), ("safetensor", "Did you mean")]
)
def test_a_format_that_cannot_be_meant(tmp_path, format, words):
    with pytest.raises(ValueError, match=words):
        loadstone.save({}, tmp_path / "m.safetensors", format=format)
