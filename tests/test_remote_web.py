"""Checkpoints on a web server."""

import base64
import logging
import os
import pickle
import random
import shutil
import ssl
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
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
from support import assert_same, run_cli
from web_server import Server

import loadstone
from loadstone._secrets import public, scrub
from loadstone._storage.locate import locate

__all__ = ["clock", "server"]


@pytest.fixture
def state(server):
    return publish(server.root / "w.safetensors", weights())


@pytest.fixture
def url(server, state):
    return f"{server.url}/w.safetensors"


@pytest.mark.parametrize("count", [3, 300, 20_000])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_listing_takes_a_handful_of_requests(server, suffix, count):
    state = {f"model.layers.{n}.mlp.weight": torch.ones(16, 16) for n in range(count)}
    (torch.save if suffix == "pt" else loadstone.save)(state, server.root / f"w.{suffix}")
    with loadstone.open(f"{server.url}/w.{suffix}") as checkpoint:
        assert set(checkpoint) == set(state)
    assert len(server.log) <= (5 if suffix == "pt" else 2)
    assert server.connections == 1
    assert server.sent < 40_000 + 250 * count


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "npz"])
def test_a_tensor_or_a_shard_costs_its_size(server, suffix):
    state = {**weights(), "small": np.arange(1024.0), "large": weights(rows=10_000)["a"]}
    loadstone.save(state, server.root / f"w.{suffix}")
    with loadstone.open(f"{server.url}/w.{suffix}") as checkpoint:
        for name in state:
            server.reset()
            assert_same(checkpoint[name].read(), state[name])
            assert server.sent < 1.1 * state[name].nbytes
        server.reset()
        loadstone.load({name: tensor.shard(1, 2) for name, tensor in checkpoint.items()})
        assert server.sent < 0.51 * sum(array.nbytes for array in state.values())


def test_small_tensors_share_requests(server):
    state = {f"t{n}": torch.full((64,), n) for n in range(2000)}
    torch.save(state, server.root / "w.pt")
    loaded = loadstone.load(f"{server.url}/w.pt")
    assert all((array == int(name[1:])).all() for name, array in loaded.items())
    assert len(loadstone.verify(f"{server.url}/w.pt").checked) == 2000
    assert len(server.log) < 25


def test_slices_match_numpy_and_merge_their_rows(server):
    array = publish(server.root / "w", {"w": np.arange(3e6, dtype="f4").reshape(500, 6000)})["w"]
    with loadstone.open(f"{server.url}/w") as checkpoint:
        for index in (np.s_[:, 10:20], np.s_[::50], np.s_[::-5, ::3], np.s_[3:9, :5]):
            server.reset()
            assert_same(checkpoint["w"][index].read(), array[index])
            assert len(server.log) <= 12
        assert_same(checkpoint["w"].T.read(), array.T)


def test_any_reads_during_indexing_are_right(server):
    rng = random.Random(0)
    for size in (1, 8191, 8192, 8193, 300_000):
        data = rng.randbytes(size)
        (server.root / "x").write_bytes(data)
        for _ in range(5):
            folder, name, _ = locate(f"{server.url}/x")
            root = folder.open(name)
            for _ in range(40):
                start = rng.choice([rng.randrange(size), max(0, size - rng.randrange(1, 200))])
                count = min(size - start, int(2 ** rng.uniform(0, 15)))
                assert root.read(start, count) == data[start : start + count]
            root.close()


def test_large_reads_run_in_parallel(server):
    state = publish(server.root / "w", weights(rows=2000))
    server.delay = 0.05
    assert_holds(f"{server.url}/w", state)
    assert 1 < server.connections <= 16


@pytest.mark.parametrize("missing", [404, 403])
@pytest.mark.parametrize(
    "name", ["m", "m/", "m/model.safetensors.index.json", "m/model.safetensors"]
)
def test_shards_on_a_server_that_lists_nothing(server, name, missing):
    server.missing = missing
    loadstone.save(weights(), server.root / "m", max_shard_size="300KB")
    assert_holds(f"{server.url}/{name}", weights())


def test_an_unlisted_folder_converts_with_its_config(server, tmp_path):
    publish(server.root / "model.safetensors", weights())
    (server.root / "config.json").write_text("{}")
    assert loadstone.convert(server.url, tmp_path / "out").copied == ("config.json",)


def test_a_listed_folder_converts_with_its_config(server, tmp_path):
    server.listing = True
    (server.root / "my model").mkdir()
    state = publish(server.root / "my model" / "odd #1.safetensors", weights())
    (server.root / "my model" / "config.json").write_text("{}")
    assert loadstone.convert(f"{server.url}/my%20model", tmp_path / "out").copied == (
        "config.json",
    )
    assert_holds(tmp_path / "out", state)
    assert server.idle()


@pytest.mark.parametrize(
    "name", ["kinds", "kinds.index", "kinds.data-00000-of-00001", "old.ckpt", "split"]
)
def test_tensorflow_names(server, name):
    server.listing = name == "split"  # nothing else tells how many V1 shards there are
    shutil.copytree(TENSORFLOW, server.root / "tf")
    assert loadstone.diff(f"{server.url}/tf/{name}", TENSORFLOW / name).equal


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "short", "capped", "shifted", "whole"])
@pytest.mark.parametrize("at", [0, 1])
def test_faults_pass(server, state, url, fault, at, recwarn, clock):
    server.faults = [None] * at + [fault] * 3
    assert_holds(url, state)


@pytest.mark.parametrize("fault", [429, 503, "drop", "short", "shifted"])
def test_tries_are_bounded(server, url, fault, clock):
    with loadstone.open(url) as checkpoint:
        server.reset()
        server.always = fault
        with pytest.raises(loadstone.SourceError, match=r"w\.safetensors: .* did not help"):
            checkpoint["b"].read()
        assert 60 < clock.now < 90 and len(server.log) < 40
        server.always = None
        assert_same(checkpoint["b"].read(), weights()["b"])


def test_a_stalled_server_times_out(server, state, url, monkeypatch):
    monkeypatch.setenv("LOADSTONE_TIMEOUT", "0.3")
    server.faults = ["stall", None, "hang"]
    assert_holds(url, state)
    server.always = "stall"
    with pytest.raises(loadstone.SourceError, match="did not answer in time"):
        loadstone.open(url)


@pytest.mark.parametrize("validator", ["etag", "date", "head", None])
def test_a_changed_file_is_an_error(server, url, validator):
    server.validator = validator
    with loadstone.open(url) as checkpoint:
        assert_same(checkpoint["a"].read(), weights()["a"])
        copy = pickle.loads(pickle.dumps(checkpoint))
        publish(server.root / "w.safetensors", weights(1, rows=256 if validator else 257))
        for stale in (checkpoint, copy):
            with pytest.raises(loadstone.SourceError, match="changed"):
                stale["b"].read()
        os.remove(server.root / "w.safetensors")
        with pytest.raises(loadstone.SourceError, match="removed"):
            checkpoint["c"].read()


@pytest.mark.parametrize("chunked", [False, True])
def test_no_ranges_falls_back_to_the_cache(server, state, url, chunked):
    server.ranges, server.chunked, server.faults = False, chunked, [None, "short"]
    with pytest.warns(UserWarning, match="byte ranges"):
        assert_holds(url, state)
        server.reset()
        assert_holds(url, state)
        assert len(server.log) == 1
        newer = publish(server.root / "w.safetensors", weights(1))
        assert_holds(url, newer)
    assert server.idle()


def test_what_is_not_a_checkpoint(server, url):
    (server.root / "empty").touch()
    (server.root / "page").write_text("<!doctype html><html>Sign in</html>")
    for name, kind, words in [
        ("empty", loadstone.DamagedError, "empty"),
        ("page", loadstone.FormatError, "web page"),
        ("absent", FileNotFoundError, "no such file"),
        ("absent/", FileNotFoundError, "no such file"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            loadstone.open(f"{server.url}/{name}")
        assert isinstance(caught.value, loadstone.LoadstoneError)
        assert server.idle()


@pytest.mark.parametrize("bad", ["http://", "http://127.0.0.1:port/x", "https://[::1/x", "no://x"])
def test_malformed_urls(bad):
    with pytest.raises(loadstone.LoadstoneError, match="URL"):
        loadstone.open(bad)


def test_file_urls(server, state):
    assert_holds((server.root / "w.safetensors").as_uri(), state)


def test_a_login_stays_with_its_host(server, state):
    def redirect(request):
        hop = "/hop" if request.path == "/w" else f"{server.url}/w.safetensors"
        request.answer(302, b"", {"Location": hop})
        return True

    with Server(server.root) as front:
        front.route = redirect
        assert_holds(front.url.replace("//", "//me:p%40ss@") + "/w", state)
    basic = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert [request.headers["Authorization"] for request in front.log] == [basic, basic]
    assert {request.headers["Authorization"] for request in server.log} == {None}


@pytest.mark.parametrize(
    "fault",
    [
        *(401, 403, 404, 500, "drop", "short"),
        (302, {"Location": "/loop?sig=SECRET-SIGNATURE"}),
        (302, {"Location": "file:///w?sig=SECRET-SIGNATURE"}),
        (302, {"Location": "http://127.0.0.1:port/?sig=SECRET-SIGNATURE"}),
    ],
)
def test_secrets_never_show(server, url, fault, caplog):
    caplog.set_level(logging.DEBUG)
    signed = url.replace("//", "//me:SECRET-PASSWORD@") + "?sig=SECRET-SIGNATURE"
    with loadstone.open(signed) as checkpoint:
        assert server.log[0].path.endswith("?sig=SECRET-SIGNATURE")
        server.always = fault
        said = repr(checkpoint)
        for result in (run_cli("ls", signed), run_cli("fetch", signed)):
            said += result.stdout + result.stderr
        for action in (checkpoint["a"].read, lambda: loadstone.open(signed)):
            with pytest.raises(loadstone.SourceError) as caught:
                action()
            said += everything_said(caught.value)
    assert url in said
    assert "SECRET" not in said + caplog.text


@pytest.mark.parametrize(
    "command", [["ls"], ["show", "a"], ["stats"], ["verify"], ["scan"], ["diff", None], ["fetch"]]
)
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_every_command_takes_a_url(server, url, command, flags):
    signed = url.replace("//", "//me:SECRET-PASSWORD@") + "?sig=SECRET-SIGNATURE"
    result = run_cli(command[0], signed, *(word or signed for word in command[1:]), *flags)
    assert result.exit_code == 0, result.output
    assert "SECRET" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://token@host/a@b?x=1", "https://host/a@b"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("sftp://me:a/b@c@host/x", "sftp://host/x"),
        ("hf://gpt2@main/x", "hf://gpt2@main/x"),
        ("zip://a.pt::ftp://me:pw@host/x.zip?k=v", "zip://a.pt::ftp://host/x.zip"),
    ],
)
def test_public_urls(given, shown):
    assert public(given) == shown
    assert scrub(f"cannot get {given} now") == f"cannot get {shown} now"


def test_closing_leaves_no_socket_or_thread(server):
    loadstone.save(weights(rows=2000), server.root / "m", max_shard_size="3MB")
    with loadstone.open(f"{server.url}/m") as checkpoint:
        loadstone.load(checkpoint)
        assert server.live
    assert server.idle()
    assert not [thread for thread in threading.enumerate() if "loadstone" in thread.name]
    with pytest.raises(loadstone.LoadstoneError, match="closed"):
        checkpoint["a"].read()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_connection(server, state, url):
    with loadstone.open(url) as checkpoint:

        def child():
            assert_same(checkpoint["b"].read(), state["b"])
            checkpoint.close()

        assert in_forked_child(child)
        assert_same(checkpoint["c"].read(), state["c"])
    assert server.connections == 2


def test_a_tensor_pickles_to_a_new_process(server, state, url):
    script = "import pickle, sys; sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).read())"
    with loadstone.open(url) as checkpoint:
        sent = pickle.dumps(checkpoint["c"])
    assert len(sent) < 4000
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=sent) == state["c"].tobytes()
    )


@pytest.fixture
def secure(server, tmp_path, monkeypatch):
    """The same folder over TLS, with a certificate in ca.pem that nothing trusts yet."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out ca.pem"
    )
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with Server(server.root, context) as running:
        yield running


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_https_trusts_what_the_environment_does(secure, url, tmp_path, monkeypatch, variable):
    with pytest.raises(loadstone.SourceError, match="certificate is not trusted"):
        loadstone.open(f"{secure.url}/w.safetensors")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    assert_holds(f"{secure.url}/w.safetensors", weights())
    secure.always = (302, {"Location": url})
    with pytest.raises(loadstone.SourceError, match="https to plain http"):
        loadstone.open(f"{secure.url}/w.safetensors")


def test_proxies(server, secure, state, url, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with Server(server.root) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url.replace("//", "//me:pw@"))
        assert_holds(url, state)
        assert proxy.log[0].path == url and not server.log
        assert_holds(f"{secure.url}/w.safetensors", state)
        assert proxy.log[-1].method == "CONNECT"
        assert all(request.headers["Proxy-Authorization"] for request in proxy.log)
        assert not any(request.headers["Proxy-Authorization"] for request in secure.log)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        proxy.reset()
        assert_holds(url, state)
        assert not proxy.log
