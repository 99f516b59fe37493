"""Which steps a Checkpointer keeps, and which it restores."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import training_model

import loadstone
from loadstone import Checkpointer


def state_at(value, dtype=np.float32):
    return {"w": np.array([1, value, 1], dtype)}


def path_of(folder, step):
    return folder / f"step-{step:08}.safetensors"


def save(folder, values, **options):
    """Each step by a new Checkpointer, so that all it knows comes from the folder."""
    for step, value in values.items():
        checkpointer = Checkpointer(folder, **options)
        checkpointer.save(step, value if isinstance(value, dict) else state_at(value))
        checkpointer.wait()
    return checkpointer


def spoil(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")


@pytest.mark.parametrize(("mode", "best"), [("min", [2, 7]), ("max", [1, 6])])
def test_milestones_and_the_best_steps_stay_through_restarts(tmp_path, mode, best):
    metrics = [9, 1, float("nan"), None, 5, 8, np.float32(2), 2, 5]
    for step, metric in enumerate(metrics, 1):
        checkpointer = Checkpointer(tmp_path, 1, keep_every=5, keep_best=2, mode=mode)
        checkpointer.save(step, state_at(step), metric=metric)
        checkpointer.wait()
    assert checkpointer.steps == sorted([*best, 5, 9])
    state = state_at(0)
    assert checkpointer.restore(state, best[0]) == state["w"][1] == best[0]
    with pytest.raises(FileNotFoundError, match=r"no step 3\. It has '9'"):
        checkpointer.restore(state, step=3)


@pytest.mark.parametrize("options", [{"keep_every": 0}, {"keep_best": -1}, {"mode": "best"}])
def test_senseless_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Checkpointer(tmp_path, **options)


@pytest.mark.parametrize("metric", ["0.5", np.ones(2), 1j])
def test_a_metric_is_one_number(tmp_path, metric):
    with pytest.raises(ValueError, match="metric"):
        Checkpointer(tmp_path).save(1, {}, metric)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_the_last_finite_step_stays_until_there_is_another(tmp_path, dtype, bad):
    values = {step: state_at(v, dtype) for step, v in enumerate([1, -2, bad, bad, bad], 1)}
    assert save(tmp_path, values, keep=2).steps == [2, 4, 5]
    assert save(tmp_path, {6: 6}, keep=2).steps == [5, 6]


def test_a_state_that_always_holds_infinity_can_still_diverge(tmp_path):
    mask = {"mask": np.array([0, -np.inf])}
    values = {step: state_at(v) | mask for step, v in enumerate([1, 2, 3, np.inf, np.inf], 1)}
    assert save(tmp_path, values, keep=1).steps == [3, 5]


def test_a_finite_step_that_is_damaged_replaces_nothing(tmp_path):
    checkpointer = save(tmp_path, {1: 1, 2: 2}, keep=2)
    spoil(path_of(tmp_path, 2))
    for step in (3, 4):
        checkpointer.save(step, state_at(np.nan))
    assert checkpointer.steps == [1, 3, 4]


def test_a_finite_step_is_not_overwritten_with_nan(tmp_path):
    save(tmp_path, {1: 1})
    with pytest.raises(ValueError, match="another number"):
        save(tmp_path, {1: np.nan})
    state = state_at(0)
    assert save(tmp_path, {1: 7}).restore(state) == 1 and state["w"][1] == 7


def test_files_that_no_checkpointer_wrote_stay(tmp_path):
    save(tmp_path, {1: 1})
    os.rename(path_of(tmp_path, 1), tmp_path / "step-1.safetensors")
    loadstone.save(state_at(2), path_of(tmp_path, 2))
    loadstone.save(state_at(3), tmp_path / "step-3.safetensors")
    path_of(tmp_path, 4).write_text("notes")
    before = set(os.listdir(tmp_path))
    assert save(tmp_path, {10: 1, 11: 1}, keep=1).steps == [1, 11]
    assert before < set(os.listdir(tmp_path))
    with (
        pytest.raises(loadstone.FormatError, match="no Checkpointer wrote it"),
        pytest.warns(UserWarning, match="already has step 11"),
    ):
        save(tmp_path, {2: 5})
    assert loadstone.load(path_of(tmp_path, 2))["w"][1] == 2


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ('{"version":99}', loadstone.FormatError),
        ('{"version":1,"tree":' + "[" * 500 + "]" * 500 + "}", loadstone.LimitError),
    ],
    ids=["newer", "past a limit"],
)
def test_a_step_that_cannot_be_read_is_an_error_and_stays(tmp_path, entry, error):
    checkpointer = save(tmp_path, {1: 1}, keep=1)
    header = json.dumps({"__metadata__": {"loadstone": entry}}).encode()
    path_of(tmp_path, 2).write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(error):
        checkpointer.restore(state_at(0))
    with pytest.raises(error, match="not saved over"):
        save(tmp_path, {2: 2})
    assert save(tmp_path, {3: 3, 4: 4}, keep=1).steps == [2, 4]


def test_a_damaged_step_that_is_asked_for_is_an_error(tmp_path):
    checkpointer = save(tmp_path, {1: 1, 2: 2})
    spoil(path_of(tmp_path, 2))
    with pytest.raises(loadstone.DamagedError, match="step-00000002"):
        checkpointer.restore(state_at(0), 2)
    assert checkpointer.steps == [1]


def test_a_resume_that_loses_precision_says_so(tmp_path):
    with pytest.warns(UserWarning, match="'w' with more precision"):
        save(tmp_path, {1: 0.1}).restore(state_at(0, np.float16))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_newest_good_step_is_never_lost(tmp_path):
    command = [sys.executable, training_model.__file__, tmp_path, "100"]
    events = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert min(events[event] for event in training_model.EVENTS) >= 10
