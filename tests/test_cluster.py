"""convert on executors: threads, processes and a Dask cluster on loopback."""

import contextlib
import io
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import run_cli

import loadstone
from loadstone._formats.table import WRITERS
from loadstone._saving import plan, workers
from loadstone._storage.file import File

SHARDED = {"max_shard_size": "20kB", "dtype": "float16"}


@pytest.fixture
def source(tmp_path):
    torch.manual_seed(0)
    state = {f"layer.{n}": torch.randn(64, 64).T for n in range(12)}
    torch.save({"model": {**state, "head": state["layer.0"]}, "epoch": 3}, tmp_path / "in.pt")
    return tmp_path / "in.pt"


def content(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def assert_as_local(source, folder, **options):
    loadstone.convert(source, folder.with_name("local"), **options)
    assert content(folder) == content(folder.with_name("local"))


class Replaying(Executor):
    """Runs every task several times at once, from its pickle, and keeps the pickles."""

    def __init__(self, copies=1):
        self.copies, self.sent = copies, []

    def submit(self, fn, /, *args):
        self.sent.append(pickle.dumps((fn, args)))
        future = Future()
        with ThreadPoolExecutor(self.copies) as pool:
            future.set_result(list(pool.map(self.run, self.sent[-1:] * self.copies))[-1])
        return future

    @staticmethod
    def run(sent):
        fn, args = pickle.loads(sent)
        return fn(*args)


@pytest.fixture(scope="module", params=["threads", "fork", "spawn"])
def pool(request):
    if request.param == "threads":
        executor = ThreadPoolExecutor(2)
    elif request.param in multiprocessing.get_all_start_methods():
        executor = ProcessPoolExecutor(2, multiprocessing.get_context(request.param))
    else:
        pytest.skip(f"no {request.param} here")
    with executor:
        yield executor


def test_the_bytes_equal_a_local_run(source, tmp_path, pool):
    recipe = loadstone.Recipe([loadstone.Rule("*", "x.*", reshape="(a b=2) c -> (b a) c")])
    for options in (SHARDED, {**SHARDED, "recipe": recipe}, {}):
        report = loadstone.convert(source, tmp_path / "out", executor=pool, **options)
        assert len(report.files) == (7 if options else 1)
        assert_as_local(source, tmp_path / "out", **options)


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_can_be_written_by_a_worker(tmp_path, pool, suffix):
    state = {"w": np.arange(6.0).reshape(2, 3).T}
    for folder, executor in (("out", pool), ("local", None)):
        loadstone.convert(state, tmp_path / folder / f"x{suffix}", executor=executor)
    assert content(tmp_path / "out") == content(tmp_path / "local")


def test_warnings_reach_the_caller_once(tmp_path, pool):
    state = {name: np.full(4, 1e6, np.float32) for name in "ab"}
    with pytest.warns(UserWarning, match="overflow float16") as caught:
        loadstone.convert(state, tmp_path / "out", dtype="half", max_shard_size=8, executor=pool)
    assert [str(w.message)[:10] for w in caught] == ["tensor 'a'", "tensor 'b'"]
    assert caught[0].filename == __file__


def test_damage_reaches_the_caller_and_leaves_the_old_target(source, tmp_path, pool):
    loadstone.convert(source, tmp_path / "out", max_shard_size="40kB")
    old, data = content(tmp_path / "out"), bytearray(source.read_bytes())
    data[data.index(torch.load(source)["model"]["layer.7"].T.numpy().tobytes()) + 9] ^= 1
    source.write_bytes(data)
    with pytest.raises(loadstone.DamagedError, match=r"layer\.7"):
        loadstone.convert(source, tmp_path / "out", executor=pool, **SHARDED)
    assert content(tmp_path / "out") == old


def test_a_failure_cancels_the_rest(tmp_path):
    futures = []

    class FirstFails(Executor):
        def submit(self, fn, /, *args):
            futures.append(Future())
            if len(futures) == 1:
                futures[0].set_exception(OSError(28, "No space left on device"))
            return futures[-1]

    state = {name: np.ones(4) for name in "abc"}
    with pytest.raises(loadstone.SourceError, match="no space"):
        loadstone.convert(state, tmp_path / "out", max_shard_size=32, executor=FirstFails())
    assert [future.cancelled() for future in futures] == [False, True, True]
    assert not (tmp_path / "out").exists()


def test_a_failure_stops_a_task_that_is_running(tmp_path, tiny_pieces):
    started, pieces = threading.Event(), []

    def slow(values):
        if values.any():
            started.set()
            pieces.append(time.sleep(0.01))
        return values

    def failing(values):
        if values.any() and started.wait(30):
            raise ZeroDivisionError
        return values

    ones = np.ones(20_000)
    state = {"a": loadstone.apply(slow, ones), "b": loadstone.apply(failing, ones)}
    with ThreadPoolExecutor(2) as threads, pytest.raises(ZeroDivisionError):
        loadstone.convert(state, tmp_path / "out", max_shard_size=ones.nbytes, executor=threads)
    assert 0 < len(pieces) < 2000
    assert not (tmp_path / "out").exists()


def test_tasks_may_run_twice_at_once_and_after_the_end(source, tmp_path):
    executor = Replaying(copies=3)
    loadstone.convert(source, tmp_path / "out", executor=executor, **SHARDED)
    assert len(executor.sent) == 6
    assert_as_local(source, tmp_path / "out", **SHARDED)
    loadstone.convert(source, tmp_path / "out", max_shard_size="40kB")  # the same file names
    for sent in executor.sent:
        executor.run(sent)
    assert_as_local(source, tmp_path / "out", max_shard_size="40kB")


def test_nothing_shows_until_every_task_is_done(source, tmp_path):
    seen = []

    class Watching(Replaying):
        def submit(self, fn, /, *args):
            future = super().submit(fn, *args)
            seen.extend(name for name in os.listdir(tmp_path / "out") if name[0] != ".")
            return future

    loadstone.convert(source, tmp_path / "out", executor=Watching(), **SHARDED)
    assert seen == []


def test_a_task_carries_neither_data_nor_other_tensors(source, tmp_path):
    executor = Replaying()
    loadstone.convert(source, tmp_path / "out", executor=executor, **SHARDED)
    assert max(map(len, executor.sent)) < 4000
    assert [b"layer.7" in sent for sent in executor.sent].count(True) == 1


@pytest.mark.parametrize("normalized", [False, True])
def test_what_all_tasks_need_is_done_once(normalized, tmp_path, monkeypatch):
    """They all read views of one checksummed record, and perhaps need its norm."""
    flat = torch.randn(8, 20_000)
    torch.save({"flat": flat, "rows": list(flat)}, tmp_path / "in.pt")
    sizes, fetch = [], File.fetch
    monkeypatch.setattr(File, "fetch", lambda f, at, to: sizes.append(len(to)) or fetch(f, at, to))
    with loadstone.open(tmp_path / "in.pt") as checkpoint:
        state = dict(checkpoint.subtree("rows"))
        if normalized:
            norm = checkpoint["flat"].norm()
            state = {name: row / norm for name, row in state.items()}
        loadstone.convert(state, tmp_path / "out", max_shard_size=80_000, executor=Replaying())
        assert flat.nbytes < sum(sizes) < 3.5 * flat.nbytes
        assert_as_local(state, tmp_path / "out", max_shard_size=80_000)


def test_what_cannot_be_sent_is_told(source, tmp_path):
    with source.open("rb") as file, ProcessPoolExecutor(1) as processes:
        with pytest.raises(loadstone.LoadstoneError, match="by its path"):
            loadstone.convert(file, tmp_path / "out", executor=processes)
        with ThreadPoolExecutor(1) as threads:
            loadstone.convert(file, tmp_path / "out", executor=threads)
    assert_as_local(source, tmp_path / "out")


def test_a_worker_on_another_file_system_is_told(source, tmp_path):
    class Elsewhere(Replaying):
        def run(self, sent):
            return super().run(sent.replace(b".loadstone-partial", b".loadstone-absent!"))

    with pytest.raises(loadstone.SourceError, match="all the workers share"):
        loadstone.convert(source, tmp_path / "out", executor=Elsewhere())


def test_progress_moves_within_a_shard_and_adds_up(tmp_path, monkeypatch):
    counts, moved = [], threading.Event()

    def advance(count):
        counts.append(count)
        if count:
            moved.set()

    def late(values):
        assert not values.any() or moved.wait(30)
        return values

    monkeypatch.setattr(plan, "progress_bar", lambda *_: contextlib.nullcontext(advance))
    monkeypatch.setattr(workers, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr("loadstone._engine.sweep.local_threads", lambda: 2)
    state = {"a": np.ones(1 << 16), "b": loadstone.apply(late, np.ones(1 << 16))}
    with ThreadPoolExecutor(1) as threads:
        report = loadstone.convert(state, tmp_path / "out", executor=threads, progress=True)
    assert sum(counts) == report.nbytes > max(counts)


def dies_once(marker):
    """A function that ends the first worker process to give it real values."""

    def function(values):
        if values.any():
            with contextlib.suppress(FileExistsError), io.FileIO(marker, "x"):
                os._exit(1)
        return values

    return function


def test_a_pool_that_loses_a_process_is_told(tmp_path):
    pytest.importorskip("cloudpickle")
    state = {"a": loadstone.apply(dies_once(tmp_path / "died"), np.ones(4))}
    with ProcessPoolExecutor(1) as processes, pytest.raises(loadstone.SourceError, match="Broken"):
        loadstone.convert(state, tmp_path / "out", executor=processes)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        yield cluster


def test_a_dask_cluster_loses_a_worker_midway(source, tmp_path, cluster):
    with loadstone.open(source) as checkpoint, cluster.get_client() as client:
        name, marker = "model.layer.7", tmp_path / "died"
        state = {**checkpoint, name: loadstone.apply(dies_once(marker), checkpoint[name])}
        before = set(client.nthreads())
        loadstone.convert(state, tmp_path / "out", executor=client.get_executor(), **SHARDED)
        assert marker.exists()
        assert len(before - set(client.nthreads())) == 1
        assert_as_local(dict(checkpoint), tmp_path / "out", **SHARDED)
        with pytest.raises(TypeError, match="get_executor"):
            loadstone.convert(state, tmp_path / "out", executor=client)


def test_the_command_uses_a_scheduler(source, tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers are in another folder
    before = cluster.scheduler.n_tasks
    arguments = ["--max-shard-size", "20kB", "--dtype", "half"]
    result = run_cli(
        "convert", "in.pt", "out", "--scheduler", cluster.scheduler_address, *arguments
    )
    assert result.exit_code == 0
    assert cluster.scheduler.n_tasks - before == 6
    assert_as_local(source, tmp_path / "out", **SHARDED)


@pytest.mark.parametrize("listening", [False, True])
def test_a_scheduler_that_is_not_there_is_told(source, tmp_path, monkeypatch, listening):
    pytest.importorskip("distributed")
    monkeypatch.setattr("loadstone._cli.scheduler._CONNECT_SECONDS", 0.2)
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        result = run_cli("convert", source, tmp_path / "out", "--scheduler", address)
    assert (result.exit_code, "cannot reach a Dask scheduler" in result.stderr) == (2, True)
    for malformed in ("", "nope://127.0.0.1:1", "tcp://127.0.0.1:port"):
        result = run_cli("convert", source, tmp_path / "out", "--scheduler", malformed)
        assert (result.exit_code, "tcp://HOST:8786" in result.stderr) == (2, True)
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = run_cli("convert", source, tmp_path / "out", "--scheduler", address)
    assert (result.exit_code, "pip install" in result.stderr) == (2, True)
