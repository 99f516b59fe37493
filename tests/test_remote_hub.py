"""hf:// against a stand-in for the Hub."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants
from remote_support import TENSORFLOW, assert_holds, everything_said, hub, publish, server, weights
from support import assert_same

import loadstone

__all__ = ["hub", "server"]


@pytest.mark.parametrize("api", [True, False])
def test_names_and_revisions(hub, api):
    hub.api = api
    loadstone.save(weights(1), hub.commit("refs/pr/1") / "a" / "b", max_shard_size="300KB")
    shutil.copytree(TENSORFLOW, hub.commit("my/branch") / "tf")
    for url in ("org/repo", "org/repo/", "models/org/repo@main/model.safetensors"):
        assert_holds(f"hf://{url}", weights())
    for url in ("@refs/pr/1/a/b", "@refs%2Fpr%2F1/a/b/model.safetensors.index.json"):
        assert_holds(f"hf://org/repo{url}", weights(1))
    assert loadstone.diff("hf://org/repo@my%2Fbranch/tf/kinds", TENSORFLOW / "kinds").equal
    assert hub.front.idle() and hub.storage.idle()


@pytest.mark.parametrize("api", [True, False])
def test_the_revision_is_pinned(hub, api):
    hub.api = api
    with loadstone.open("hf://org/repo") as checkpoint:
        publish(hub.commit() / "model.safetensors", weights(1))
        hub.signature += 1  # the link that it followed has expired
        assert_same(checkpoint["a"].read(), weights()["a"])
        sent = pickle.dumps(checkpoint)
    assert b"SECRET" not in sent
    assert_holds(pickle.loads(sent), weights())
    assert_holds("hf://org/repo", weights(1))


def test_the_token_stays_with_the_hub(hub):
    assert_holds("hf://org/repo", weights())
    assert {r.headers["Authorization"] for r in hub.front.log} == {f"Bearer {hub.token}"}
    assert {r.headers["Authorization"] for r in hub.storage.log} == {None}


@pytest.mark.parametrize(
    ("url", "token", "words"),
    [
        ("hf://org/other", "hf_SECRET", "no such repository"),
        ("hf://org/repo@other", "hf_SECRET", "no such branch"),
        ("hf://org/repo/model.safetensor", "hf_SECRET", "Did you mean 'model.safetensors'"),
        ("hf://org/repo", "hf_SECRET_wrong", "gated"),
        ("hf://org/repo", "hf_SECRET\u2028x", "malformed"),
        ("hf://", "hf_SECRET", "names no repository"),
        ("hf://org/repo@../../x", "hf_SECRET", "names no repository"),
    ],
)
def test_refusals(hub, monkeypatch, url, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(loadstone.LoadstoneError, match=words) as caught:
        loadstone.open(url)
    assert "SECRET" not in everything_said(caught.value)
    assert hub.front.idle()


def test_convert_and_fetch_bring_the_config(hub, tmp_path):
    (hub.main / "config.json").write_text("{}")
    assert loadstone.convert("hf://org/repo", tmp_path / "out").copied == ("config.json",)
    folder = loadstone.fetch("hf://org/repo")
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    assert_holds(folder, weights())


def test_the_cache_of_huggingface_hub(hub, monkeypatch):
    script = (
        "import huggingface_hub as h; print(h.hf_hub_download('org/repo', 'model.safetensors'))"
    )
    path = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    hub.storage.reset()
    with loadstone.open("hf://org/repo") as checkpoint:
        assert_holds(checkpoint, weights())
    assert hub.front.idle()
    assert str(loadstone.fetch("hf://org/repo/model.safetensors")) == path
    assert_holds(loadstone.fetch("hf://org/repo"), weights())
    assert not hub.storage.log

    publish(hub.commit() / "model.safetensors", weights(1))
    assert_holds("hf://org/repo", weights(1))
    hub.front.always = "drop"
    with pytest.warns(UserWarning, match="out of reach"):
        assert_holds("hf://org/repo", weights())

    hub.front.reset()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_holds("hf://org/repo", weights())
    for url in ("hf://org/other", "hf://org/repo/other.bin"):
        with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
            loadstone.open(url)
    assert not hub.front.log


def test_the_environment_alone_sets_up_the_command(hub):
    output = subprocess.check_output([sys.executable, "-m", "loadstone", "ls", "hf://org/repo"])
    assert b"hf://org/repo/model.safetensors" in output
    assert hub.storage.sent < 10_000


def test_a_listing_of_several_pages(hub):
    hub.most_siblings, hub.page = 1, 2
    for name in ("a.txt", "b.txt", "c.txt"):
        (hub.main / name).touch()
    assert_holds("hf://org/repo", weights())
    hub.lost_page = 2
    with pytest.raises(loadstone.SourceError, match="listing breaks off"):
        loadstone.open("hf://org/repo")


@pytest.mark.parametrize("page", ["", "/", "/tree/main", "/blob/main/model.safetensors?x=1"])
def test_the_address_of_a_page(hub, page):
    assert_holds(f"{hub.front.url}/org/repo{page}", weights())


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("org/repo", "hf://org/repo"),
        ("gpt2", "hf://gpt2"),
        ("huggingface.co/org/repo/tree/v1", "hf://org/repo@v1"),
        ("hf:/org/repo", "hf://org/repo"),
        ("./org/repo", "Check the path"),
        ("absent.safetensors", "Check the path"),
    ],
)
def test_a_name_without_its_scheme(tmp_path, monkeypatch, name, hint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=hint):
        loadstone.open(name)
