"""A job's threads end with it, and neither a signal handler nor a fork makes another hang."""

import io
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import assert_same

import loadstone

VALUES = np.arange(256, dtype=np.float32)
posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs signals and fork")


@pytest.fixture
def on_signal():
    """Installs a handler, and gives a function that has the main thread run it."""
    before = signal.getsignal(signal.SIGUSR1)

    def install(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    yield install
    signal.signal(signal.SIGUSR1, before)


@posix
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ArithmeticError])
def test_no_thread_outlives_an_interrupted_job(tmp_path, tiny_pieces, on_signal, error):
    first, finished = threading.Lock(), []

    def handler():
        raise error

    interrupt = on_signal(handler)

    def slow(x):
        if x.any() and first.acquire(blocking=False):
            for _ in range(3):
                time.sleep(0.03)
                interrupt()
            time.sleep(0.03)
            finished.append(True)
        return x

    with pytest.raises(error):
        loadstone.save({"w": loadstone.apply(slow, VALUES)}, tmp_path / "x.safetensors")
    assert finished
    assert not os.listdir(tmp_path)


class Watched(io.BytesIO):
    """Calls `hook` once, between seeking and reading."""

    hook = None

    def readinto(self, buffer):
        hook, self.hook = self.hook, None
        if hook:
            hook()
        return super().readinto(buffer)


@pytest.fixture
def watched(tmp_path):
    loadstone.save({"a": VALUES, "b": -VALUES}, tmp_path / "x.safetensors")
    return Watched((tmp_path / "x.safetensors").read_bytes())


@posix
@pytest.mark.parametrize("index", [slice(3), slice(None)])
def test_a_signal_handler_reads_the_source_that_is_being_read(
    watched, tiny_pieces, on_signal, index
):
    found = []
    with loadstone.open(watched) as checkpoint:
        watched.hook = on_signal(lambda: found.append((checkpoint["b"] * 1).read()))
        assert_same((checkpoint["a"][index] * 1).read(), VALUES[index])
    assert_same(found[0], -VALUES)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_reads_the_source_that_another_thread_was_reading(watched):
    inside, forked = threading.Event(), threading.Event()
    with loadstone.open(watched) as checkpoint:
        a = checkpoint["a"]
        watched.hook = lambda: (inside.set(), forked.wait(30))
        reading = threading.Thread(target=(a @ a).read)
        reading.start()
        assert inside.wait(30)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                assert float(a @ a) == VALUES @ VALUES
            finally:
                os._exit(sys.exc_info()[0] is not None)
        forked.set()
        reading.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def padded(tmp_path):
    """Views that leave gaps in their record, the second of which is damaged."""
    flat = torch.arange(400.0)
    torch.save({f"w{n}": flat[100 * n :][:90] for n in range(4)}, tmp_path / "x.pt")
    data = (tmp_path / "x.pt").read_bytes()
    good, bad = (np.float32([value, 151]).tobytes() for value in (150, 7))
    (tmp_path / "bad.pt").write_bytes(data.replace(good, bad))
    return tmp_path / "x.pt", tmp_path / "bad.pt"


JOBS = {
    "load": lambda path, out: loadstone.load(path),
    "read": lambda path, out: loadstone.open(path)["w1"].read(),
    "convert": loadstone.convert,
    "selection": lambda path, out: loadstone.convert(path, out, include=["w1"]),
    "shards": lambda path, out: loadstone.convert(path, out, max_shard_size=400),
    "stream": lambda path, out: loadstone.save(loadstone.open(path), io.BytesIO(), format="npz"),
    "slice": lambda path, out: loadstone.save({"w": loadstone.open(path)["w1"][::5]}, out),
    "pass": lambda path, out: loadstone.save({"w": loadstone.open(path)["w1"].sum()}, out),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_damage_is_found_in_a_record_that_is_read_in_part(padded, tmp_path, any_pieces, job):
    job(padded[0], tmp_path / "good.safetensors")
    with pytest.raises(loadstone.DamagedError, match=r"'w\d?'.*CRC-32"):
        job(padded[1], tmp_path / "bad.safetensors")
    assert not list(tmp_path.glob("bad*.safetensors*"))


def test_a_sum_from_an_unchecked_read_is_not_written_out(padded, tmp_path):
    with loadstone.open(padded[1]) as checkpoint:
        total = checkpoint["w1"][40:60].sum()
        total.read()
        with pytest.raises(loadstone.DamagedError):
            loadstone.save({"total": total}, tmp_path / "total.safetensors")
