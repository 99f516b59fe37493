"""A Checkpointer among threads, signal handlers and forks."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import loadstone
from loadstone import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore:.*already has step")


def state_at(step):
    return {"a": np.full(8, step, "f4"), "b": np.full(8, -step, "f4")}


def assert_whole(folder, steps):
    checkpointer = Checkpointer(folder)
    assert checkpointer.steps == steps
    for step in steps:
        state = state_at(99)
        checkpointer.restore(state, step)
        assert repr(state) == repr(state_at(step))


def interrupted(action, moment, handler):
    """Run the handler inside the action's call of that number, as a signal would. Counts calls."""
    calls = itertools.count(1)

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith(
            ("loadstone._training", "threading")
        )
        if is_ours and event in ("call", "c_return") and next(calls) == moment:
            handler()

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


def test_saves_from_several_threads(tmp_path):
    checkpointer = Checkpointer(tmp_path, keep=None)

    def run(first):
        for step in range(first, 30, 3):
            checkpointer.save(step, state_at(step))

    threads = [threading.Thread(target=run, args=(first,)) for first in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    checkpointer.wait()
    assert_whole(tmp_path, list(range(30)))


def test_a_handler_saves_at_any_moment_of_a_save_or_a_wait(tmp_path):
    def attempt(moment):
        folder, durable = tmp_path / str(moment), []
        checkpointer = Checkpointer(folder, keep=None)

        def handler():
            checkpointer.save(3, state_at(3))
            checkpointer.wait()
            durable.append((folder / "step-00000003.safetensors").exists())

        checkpointer.save(1, state_at(1))
        calls = interrupted(
            lambda: (checkpointer.save(2, state_at(2)), checkpointer.wait()), moment, handler
        )
        checkpointer.wait()
        assert all(durable)
        assert_whole(folder, [1, 2, 3] if durable else [1, 2])
        return calls

    for moment in range(1, attempt(None), 2):
        attempt(moment)


def test_a_state_that_is_half_restored_is_never_saved(tmp_path):
    checkpointer = Checkpointer(tmp_path, keep=None)
    checkpointer.save(1, state_at(1))
    checkpointer.wait()
    outcomes = set()

    def attempt(moment):
        state = state_at(0)

        def handler():
            try:
                loadstone.save(state, tmp_path / "last.safetensors")
            except ValueError:
                outcomes.add("refused")
            else:
                outcomes.add(repr(loadstone.load(tmp_path / "last.safetensors")))
            other.save(2, state_at(2))
            other.wait()

        return interrupted(lambda: checkpointer.restore(state), moment, handler)

    other = Checkpointer(tmp_path / "other")
    for moment in range(1, attempt(None), 9):
        attempt(moment)
    assert "refused" in outcomes
    assert outcomes <= {"refused", repr(state_at(0)), repr(state_at(1))}


def test_ctrl_c_at_any_moment_loses_nothing(tmp_path):
    def stop():
        raise KeyboardInterrupt

    for moment in range(1, 120, 3):
        checkpointer = Checkpointer(tmp_path / str(moment), keep=1)
        checkpointer.save(1, state_at(1))
        try:
            interrupted(lambda c=checkpointer: c.save(2, state_at(2)), moment, stop)
        except KeyboardInterrupt:
            assert checkpointer.steps in ([1], [2])
        checkpointer.save(3, state_at(3))
        checkpointer.wait()
        assert_whole(tmp_path / str(moment), [3])
    assert gc.isenabled()


def test_a_change_of_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpointer = Checkpointer("run", keep=1)
    checkpointer.save(1, state_at(1))
    monkeypatch.chdir(tmp_path.parent)
    checkpointer.save(2, state_at(2))
    checkpointer.wait()
    assert_whole(tmp_path / "run", [2])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_sigterm_during_a_write(tmp_path):
    program = """if True:
        import os, signal, sys, threading, numpy as np, loadstone
        state_at = lambda step: {"a": np.full(8, step, "f4"), "b": np.full(8, -step, "f4")}
        checkpointer = loadstone.Checkpointer("run", keep=None)
        writing, go_on, fsync = threading.Event(), threading.Event(), os.fsync
        os.fsync = lambda number: (writing.set(), go_on.wait(), fsync(number))
        checkpointer.save(1, state_at(1))
        writing.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            os.fsync = fsync
            checkpointer.save(2, state_at(2))
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0

        def last_save(*_):
            go_on.set()
            checkpointer.save(3, state_at(3))
            sys.exit(signal.SIGTERM)

        signal.signal(signal.SIGTERM, last_save)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        checkpointer.wait()
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=60)
    assert done.returncode == signal.SIGTERM
    assert_whole(tmp_path / "run", [1, 2, 3])
