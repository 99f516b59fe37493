import errno
import json
import os
import random
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import safetensors.numpy
import training_kills

import loadstone
from loadstone import Checkpointer


def state_at(step):
    weight = np.full(6, step, np.float32)
    return {"a": weight, "tied": weight, "empty": np.ones(0), "log": [step], "step": step}


def saved(folder, *steps, keep=3):
    checkpointer = Checkpointer(folder, keep)
    for step in steps:
        checkpointer.save(step, state_at(step))
    checkpointer.wait()
    return checkpointer


def steps_in(folder):
    return sorted(int(name[5:].removesuffix(".safetensors")) for name in os.listdir(folder))


@pytest.fixture
def held_disk(monkeypatch):
    """Writers stop before their first byte until the event is set."""
    release, mkdir = threading.Event(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *given: release.wait(30) and mkdir(*given))
    yield release
    release.set()


def test_nothing_to_restore(tmp_path):
    assert Checkpointer(tmp_path / "new").restore(state_at(0)) is None


@pytest.mark.parametrize(("keep", "left"), [(1, [100]), (2, [10, 100]), (None, [0, 9, 10, 100])])
def test_the_last_steps_are_kept(tmp_path, keep, left):
    state = state_at(-1)
    assert saved(tmp_path / "run.1", 0, 9, 10, 100, keep=keep).restore(state) == 100
    assert repr(state) == repr(state_at(100)) and steps_in(tmp_path / "run.1") == left


def test_training_goes_on_while_the_snapshot_is_written(tmp_path, held_disk):
    checkpointer, state = Checkpointer(tmp_path), state_at(1)
    checkpointer.save(1, state)
    state["a"] += 1
    state["log"].append(2)
    assert not os.listdir(tmp_path)
    held_disk.set()
    checkpointer.save(2, {**state, "more": np.zeros(6, np.float32)})
    checkpointer.wait()
    assert repr(loadstone.load(tmp_path / "step-00000001.safetensors")) == repr(state_at(1))
    second = safetensors.numpy.load_file(tmp_path / "step-00000002.safetensors")
    assert {name: array.sum() for name, array in second.items()} == {"a": 12, "empty": 0, "more": 0}


def test_an_object_may_hold_its_own_checkpointer(tmp_path):
    class Trainer:
        def __init__(self):
            self.weight, self.checkpointer = np.ones(2), Checkpointer(tmp_path)

    trainer = Trainer()
    for step in (1, 2):
        trainer.checkpointer.save(step, trainer)
    assert trainer.checkpointer.restore(trainer) == 2
    assert list(loadstone.load(tmp_path / "step-00000002.safetensors")) == ["weight"]


@pytest.mark.parametrize("then", [Checkpointer.wait, lambda c: c.save(3, state_at(3))])
def test_a_background_failure_is_raised_once_and_loses_nothing(tmp_path, monkeypatch, then):
    def full(number):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpointer = saved(tmp_path, 1, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        checkpointer.save(2, state_at(2))
        with pytest.raises(loadstone.SourceError, match=r"step-00000002.*no space"):
            then(checkpointer)
    assert steps_in(tmp_path) == [1]
    checkpointer.save(4, state_at(4))
    assert checkpointer.restore(state_at(0)) == 4


def test_bad_arguments_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="keep is at least 1"):
        Checkpointer(tmp_path, keep=0)
    with pytest.raises(ValueError, match="local path"):
        Checkpointer("hf://org/run")
    with pytest.raises(ValueError, match="from 0 up"):
        Checkpointer(tmp_path).save(-1, {})
    with pytest.raises(loadstone.MismatchError, match="'f' is a function"):
        Checkpointer(tmp_path).save(1, {"f": lambda: 0})


def test_exit_finishes_a_write_and_tells_of_a_failure(tmp_path):
    (tmp_path / "file").touch()
    program = """if True:
        import atexit, os, time, loadstone
        mkdir = os.mkdir
        os.mkdir = lambda *given: time.sleep(0.1) or mkdir(*given)
        loadstone.Checkpointer("pending").save(1, {"step": 1})
        atexit.register(loadstone.Checkpointer("late").save, 2, {"step": 2})
        loadstone.Checkpointer("file").save(3, {"step": 3})
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (steps_in(tmp_path / "pending"), steps_in(tmp_path / "late")) == ([1], [2])
    assert b"The last step was not saved" in done.stderr


@pytest.mark.parametrize("dropped_first", [True, False])
def test_dropped_checkpointer_tells_of_a_failure_once(tmp_path, monkeypatch, dropped_first):
    may_fail = threading.Event()

    def full(descriptor):
        may_fail.wait()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    before = set(threading.enumerate())
    held = [Checkpointer(tmp_path)]
    held[0].save(1, state_at(1))
    (writer,) = [t for t in set(threading.enumerate()) - before if t.name == "loadstone-save"]
    with pytest.warns(UserWarning, match="last step was not saved.*no space") as caught:
        if dropped_first:
            held.clear()
        may_fail.set()
        writer.join()
        held.clear()
    assert len(caught) == 1


@pytest.mark.parametrize("build", [state_at, lambda step: {"step": step}])
def test_any_damage_is_passed_over_before_the_state_changes(tmp_path, build):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save(1, build(1))
    checkpointer.save(2, build(2))
    checkpointer.wait()
    path, rng = tmp_path / "step-00000002.safetensors", random.Random(0)
    good = path.read_bytes()
    versions = [good[:size] for size in range(0, len(good), 37)]
    for at, byte in enumerate(good):
        versions.append(good[:at] + bytes([byte ^ 1 << rng.randrange(8)]) + good[at + 1 :])
    for data in versions:
        path.write_bytes(data)
        state = build(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                step = checkpointer.restore(state)
            except loadstone.FormatError as error:  # the bit was in the version's number
                assert "newer loadstone" in str(error) and repr(state) == repr(build(0))
                continue
        assert repr(state) == repr(build(step))
        assert any("Step 2 is damaged" in str(each.message) for each in caught) == (step == 1)


def test_reads_and_verify_check_the_checksums(tmp_path):
    checkpointer = saved(tmp_path, 7)
    path = tmp_path / "step-00000007.safetensors"
    assert loadstone.verify(path).checked == ("a", "tied", "empty")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    for check in (loadstone.verify, loadstone.load):
        with pytest.raises(loadstone.DamagedError, match="tensor 'a'"):
            check(path)
    state = state_at(0)
    with (
        pytest.warns(UserWarning, match="Step 7 is damaged"),
        pytest.raises(loadstone.DamagedError, match="every step in it is damaged"),
    ):
        checkpointer.restore(state)
    assert repr(state) == repr(state_at(0))


def test_a_damaged_step_does_not_take_the_place_of_a_whole_one(tmp_path):
    checkpointer = saved(tmp_path, 1, 2, keep=2)
    path = tmp_path / "step-00000002.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.warns(UserWarning, match="Step 2"):
        assert checkpointer.restore(state_at(0)) == 1
    for step, left in ((3, [1, 2, 3]), (4, [3, 4])):
        checkpointer.save(step, state_at(step))
        checkpointer.wait()
        assert steps_in(tmp_path) == left


def test_a_step_below_those_on_disk_is_not_lost(tmp_path):
    saved(tmp_path, 10, 20, keep=2)
    with pytest.warns(UserWarning, match="already has step 20"):
        saved(tmp_path, 1, 2, 3, keep=2)
    assert steps_in(tmp_path) == [2, 3, 10, 20]


def test_a_state_that_does_not_fit_is_an_error_and_not_damage(tmp_path):
    checkpointer = saved(tmp_path, 1)
    with pytest.raises(loadstone.MismatchError, match="Unexpected: 'a'"):
        checkpointer.restore({"step": 0})
    assert checkpointer.restore({"step": 0}, strict=False) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_moment_leaves_a_whole_step(tmp_path):
    command = [sys.executable, training_kills.__file__, tmp_path]
    outcome = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert outcome["leftovers"] >= 5  # so kills did land in the middle of writes
