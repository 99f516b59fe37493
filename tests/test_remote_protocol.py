"""HTTP as its specifications and its other clients have it."""

import gzip
import os
import signal
import threading
import time
import zlib
from email.utils import formatdate
from pathlib import Path

import pytest
from remote_support import assert_holds, clock, everything_said, publish, server, weights
from support import assert_same, run_cli
from web_server import Server

import loadstone

__all__ = ["clock", "server"]


@pytest.fixture
def url(server):
    publish(server.root / "w.safetensors", weights())
    return f"{server.url}/w.safetensors"


def test_a_range_under_the_status_200(server, url):
    server.partial = 200
    assert_holds(url, weights())
    assert loadstone.fetch(url).read_bytes() == (server.root / "w.safetensors").read_bytes()


def test_a_range_that_does_not_say_so(server, url):
    data = (server.root / "w.safetensors").read_bytes()
    server.route = lambda r: "Range" in r.headers and (r.answer(200, data[:8192]) or True)
    assert loadstone.fetch(url).read_bytes() == data


def test_a_server_that_stops_serving_ranges(server):
    state = publish(server.root / "w", {f"t{n}": weights(n, 1200)["a"] for n in range(12)})
    with loadstone.open(f"{server.url}/w") as checkpoint:
        server.always = "whole"
        with pytest.warns(UserWarning, match="byte ranges"):
            for name, array in state.items():
                assert_same(checkpoint[name].read(), array)
    assert len(server.log) < 10


def test_a_resume_that_is_answered_with_the_whole(server):
    data = os.urandom(3 << 20)
    (server.root / "w.bin").write_bytes(data)
    server.faults = [None, "short", "whole"]
    assert loadstone.fetch(f"{server.url}/w.bin").read_bytes() == data


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("coding", "encode"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes), ("UTF-8", bytes)],
)
def test_content_encoding(server, tmp_path, coding, encode, ranges, recwarn):
    publish(server.root / "model.safetensors", weights(rows=16))
    (server.root / "config.json").write_text('{"a": 1}')
    plain = {path.name: path.read_bytes() for path in server.root.iterdir()}
    for name, data in plain.items():
        (server.root / name).write_bytes(encode(data))
    server.encoded, server.ranges = dict.fromkeys(plain, coding), ranges
    with loadstone.open(server.url) as checkpoint:
        assert checkpoint.config == {"a": 1}
        assert_holds(checkpoint, weights(rows=16))
    assert {path.name: path.read_bytes() for path in loadstone.fetch(server.url).iterdir()} == plain


@pytest.mark.parametrize(
    ("coding", "data"),
    [("gzip", gzip.compress(b"x" * 999)[:-6]), ("gzip", b"plain"), ("compress", b"\x1f\x9d")],
)
def test_an_encoding_that_cannot_be_undone(server, coding, data):
    (server.root / "w.bin").write_bytes(data)
    server.encoded = {"w.bin": coding}
    with pytest.raises(loadstone.SourceError):
        loadstone.fetch(f"{server.url}/w.bin")


@pytest.mark.parametrize("fault", [503, "drop"])
def test_an_outage_of_a_minute(server, url, clock, fault):
    def recover():
        server.always = fault if clock.now < 61 else None

    with loadstone.open(url) as checkpoint:
        server.always, clock.on_pause = fault, recover
        assert_same(checkpoint["b"].read(), weights()["b"])
    assert clock.now > 60


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_an_interrupt_ends_the_wait_of_every_thread(server, monkeypatch):
    publish(server.root / "w", weights(rows=2000))
    monkeypatch.setenv("LOADSTONE_RETRY_TIME", "600")
    with loadstone.open(f"{server.url}/w") as checkpoint:
        server.always = (503, {"Retry-After": 300})
        timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
        # A shell starts its background jobs with SIGINT ignored.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            loadstone.load(checkpoint)
        signal.signal(signal.SIGINT, before)
    assert not [thread for thread in threading.enumerate() if "loadstone" in thread.name]


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (503, lambda: {"Retry-After": 200}),
        (429, lambda: {"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
        (429, lambda: {"RateLimit": '"api";r=0;t=200'}),
        (429, lambda: {"RateLimit": '"day";r=9;t=9000, "api";r=0;t=200'}),
        (429, lambda: {"RateLimit": "limit=100, remaining=0, reset=200"}),
        (429, lambda: {"RateLimit-Reset": 200}),
        (403, lambda: {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 200}),
    ],
)
def test_a_stated_wait(server, url, clock, status, headers):
    server.faults = [(status, headers())]
    assert_holds(url, weights())
    assert len(clock.pauses) == 1 and 190 < clock.now <= 200


def test_a_wait_that_is_too_long_or_means_nothing(server, url, clock):
    server.faults = [(429, {"Retry-After": "soon"}), (429, {"Retry-After": 3600})]
    with pytest.raises(loadstone.SourceError, match="3,600 s"):
        loadstone.open(url)
    assert clock.now < 1


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        *[("127.0.0.1", entry, True) for entry in ("*", "a.org,*", "127.0.0.0/8", "a 127.0.0.1")],
        *[("127.0.0.1", entry, True) for entry in ("127.0.0.1:{port}", "http://127.0.0.1")],
        *[("127.0.0.1", entry, False) for entry in ("127.0.0.1:1", "10.0.0.0/8", "0.0.1", "::1")],
        *[("localhost", entry, True) for entry in ("LOCALHOST", ".localhost", "*.localhost.")],
        *[("localhost", entry, False) for entry in ("host", "https://localhost", ",")],
    ],
)
def test_no_proxy(server, url, monkeypatch, host, no_proxy, direct):
    with Server(server.root) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy.format(port=server.server_port))
        loadstone.open(url.replace("127.0.0.1", host)).close()
    assert (bool(server.log), bool(proxy.log)) == (direct, not direct)


def test_an_index_page_that_fails_is_an_error(server, tmp_path):
    publish(server.root / "model.safetensors", weights())
    server.route = lambda request: request.path == "/" and (request.answer(500) or True)
    with pytest.raises(loadstone.SourceError, match="500"):
        loadstone.convert(server.url, tmp_path / "out")


def test_a_page_that_is_no_listing_hides_nothing(server, tmp_path):
    publish(server.root / "model.safetensors", weights())
    (server.root / "vocab.txt").write_text("a")
    page = 200, b'<a href="paper.pdf">Our paper</a>', {"Content-Type": "text/html"}
    server.route = lambda request: request.path == "/" and (request.answer(*page) or True)
    assert loadstone.convert(server.url, tmp_path / "out").copied == ("vocab.txt",)


def test_an_index_of_several_pages(server):
    publish(server.root / "odd.safetensors", weights())
    pages = {
        "/": (b'<a href="/README.md">', {"Link": '</?page=2>; rel="next"'}),
        "/?page=2": (b'<A HREF="/odd.safetensors">', {}),
    }

    def route(request):
        if request.path in pages:
            body, headers = pages[request.path]
            request.answer(200, body, {"Content-Type": "text/html", **headers})
        return request.path in pages

    server.route = route
    assert_holds(server.url, weights())


def test_a_change_within_one_second(server):
    server.validator = "date"
    for data in (b"old", b"new"):
        (server.root / "w.bin").write_bytes(data)
        assert loadstone.fetch(f"{server.url}/w.bin").read_bytes() == data


def test_a_password_in_any_argument_stays_hidden(url, tmp_path):
    secret = url.replace("//", "//me:SECRET@")
    out = str(tmp_path / "out.safetensors")
    for arguments in (
        [secret],
        ["ls", url, secret],
        ["ls", url, f"--nonsense={secret}"],
        ["show", url, secret],
        ["convert", url, secret],
        ["convert", url, out, "--recipe", secret],
        ["convert", url, out, "--dtype", secret],
        ["ls", url, url.replace("//", "//me:a SECRET@")],
    ):
        result = run_cli(*arguments)
        assert result.exit_code == 2 and "SECRET" not in result.stdout + result.stderr
    with pytest.raises(FileNotFoundError, match="as a string") as caught:
        loadstone.open(Path(secret))
    assert "SECRET" not in str(caught.value)
    with pytest.raises(loadstone.LoadstoneError) as caught:
        loadstone.save(weights(), secret)
    assert "SECRET" not in everything_said(caught.value)
