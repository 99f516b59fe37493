"""fsspec URLs: moto's S3 server on loopback, and file systems that need no server."""

import gzip
import os
import pickle
import shutil
import zipfile

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from remote_support import (
    TENSORFLOW,
    assert_holds,
    clock,
    everything_said,
    in_forked_child,
    publish,
    server,
    weights,
)
from s3_server import moto, s3
from support import assert_same

import loadstone

__all__ = ["clock", "moto", "s3", "server"]
pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def upload(server, s3):
    """Copies the server's folder into the bucket s3://models."""

    def upload(**options):
        versions = {}
        for path in sorted(filter(os.path.isfile, server.root.rglob("*"))):
            key = path.relative_to(server.root).as_posix()
            reply = s3.client.put_object(
                Bucket="models", Key=key, Body=path.read_bytes(), **options
            )
            versions[key] = reply.get("VersionId")
        return versions

    return upload


def test_s3_files_folders_and_prefixes(server, upload, tmp_path):
    torch.save({name: torch.from_numpy(a) for name, a in weights().items()}, server.root / "w.pt")
    loadstone.save(weights(), server.root / "m", max_shard_size="600KB")
    (server.root / "m" / "config.json").write_text("{}")
    shutil.copytree(TENSORFLOW, server.root / "tf")
    upload()
    assert_holds("s3://models/w.pt", weights())
    assert loadstone.convert("s3://models/m/", tmp_path / "out").copied == ("config.json",)
    assert_holds(tmp_path / "out", weights())
    assert_holds(loadstone.fetch("s3://models/m"), weights())
    assert loadstone.diff("s3://models/tf/kinds", TENSORFLOW / "kinds").equal
    with pytest.raises(FileNotFoundError, match=r"s3://models/v\.pt: .*Did you mean 'w\.pt'"):
        loadstone.open("s3://models/v.pt")
    with pytest.raises(FileNotFoundError):
        loadstone.open("s3://absent/w.pt")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_s3_workers_and_changes(server, upload):
    state = publish(server.root / "changing", weights())
    upload()
    with loadstone.open("s3://models/changing") as checkpoint:
        if hasattr(os, "fork"):
            assert in_forked_child(lambda: assert_same(checkpoint["a"].read(), state["a"]))
        with pickle.loads(pickle.dumps(checkpoint)) as copy:
            assert_same(copy["b"][::9, 3:].read(), state["b"][::9, 3:])
            publish(server.root / "changing", weights(1))
            upload()
            for stale in (checkpoint, copy):
                with pytest.raises(loadstone.SourceError, match="changed"):
                    stale["c"].read()


def test_s3_reads_no_more_than_asked_and_hangs_up(server, upload, monkeypatch):
    # Our own server answers HEAD and GET as S3 does, and unlike moto it keeps connections alive.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
    (server.root / "bucket").mkdir()
    state = publish(server.root / "bucket" / "w", weights())
    with loadstone.open("s3://bucket/w") as checkpoint:
        assert len(server.log) == 2
        assert_same(checkpoint["b"].read(), state["b"])
        assert server.live and server.sent < 1.1 * state["b"].nbytes
    assert server.idle()


def test_memory_and_chains(server):
    state = publish(server.root / "model.safetensors", weights())
    fsspec.filesystem("memory").put_file(server.root / "model.safetensors", "/run/w.safetensors")
    with zipfile.ZipFile(server.root / "all.zip", "w") as archive:
        for name in ("model.safetensors", "inner/model.safetensors"):
            archive.write(server.root / "model.safetensors", name)
    for url in ("memory://run/w.safetensors", "memory://run", f"local://{server.root}"):
        assert_holds(url, state)
    for name in ("", "model.safetensors", "inner", "inner/model.safetensors"):
        assert_holds(f"zip://{name}::{server.root.as_uri()}/all.zip", state)
    fsspec.filesystem("memory").rm("/run", recursive=True)


def test_a_drivers_faults(server, clock):
    faults = []

    class Flaky(MemoryFileSystem):
        store = {}  # noqa: RUF012

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("/")[2]

        def cat_file(self, path, start=None, end=None):
            if faults and (fault := faults.pop()) != "short":
                raise fault
            return super().cat_file(path, start, end)[: 5 if faults else None]

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    state = publish(server.root / "w", weights())
    Flaky().put_file(server.root / "w", "/w")
    url = "flaky://me:SECRET-PASSWORD@host/w"
    faults += ["short", "short", ConnectionResetError()]
    assert_holds(url, state)
    faults.append(RuntimeError("SECRET-PASSWORD is wrong for https://host/w?sig=SECRET"))
    with pytest.raises(loadstone.SourceError, match="is wrong for https://host/w") as caught:
        loadstone.open(url)
    assert "SECRET" not in everything_said(caught.value)


def test_a_version_of_an_object(server, s3, upload):
    s3.client.put_bucket_versioning(Bucket="models", VersioningConfiguration={"Status": "Enabled"})
    index, uploads = "m/model.safetensors.index.json", []
    for seed in (0, 1):
        loadstone.save(weights(seed, 4), server.root / "m", max_shard_size="9KB")
        publish(server.root / "w.safetensors", weights(seed, 4))
        uploads.append(upload())
    for seed, versions in enumerate(uploads):
        url = f"s3://models/w.safetensors?versionId={versions['w.safetensors']}"
        assert_holds(url, weights(seed, 4))
        assert_holds(loadstone.fetch(url), weights(seed, 4))
    assert_holds(
        loadstone.fetch(f"s3://models/{index}?versionId={uploads[1][index]}"), weights(1, 4)
    )
    for action in (loadstone.open, loadstone.fetch):
        with pytest.raises(loadstone.SourceError, match="earlier version"):
            action(f"s3://models/{index}?versionId={uploads[0][index]}")


def test_an_object_that_is_stored_compressed(server, upload):
    state = publish(server.root / "w.safetensors", weights())
    data = (server.root / "w.safetensors").read_bytes()
    (server.root / "w.safetensors").write_bytes(gzip.compress(data, 1))
    upload(ContentEncoding="gzip")
    assert_holds("s3://models/w.safetensors", state)
    assert loadstone.fetch("s3://models/w.safetensors", refresh=True).read_bytes() == data


@pytest.mark.parametrize("status", [403, 500])
def test_a_listing_that_fails_is_an_error(server, s3, upload, status, tmp_path):
    loadstone.save(weights(rows=4), server.root / "m", max_shard_size="9KB")
    upload()
    s3.fault = lambda request: (
        "list-type" in request.query and "max-keys=1" not in request.query and status
    )
    with pytest.raises(loadstone.SourceError):
        loadstone.convert("s3://models/m", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_s3_waits_out_an_outage(server, s3, upload, clock):
    publish(server.root / "w.safetensors", weights())
    upload()
    s3.fault = lambda _: clock.now < 60 and 503
    assert_holds("s3://models/w.safetensors", weights())


@pytest.mark.parametrize("setting", ["AWS_ENDPOINT_URL_S3", "profile", "fsspec"])
def test_the_endpoint_is_part_of_the_key(server, upload, monkeypatch, tmp_path, setting):
    (server.root / "w.bin").write_bytes(b"first")
    upload()
    assert loadstone.fetch("s3://models/w.bin").read_bytes() == b"first"
    server.always = "drop"  # the other endpoint cannot be asked, so only the key tells them apart
    if setting == "profile":
        (tmp_path / "aws").write_text(f"[default]\nendpoint_url = {server.url}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
    elif setting == "fsspec":
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"client_kwargs": {"endpoint_url": server.url}}
        )
    else:
        monkeypatch.setenv(setting, server.url)
    with pytest.raises(loadstone.SourceError, match="connection failed"):
        loadstone.fetch("s3://models/w.bin")
