"""Object stores as targets."""

import itertools
import json
import os
import threading

import fsspec
import numpy as np
import pytest
from remote_support import assert_holds, clock, in_forked_child, server, weights
from s3_server import moto, s3

import loadstone

__all__ = ["clock", "moto", "s3", "server"]

URL = "s3://models/m/"
SET = [*(f"m/model-0000{n}-of-00002.safetensors" for n in (1, 2)), "m/model.safetensors.index.json"]
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def small(seed):
    return weights(seed, rows=4)


def save_set(seed, url=URL):
    return loadstone.save(small(seed), url, max_shard_size="9KB")


def seed_of(url=URL):
    """Which save the folder holds. Fails on a mix."""
    loaded = loadstone.load(url)
    (seed,) = [n for n in range(4) if all((loaded[k] == v).all() for k, v in small(n).items())]
    return seed


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "w.npz"])
def test_a_file_has_the_bytes_of_a_local_save(s3, tmp_path, name):
    state = {**small(0), "empty": np.ones(0)}
    loadstone.save(state, tmp_path / name)
    assert loadstone.save(state, f"s3://models/{name}").files == (f"s3://models/{name}",)
    stored = s3.client.get_object(Bucket="models", Key=name)["Body"].read()
    assert stored == (tmp_path / name).read_bytes()
    assert s3.keys() == [name] and not s3.uploads()


def test_parts_go_in_parallel(s3, monkeypatch):
    monkeypatch.setattr("loadstone._storage.remote.s3_uploads.PART", 5 << 20)
    together = threading.Barrier(3, timeout=60)
    s3.fault = lambda request: "partNumber" in request.query and together.wait() is None
    state = {"w": np.arange(11 << 18, dtype="u4")}
    loadstone.save(state, "s3://models/w.safetensors")
    assert_holds("s3://models/w.safetensors", state)


def test_a_model_folder_replaces_the_old_one(s3, tmp_path):
    save_set(0)
    s3.client.put_object(Bucket="models", Key="m/notes.txt", Body=b"mine")
    loadstone.save(small(1), tmp_path / "source")
    (tmp_path / "source" / "config.json").write_text('{"torch_dtype": "float32"}')
    loadstone.convert(tmp_path / "source", URL, dtype="fp16")
    assert s3.keys() == ["m/config.json", "m/model.safetensors", "m/notes.txt"]
    with loadstone.open(URL) as checkpoint:
        assert checkpoint.config["torch_dtype"] == "float16"
    loadstone.convert(URL, URL, max_shard_size="5KB")  # onto itself
    assert s3.keys() == ["m/config.json", *SET, "m/notes.txt"]
    assert_holds(URL, {name: array.astype("f2") for name, array in small(1).items()})
    assert not s3.uploads() and not any(request.copies for request in s3.log)


def is_change(request):
    return request.method != "GET" and request.method != "HEAD"


@pytest.mark.parametrize("fault", [503, "lost"])
def test_each_request_may_fail_once(s3, fault):
    save_set(0)
    seen = set()

    def once(request):
        key = request.method, request.path, request.query
        if is_change(request) and key not in seen:
            seen.add(key)
            return fault
        return None

    s3.fault = once
    save_set(1)
    assert (seed_of(), s3.keys(), s3.uploads()) == (1, SET, [])


@pytest.mark.parametrize(
    "fails",
    [
        lambda request: "partNumber" in request.query and "00002-of" in request.path,
        lambda request: request.method == "PUT" and request.path.endswith("commit"),
        lambda request: request.completes,
    ],
    ids=["a part", "the record", "completing"],
)
def test_a_failed_save_leaves_the_old_set_and_nothing_else(s3, fails):
    save_set(0)
    s3.fault = lambda request: fails(request) and 403
    with pytest.raises(loadstone.SourceError, match="cannot write"):
        save_set(1)
    s3.fault = None
    assert (s3.keys(), s3.uploads(), seed_of()) == (SET, [], 0)


def test_a_failed_first_save_leaves_nothing(s3):
    s3.fault = lambda request: request.completes and request.path.endswith(".json") and 403
    with pytest.raises(loadstone.SourceError):
        save_set(0)
    assert (s3.keys(), s3.uploads()) == ([], [])


@pytest.mark.parametrize("url", [URL, f"s3://models/{SET[-1]}"])
def test_a_commit_that_is_cut_off_is_finished_by_a_reader(s3, url):
    save_set(0)
    s3.fault = lambda request: request.completes and "00002-of" in request.path and 403
    with pytest.raises(loadstone.SourceError):
        save_set(1)
    with pytest.raises(loadstone.SourceError, match="cut off"):
        loadstone.open(url)
    s3.fault = None
    assert seed_of(url) == 1 and not s3.uploads()


def kill_at(s3, step):
    """Save from a child that dies at that change to the store. False if it has fewer."""
    changes, (pid_in, pid_out) = itertools.count(), os.pipe()

    def kill(request):
        if is_change(request) and next(changes) == step:
            os.kill(int(os.read(pid_in, 20)), 9)

    def child():
        os.write(pid_out, str(os.getpid()).encode())
        save_set(1)

    s3.fault = kill
    killed = not in_forked_child(child)
    s3.fault = None
    os.close(pid_in), os.close(pid_out)
    return killed


@forks
@pytest.mark.parametrize(
    "step", [n if n in (5, 11) else pytest.param(n, marks=pytest.mark.slow) for n in range(1, 15)]
)
def test_a_killed_writer_costs_nothing(s3, step):
    save_set(0)
    assert kill_at(s3, step)
    assert seed_of() == (step >= 9)  # the record is the tenth change
    save_set(2)
    assert (seed_of(), s3.keys()) == (2, SET)
    # An upload that was begun at the very moment of death is in no note, and holds no bytes.
    for upload in s3.uploads():
        names = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
        assert "Parts" not in s3.client.list_parts(Bucket="models", **names)


def test_a_reader_beside_a_writer_sees_no_mix(s3):
    save_set(0)

    def save_between_shards(request):
        if request.method == "GET" and "00002-of" in request.path and s3.fault:
            s3.fault = None
            save_set(1)

    s3.fault = save_between_shards
    with pytest.raises(loadstone.SourceError, match="changed"):
        loadstone.open(URL)


def test_two_writers_leave_one_whole_set(s3):
    def let_another_in(request):
        if request.method == "PUT" and request.path.endswith("commit") and s3.fault:
            s3.fault = None
            loadstone.save(small(1), URL, max_shard_size="5KB")

    s3.fault = let_another_in
    save_set(0)
    assert (seed_of(), s3.keys(), s3.uploads()) == (0, SET, [])


def test_a_record_cannot_reach_outside_its_folder(s3):
    save_set(0)
    record = {"tickets": [{"name": "a", "replaces": None}], "removed": {"../other": "1"}}
    s3.client.put_object(Bucket="models", Key="m/.loadstone-commit", Body=json.dumps(record))
    with pytest.raises(loadstone.SourceError, match="damaged"):
        loadstone.open(URL)


def test_a_missing_bucket(s3):
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        save_set(0, "s3://absent/m/")


def test_any_other_driver(server, tmp_path):
    for url in ("memory://run/m/", f"local://{tmp_path}/run/m/"):
        save_set(0, url)
        assert seed_of(url) == 0
        loadstone.save(small(1), url)
        system, path = fsspec.core.url_to_fs(url)
        assert seed_of(url) == 1
        assert [name.rpartition("/")[2] for name in system.find(path)] == ["model.safetensors"]
        system.rm(path, recursive=True)
