"""Faults while running: full disks, kills, files that change, threads, forks and descriptors."""

import errno
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import hostile
import numpy as np
import pytest

import loadstone
from loadstone._storage.descriptors import Descriptor

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def state(value, count=3):
    return {f"t{n}": np.full(1000, value, np.int32) for n in range(count)}


def values(source):
    return {int(v) for array in loadstone.load(source).values() for v in array}


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("shard_size", [None, 4000])
@pytest.mark.parametrize("onto_itself", [False, True])
@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_a_failed_write_loses_nothing(tmp_path, monkeypatch, shard_size, onto_itself, fault):
    loadstone.save(state(1), tmp_path, max_shard_size=shard_size)
    before, write, calls = files(tmp_path), Descriptor.write, itertools.count()

    def failing(self, offset, data):
        if next(calls) == 2:
            raise fault
        write(self, offset, data)

    monkeypatch.setattr(Descriptor, "write", failing)
    with pytest.raises((loadstone.SourceError, KeyboardInterrupt)) as caught:
        loadstone.convert(
            tmp_path if onto_itself else state(2), tmp_path, max_shard_size=shard_size
        )
    if isinstance(fault, OSError):
        assert f"{tmp_path}: cannot write it: no space left on device. Free" in str(caught.value)
    assert files(tmp_path) == before


def die_at(step, how, action):
    """Run the action in a fork that is signalled before its step-th change to the disk."""
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] != 0
    calls = itertools.count()

    def deadly(function):
        def call(*args, **options):
            if next(calls) == step:
                signal.raise_signal(how)
            return function(*args, **options)

        return call

    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name in ("replace", "unlink", "link", "fsync", "mkdir", "ftruncate"):
            if hasattr(os, name):
                setattr(os, name, deadly(getattr(os, name)))
        action()
        status = 0
    finally:
        os._exit(status)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize(
    ("old", "new"), [(None, None), (None, 4000), (4000, None), (4000, 4000), (8000, 4000)]
)
def test_a_signal_at_any_step_leaves_the_old_set_or_the_new(tmp_path, how, old, new):
    outcomes = set()
    for step in itertools.count():
        folder = tmp_path / str(step)
        loadstone.save(state(1), folder, max_shard_size=old)
        died = die_at(step, how, lambda: loadstone.convert(state(2), folder, max_shard_size=new))  # noqa: B023
        assert list(loadstone.open(folder)) == ["t0", "t1", "t2"]
        outcomes.add(tuple(values(folder)))
        loadstone.save(state(3), folder, max_shard_size=new)
        assert values(folder) == {3}
        assert not [name for name in os.listdir(folder) if name.startswith(".")]
        if not died:
            break
    assert outcomes == {(1,), (2,)}


def test_a_source_that_changes_while_open_gives_an_error_or_the_old_values(tmp_path):
    path = tmp_path / "m.safetensors"
    loadstone.save(state(1), path)
    with loadstone.open(path) as checkpoint:
        loadstone.save(state(2), path)
        assert values(checkpoint) == {1}
    for change in (lambda file: file.truncate(200), lambda file: file.write(bytes(9000))):
        loadstone.save(state(1), path)
        os.utime(path, (0, 0))
        with loadstone.open(path) as checkpoint:
            with open(path, "r+b") as file:
                change(file)
            with pytest.raises(loadstone.SourceError, match="changed or replaced"):
                checkpoint["t0"].read()


def test_a_thousand_shards_with_256_descriptors(tmp_path):
    code = """import os, resource, sys, numpy as np, loadstone
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.fsync = lambda number: None  # for speed; it opens nothing
old, new = sys.argv[1] + "/old", sys.argv[1] + "/new"
loadstone.save({f"t{n}": np.full(8, n) for n in range(1000)}, old, max_shard_size=64)
assert len(loadstone.convert(old, new, max_shard_size=64).files) == 1001
for mmap in (False, True):
    assert [a[0] for a in loadstone.load(new, mmap=mmap).values()] == list(range(1000))
checkpoint = loadstone.open(new)
loadstone.save({"t0": np.full(8, -1)}, new + "/model-00001-of-01000.safetensors")
try:
    checkpoint["t0"].read()
except loadstone.SourceError as error:
    print(error)"""
    assert b"changed or replaced" in subprocess.check_output([sys.executable, "-c", code, tmp_path])


@pytest.fixture
def deflated(tmp_path):
    array = np.random.default_rng(0).integers(0, 99, (64, 20_000)).astype("f4")
    data = hostile.torch_zip(
        hostile.tensor(0, array.shape, (20_000, 1)), array.tobytes(), zipfile.ZIP_DEFLATED
    )
    (tmp_path / "m.pt").write_bytes(data)
    return tmp_path / "m.pt", array


def read_row(checkpoint, row):
    return checkpoint["tensor"][row].read()


@pytest.mark.parametrize("kind", ["threads", "fork", "spawn"])
def test_many_workers_read_one_checkpoint(deflated, kind):
    path, array = deflated
    if kind == "threads":
        pool = ThreadPoolExecutor(16)
    else:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context(kind))
    with loadstone.open(path) as checkpoint, pool:
        rows = list(pool.map(read_row, itertools.repeat(checkpoint), range(0, 64, 2)))
        assert not die_at(
            -1, None, lambda: np.testing.assert_equal(read_row(checkpoint, 5), array[5])
        )
    np.testing.assert_array_equal(rows, array[::2])


@pytest.mark.parametrize("rows", [range(64), range(64)[::-1]])
def test_slicing_a_deflated_member_is_not_quadratic(deflated, rows, monkeypatch):
    monkeypatch.setattr("loadstone._storage.decoded._STEP", 1 << 16)
    path, array = deflated
    read, count = Descriptor.read_into, []
    monkeypatch.setattr(
        Descriptor, "read_into", lambda *args: count.append(len(args[2])) or read(*args)
    )
    with loadstone.open(path) as checkpoint:
        for row in rows:
            np.testing.assert_array_equal(read_row(checkpoint, row), array[row])
    assert sum(count) < 4 * path.stat().st_size


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's list of descriptors")
def test_nothing_leaks(tmp_path):
    loadstone.save(state(1), tmp_path / "good", max_shard_size=4000)
    loadstone.save(state(1), tmp_path / "bad", max_shard_size=4000)
    os.truncate(tmp_path / "bad" / "model-00003-of-00003.safetensors", 99)

    def held():
        paths = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        threads = [thread for thread in threading.enumerate() if thread.name == "loadstone"]
        return [path for path in paths if path.startswith(str(tmp_path))], threads

    with loadstone.open(tmp_path / "good") as checkpoint:
        loadstone.convert(checkpoint, tmp_path / "copy")
        assert held()[0]
    with pytest.raises(loadstone.DamagedError) as _kept:
        loadstone.open(tmp_path / "bad")
    loadstone.open(tmp_path / "good")["t0"].read()
    assert held() == ([], [])


@pytest.mark.parametrize("change", [lambda t: t, lambda t: t.T, lambda t: t.T.astype("float64")])
def test_one_huge_tensor_is_converted_in_fixed_memory(tmp_path, change, monkeypatch):
    monkeypatch.setattr("loadstone._engine.sweep.local_threads", lambda: 2)
    array = np.arange(6000 * 5000, dtype="i4").reshape(6000, 5000)
    loadstone.save({"w": array}, tmp_path / "in")
    lazy = change(loadstone.open(tmp_path / "in")["w"])
    tracemalloc.start()
    loadstone.save({"w": lazy}, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert np.array_equal(loadstone.load(tmp_path / "out")["w"], change(array))


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_reads_that_go_around_the_cache_give_the_same_bytes(tmp_path, name, monkeypatch):
    monkeypatch.setattr("loadstone._storage.file.LEAST_FILE", 0)
    monkeypatch.setattr("loadstone._storage.direct._is_cold", lambda *_: True)
    array = np.random.default_rng(0).integers(0, 256, 9_000_001, np.uint8)
    loadstone.save({"w": array}, tmp_path / name)
    with loadstone.open(tmp_path / name) as checkpoint:
        for start in (0, 1, 4096 - 80, 7_654_321):
            assert np.array_equal(checkpoint["w"][start:].read(), array[start:])
