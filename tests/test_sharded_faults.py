"""Ranks that die, hang or fill their disk in the middle of a save."""

import contextlib
import errno
import itertools
import os
import random
import runpy
import signal
import time
from pathlib import Path

import pytest
import torch
from jobs import launch
from test_sharded import spread

import loadstone
from loadstone._frameworks.jobs import current_job

STAGES = ("mkdir", "ftruncate", "pwrite", "fsync", "replace", "symlink", "unlink", "rmdir")
CALLS_IN_A_SAVE = {0: 75, 1: 16, 2: 16}  # about, on each rank


def state_at(step, rank=0, shard=spread):
    return {"w": shard(torch.arange(24.0).reshape(6, 4) + step), "rank": rank}


def at_call(number, action):
    """Do something in the place of that call to the system or to the job's table."""
    calls = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(calls) == number:
                action()
            return function(*arguments, **options)

        return call

    for name in filter(lambda name: hasattr(os, name), STAGES):
        setattr(os, name, counted(getattr(os, name)))
    job = current_job()
    job.put = counted(job.put)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def saving(rank, run, steps, victim, call, action):
    """The steps that were finished, the error, and how long the last save took."""
    checkpointer, finished = loadstone.Checkpointer(run, keep=1), []
    states = {step: state_at(step, rank) for step in steps}
    torch.distributed.barrier()
    for step, state in states.items():
        if rank == victim and step == steps[-1]:
            at_call(call, action)
        started = time.monotonic()
        try:
            checkpointer.save(step, state)
            checkpointer.wait()
        except loadstone.SourceError as error:
            return finished, str(error), time.monotonic() - started
        finished.append(step)
    return finished, None, 0


def newest(run):
    state = state_at(-1, shard=lambda values: values)
    step = loadstone.Checkpointer(run).restore(state, exclude="rank")
    assert step is None or torch.equal(state["w"], state_at(step, shard=lambda values: values)["w"])
    return step


@pytest.mark.filterwarnings("error")  # not even a damaged step is left
@pytest.mark.parametrize("trials", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_a_killed_rank_never_costs_a_finished_step(tmp_path, trials):
    rng, known, cut_off = random.Random(trials), 1, 0
    launch(2, saving, tmp_path, [known], None, 0, die)
    for _ in range(trials):
        size, step = rng.choice([2, 3]), known + rng.choice([0, 1, 1, 2])
        victim = rng.choice([0, rng.randrange(size)])
        call = rng.randrange(CALLS_IN_A_SAVE[victim])
        results = launch(size, saving, tmp_path, [step], victim, call, die)
        survivors = [result for result in results if result]
        assert all(seconds < 30 for _, _, seconds in survivors)
        latest = newest(tmp_path)
        assert latest == step if any(done for done, _, _ in survivors) else latest in (known, step)
        assert loadstone.open(tmp_path)["w"].read()[0, 0] == latest
        known, cut_off = latest, cut_off + (results[victim] is None)
    assert cut_off > trials // 2
    launch(2, saving, tmp_path, [known + 3], None, 0, die)
    assert [path.name for path in tmp_path.iterdir() if any(path.iterdir())] == [
        f"step-{known + 3:08}"
    ]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_hangs(tmp_path, victim):
    results = launch(2, saving, tmp_path, [1, 2], victim, 5, stop, patience=4, hanging=[victim])
    finished, error, seconds = results[1 - victim]
    assert finished == [1] and "What was saved before is whole" in error and seconds < 30
    assert newest(tmp_path) == 1


def saving_on_after_an_error(rank, run):
    first = saving(rank, run, [1, 2], 1, 7, fill_disk)
    left = sorted(os.listdir(run / "step-00000002")) if not rank else None
    return first, left, saving(rank, run, [3], None, 0, None)[0]


def test_a_rank_that_fills_its_disk(tmp_path):
    results = launch(2, saving_on_after_an_error, tmp_path)
    for (finished, error, _), _, later in results:
        assert (finished, later) == ([1], [3]) and "no space left" in error
    assert "rank 1 failed" in results[0][0][1] and results[0][1] == ["loadstone.unfinished"]
    assert os.listdir(tmp_path) == ["step-00000003"]


def diverging(rank, run):
    checkpointer = loadstone.Checkpointer(run, keep=1)
    for step in (1, 2, 3):
        state = state_at(step)
        if step > 1 and rank == 1:
            state["w"].to_local()[0, 0] = float("nan")
        checkpointer.save(step, state)
    return checkpointer.steps


def test_the_last_finite_step_stays_when_one_rank_diverges(tmp_path):
    assert launch(2, diverging, tmp_path) == [[1, 3]] * 2


def example(rank, run, fatal_call):
    path = Path(__file__).parent.parent / "examples" / "sharded_training.py"
    if rank and fatal_call:
        at_call(fatal_call, die)
    with contextlib.suppress(RuntimeError, loadstone.SourceError):  # as the other rank dies
        return runpy.run_path(str(path))["train"](run, steps=20, save_every=5)


def test_the_example_survives_being_killed(tmp_path):
    expected = launch(2, example, tmp_path / "whole", None)
    assert launch(2, example, tmp_path / "killed", 35) == [None, None]
    assert 0 < loadstone.Checkpointer(tmp_path / "killed").steps[-1] < 20
    assert launch(2, example, tmp_path / "killed", None) == expected and all(expected)
