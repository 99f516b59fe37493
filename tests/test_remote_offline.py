"""Copies: when they stand in for the server, and that they are never stale, partial or mixed."""

import hashlib
import json
import os
import sys
import threading

import pytest
from huggingface_hub import constants
from remote_support import assert_holds, clock, hub, publish, server, weights

import loadstone

__all__ = ["clock", "hub", "server"]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@pytest.mark.parametrize("validator", ["etag", "date", "head", None])
def test_a_changed_file_is_fetched_again(server, validator):
    server.validator, url = validator, f"{server.url}/w.safetensors"
    publish(server.root / "w.safetensors", weights())
    path = loadstone.fetch(url)
    server.reset()
    assert loadstone.fetch(url) == path
    assert server.sent < 10_000 or validator is None
    publish(server.root / "w.safetensors", weights(1))
    assert loadstone.fetch(url) == path
    assert_holds(path, weights(1))
    (server.root / "w.safetensors").unlink()
    with pytest.raises(FileNotFoundError):
        loadstone.fetch(url)


def test_a_busy_server_is_waited_for_despite_a_copy(server, clock):
    publish(server.root / "w", weights())
    loadstone.fetch(f"{server.url}/w")
    publish(server.root / "w", weights(1))
    server.faults = [503] * 8
    assert_holds(loadstone.fetch(f"{server.url}/w"), weights(1))


def test_old_shards_do_not_outlive_their_set(server):
    loadstone.save(weights(), server.root / "m", max_shard_size="300KB")
    loadstone.fetch(f"{server.url}/m")
    loadstone.save(weights(1), server.root / "m")
    assert os.listdir(loadstone.fetch(f"{server.url}/m")) == ["model.safetensors"]


def test_an_upload_between_two_downloads_is_an_error(server):
    loadstone.save(weights(), server.root / "m", max_shard_size="300KB")

    def upload(request):
        if "00003-of" in request.path:
            server.route = None
            loadstone.save(weights(1), server.root / "m", max_shard_size="300KB")

    server.route = upload
    with pytest.raises(loadstone.SourceError, match="changed"):
        loadstone.fetch(f"{server.url}/m")
    assert_holds(loadstone.fetch(f"{server.url}/m"), weights(1))


def test_what_was_fetched_opens_offline(server, clock):
    loadstone.save(weights(), server.root / "m", max_shard_size="300KB")
    path = loadstone.fetch(f"{server.url}/m")
    server.always = "drop"
    for name in ("m", "m/", "m/model.safetensors.index.json"):
        with pytest.warns(UserWarning, match="out of reach"):
            assert_holds(f"{server.url}/{name}", weights())
    with pytest.warns(UserWarning, match="out of reach"):
        assert loadstone.fetch(f"{server.url}/m") == path
    assert clock.now < 15
    with pytest.raises(loadstone.SourceError):
        loadstone.fetch(f"{server.url}/m", refresh=True)
    next(path.glob("*00002-of*")).unlink()
    with pytest.raises(loadstone.SourceError, match="did not help"):
        loadstone.open(f"{server.url}/m")


@pytest.mark.parametrize("listing", [True, False])
def test_a_pipeline_comes_whole(server, listing):
    server.listing, root = listing, server.root / "pipe"
    index = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    files = {
        "model_index.json": json.dumps({"_class_name": "DDPMPipeline", **index}),
        "unet/config.json": '{"_diffusers_version": "0.30"}',
        "scheduler/scheduler_config.json": "{}",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    publish(root / "unet" / "diffusion_pytorch_model.safetensors", weights(rows=4))
    copy = loadstone.fetch(f"{server.url}/pipe")
    assert {p.relative_to(copy) for p in copy.rglob("*")} == {
        p.relative_to(root) for p in root.rglob("*")
    }
    assert loadstone.diff(f"{server.url}/pipe", copy).equal


def test_downloads_side_by_side_without_locks(server, monkeypatch):
    def no_locks(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr("filelock.FileLock.acquire", no_locks)
    data = os.urandom(2 << 20)
    (server.root / "w.bin").write_bytes(data)
    together, results = threading.Barrier(3, timeout=60), []
    server.route = lambda r: r.headers["Range"] != "bytes=0-8191" and together.wait() is None

    def node():
        results.append(loadstone.fetch(f"{server.url}/w.bin").read_bytes() == data)

    nodes = [threading.Thread(target=node) for _ in range(3)]
    for action in ("start", "join"):
        for thread in nodes:
            getattr(thread, action)()
    assert results == [True] * 3
    node()  # alone at the barrier, a further download would fail
    assert all(results)


def test_a_copy_that_was_edited_is_not_the_servers(server):
    (server.root / "w.bin").write_bytes(b"right")
    path = loadstone.fetch(f"{server.url}/w.bin")
    path.write_bytes(b"wrong")
    os.utime(path, (0, 0))
    assert loadstone.fetch(f"{server.url}/w.bin").read_bytes() == b"right"


@pytest.mark.skipif(sys.platform != "linux", reason="the default place is Linux's")
def test_the_cache_of_release_0_1_is_found(server, tmp_path, monkeypatch):
    monkeypatch.delenv("LOADSTONE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    publish(server.root / "w", weights())
    status, url = (server.root / "w").stat(), f"{server.url}/w"
    place, root = f"{digest(server.url + '/')}/w", tmp_path / "loadstone"
    version = digest(f'{status.st_size} "{status.st_ino}-{status.st_mtime_ns}"')
    result = {"path": f"files/{place}", "sizes": {f"files/{place}": status.st_size}}
    for name, data in {
        f"files/{place}": (server.root / "w").read_bytes(),
        f"work/{digest(place)}.json": json.dumps({"whole": [version, status.st_size]}).encode(),
        f"work/{digest('url ' + url)}.json": json.dumps(result).encode(),
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    server.always = "drop"
    with pytest.warns(UserWarning, match="out of reach"):
        assert_holds(url, weights())
    server.always = None
    assert loadstone.fetch(url) == root / "files" / place and server.sent < 10_000


def put_in_hub_cache(hub, names, listed):
    """As huggingface_hub does. Only `snapshot_download` keeps the listing."""
    folder = hub.front.root / "home" / "hub" / "models--org--repo"
    for name in ("refs", "trees", f"snapshots/{hub.main.name}"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "refs" / "main").write_text(hub.main.name)
    for name in names:
        (folder / "snapshots" / hub.main.name / name).write_bytes((hub.main / name).read_bytes())
    if listed:
        tree = {"format_version": 1, "files": {path.name: {} for path in hub.main.iterdir()}}
        (folder / "trees" / f"{hub.main.name}.json").write_text(json.dumps(tree))


@pytest.mark.parametrize("listed", [True, False])
def test_a_part_of_the_hub_cache_is_not_the_model(hub, monkeypatch, listed):
    publish(hub.main / "projector.safetensors", weights(1))
    put_in_hub_cache(hub, ["projector.safetensors"], listed)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(loadstone.SourceError, match="not in the Hugging Face cache"):
        loadstone.open("hf://org/repo")
    assert_holds("hf://org/repo/projector.safetensors", weights(1))
    put_in_hub_cache(hub, ["model.safetensors"], listed)
    assert_holds("hf://org/repo", weights())


def test_a_tokenizer_that_is_not_cached_is_not_dropped(hub, monkeypatch, tmp_path):
    (hub.main / "tokenizer.json").write_text("{}")
    put_in_hub_cache(hub, ["model.safetensors"], listed=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(loadstone.SourceError, match=r"tokenizer\.json: it is not in"):
        loadstone.convert("hf://org/repo", tmp_path / "out")


@pytest.mark.parametrize("fetched", [True, False])
def test_a_private_copy_needs_no_token(hub, monkeypatch, fetched):
    if fetched:
        loadstone.fetch("hf://org/repo")
    else:
        put_in_hub_cache(hub, ["model.safetensors"], listed=True)
    hub.private = True
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with pytest.warns(UserWarning, match="refuses access"):
        assert_holds("hf://org/repo@main", weights())


def test_a_new_commit_brings_only_what_changed(hub, monkeypatch):
    loadstone.fetch("hf://org/repo")
    newer = hub.commit()
    publish(newer / "model.safetensors", weights())
    (newer / "config.json").write_text("{}")
    hub.storage.reset()
    assert (loadstone.fetch("hf://org/repo") / "config.json").exists()
    assert hub.storage.sent < 10_000
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_holds("hf://org/repo/model.safetensors", weights())
