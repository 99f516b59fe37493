"""Fixtures and checks that the tests of remote sources share."""

import multiprocessing
import os
import traceback
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from web_server import Server

import loadstone

TENSORFLOW = Path(__file__).parent / "data" / "tensorflow"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server of an empty folder, with short pauses, an empty cache and no proxy."""
    monkeypatch.setattr("loadstone._storage.remote.retries.FIRST_PAUSE", 0.001)
    monkeypatch.setenv("LOADSTONE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LOADSTONE_RETRY_TIME", "0.3")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "site").mkdir()
    with Server(tmp_path / "site") as running:
        yield running


def weights(seed=0, rows=256):
    rng = np.random.default_rng(seed)
    return {name: rng.random((rows, 256), np.float32) for name in "abcd"}


def publish(path, state):
    """Write or replace a safetensors file, as a later upload would."""
    before = path.stat().st_mtime if path.exists() else 1e9
    save_file(state, path)
    os.utime(path, (before + 10, before + 10))
    return state


def assert_holds(source, state):
    loaded = loadstone.load(source)
    assert {name: (a.shape, a.tobytes()) for name, a in loaded.items()} == {
        name: (a.shape, a.tobytes()) for name, a in state.items()
    }


def everything_said(error):
    """The text of an error and of all that is chained to it, even if hidden."""
    texts = traceback.format_exception_only(error)
    while error is not None:
        texts += [repr(error), str(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "".join(texts)


def in_forked_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    return child.exitcode == 0
