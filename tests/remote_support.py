"""Fixtures and checks that the tests of remote sources share."""

import multiprocessing
import os
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from web_server import Hub, Server

import loadstone

TENSORFLOW = Path(__file__).parent / "data" / "tensorflow"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server of an empty folder, with short pauses, an empty cache and no proxy."""
    monkeypatch.setattr("loadstone._storage.remote.retries.FIRST_PAUSE", 0.001)
    monkeypatch.setenv("LOADSTONE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LOADSTONE_RETRY_TIME", "0.05")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "site").mkdir()
    with Server(tmp_path / "site") as running:
        yield running


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """A gated org/repo. huggingface_hub reads its environment on import, hence the constants."""
    from huggingface_hub import constants

    with Server(tmp_path) as front:
        front.route = hub = Hub(server)
        hub.front, hub.token = front, "hf_SECRET"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, front.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", front.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        monkeypatch.setenv("HF_ENDPOINT", front.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        hub.main = hub.commit()
        publish(hub.main / "model.safetensors", weights())
        yield hub


@pytest.fixture
def clock(monkeypatch):
    """The default time for retries, on a clock that pauses move on at once."""
    state = SimpleNamespace(now=0, pauses=[], on_pause=lambda: None)

    def pause(seconds):
        state.now += seconds
        state.pauses.append(seconds)
        state.on_pause()
        return True

    monkeypatch.setattr("loadstone._storage.remote.retries.pause", pause)
    monkeypatch.setattr("loadstone._storage.remote.retries.FIRST_PAUSE", 0.2)
    monkeypatch.delenv("LOADSTONE_RETRY_TIME")
    return state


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
