"""fetch, and its cache."""

import hashlib
import json
import random
import shutil
import subprocess
import sys
import time

import pytest
from remote_support import TENSORFLOW, assert_holds, server, weights
from support import run_cli

import loadstone

__all__ = ["server"]

DATA = random.Random(0).randbytes(1_500_000)
SUM = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def url(server):
    (server.root / "w.bin").write_bytes(DATA)
    return f"{server.url}/w.bin"


def start(url):
    command = [sys.executable, "-m", "loadstone", "fetch", url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def break_off(server, url):
    server.faults, server.always = [None, "short"], 503
    with pytest.raises(loadstone.SourceError):
        loadstone.fetch(url)
    server.always = None
    server.reset()


def test_cache_and_refresh(server, url, tmp_path):
    path = loadstone.fetch(url)
    assert path.is_relative_to(tmp_path / "cache") and path.name == "w.bin"
    assert path.read_bytes() == DATA and server.idle()
    (server.root / "w.bin").write_bytes(b"new")
    server.reset()
    assert loadstone.fetch(url, sha256=SUM.upper()) == path and not server.log
    assert loadstone.fetch(url, refresh=True).read_bytes() == b"new"
    path.unlink()
    assert loadstone.fetch(url).read_bytes() == b"new"


def test_the_query_tells_files_apart_and_stays_off_the_disk(server, url, tmp_path):
    assert loadstone.fetch(f"{url}?id=SECRET1") != loadstone.fetch(f"{url}?id=SECRET2")
    for path in (tmp_path / "cache").rglob("*"):
        assert "SECRET" not in path.name and (path.is_dir() or b"SECRET" not in path.read_bytes())


def test_a_wrong_sum_keeps_nothing_and_loses_nothing(url, tmp_path):
    with pytest.raises(loadstone.DamagedError, match=SUM):
        loadstone.fetch(url, sha256="0" * 64)
    assert not [p for p in (tmp_path / "cache").rglob("*") if p.suffix in (".bin", ".part")]
    path = loadstone.fetch(url)
    with pytest.raises(loadstone.DamagedError):
        loadstone.fetch(url, sha256="0" * 64)
    assert path.read_bytes() == DATA
    path.write_bytes(DATA[::-1])
    assert loadstone.fetch(url, sha256=SUM).read_bytes() == DATA
    with pytest.raises(ValueError, match="64 hexadecimal"):
        loadstone.fetch(url, sha256="abc")


@pytest.mark.parametrize("sha256", [None, SUM])
def test_resume(server, url, sha256):
    break_off(server, url)
    assert loadstone.fetch(url, sha256=sha256).read_bytes() == DATA
    assert server.sent < 0.52 * len(DATA)


@pytest.mark.parametrize("validator", ["etag", None])
def test_a_changed_file_is_not_resumed(server, url, validator):
    server.validator = validator
    break_off(server, url)
    (server.root / "w.bin").write_bytes(DATA[::-1])
    assert loadstone.fetch(url).read_bytes() == DATA[::-1]


def test_a_killed_download_resumes(server, url, tmp_path):
    server.faults = [None, "hang"]
    with start(url) as process:
        while not any(part.stat().st_size > 500_000 for part in tmp_path.rglob("*.part")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not list((tmp_path / "cache").rglob("w.bin"))
    server.reset()
    assert loadstone.fetch(url).read_bytes() == DATA
    assert server.sent < 0.7 * len(DATA)


def test_two_processes_download_once(server, url):
    server.delay = 0.3
    paths = {process.communicate()[0] for process in [start(url), start(url)]}
    assert paths == {f"{loadstone.fetch(url)}\n"}
    assert loadstone.fetch(url).read_bytes() == DATA
    assert server.sent < 1.1 * len(DATA)


@pytest.mark.parametrize("name", ["m", "m/model.safetensors.index.json", "m/model.safetensors"])
def test_a_set_of_shards(server, name):
    server.listing = True
    loadstone.save(weights(), server.root / "m", max_shard_size="300KB")
    (server.root / "m" / "config.json").write_text("{}")
    (server.root / "m" / "optimizer.pt").write_text("unwanted")
    path = loadstone.fetch(f"{server.url}/{name}")
    assert_holds(path, weights())
    names = {file.name for file in (path if name == "m" else path.parent).iterdir()}
    assert len(names) == 6 and "config.json" in names and server.idle()
    loadstone.save(weights(1), server.root / "m", max_shard_size="300KB")
    assert_holds(loadstone.fetch(f"{server.url}/{name}"), weights(1))
    assert not path.exists()  # or every upload would take up the disk once more
    assert_holds(loadstone.fetch(f"{server.url}/{name}", refresh=True), weights(1))


def test_a_tensorflow_prefix(server):
    shutil.copytree(TENSORFLOW, server.root / "tf")
    assert loadstone.diff(loadstone.fetch(f"{server.url}/tf/kinds"), TENSORFLOW / "kinds").equal
    with pytest.raises(ValueError, match="one file"):
        loadstone.fetch(f"{server.url}/tf/kinds", sha256=SUM)


def test_an_onnx_model_brings_its_data(server):
    import onnx

    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights().items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    onnx.save(model, server.root / "m.onnx", save_as_external_data=True, location="m.data")
    assert_holds(loadstone.fetch(f"{server.url}/m.onnx"), weights())


def test_a_file_need_not_be_a_checkpoint(server):
    (server.root / "search.index").write_bytes(DATA)
    assert loadstone.fetch(f"{server.url}/search.index").read_bytes() == DATA


def test_a_name_cannot_leave_the_cache(server, tmp_path):
    server.route = lambda request: request.answer(200, b"data") or True
    path = loadstone.fetch(f"{server.url}/..%2F..%2F..%2Fout")
    assert path.resolve().is_relative_to(tmp_path / "cache" / "files")
    assert path.read_bytes() == b"data"


def test_a_local_path_comes_back_as_it_is(server, url):
    path = server.root / "w.bin"
    assert loadstone.fetch(path) is path
    assert loadstone.fetch(str(path), sha256=SUM) == str(path)
    assert loadstone.fetch(path.as_uri()) == path
    with pytest.raises(loadstone.DamagedError):
        loadstone.fetch(path, sha256="0" * 64)
    with pytest.raises(FileNotFoundError):
        loadstone.fetch(server.root / "absent")


def test_a_cache_that_cannot_be_written(server, url, monkeypatch):
    monkeypatch.setenv("LOADSTONE_CACHE", str(server.root / "w.bin"))
    with pytest.raises(loadstone.SourceError, match="LOADSTONE_CACHE"):
        loadstone.fetch(url)


def test_the_command(url):
    result = run_cli("fetch", url, "--sha256", SUM, "--refresh", "--json")
    assert json.loads(result.stdout) == {"url": url, "path": str(loadstone.fetch(url))}
    assert run_cli("fetch", f"{url}.absent").exit_code == 2
