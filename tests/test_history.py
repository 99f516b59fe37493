"""The steps of a run, side by side."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from support import run_cli

import loadstone

RANKS = Path(__file__).parent / "data" / "ranks"
STEPS = (5, 10, 100)  # in another order as text


def weights(step):
    rng = np.random.default_rng(step)
    return {
        f"layers.{n}.weight": torch.tensor(rng.normal(size=(4, 3)).astype("f4")) for n in (0, 1)
    }


def vector(step):
    return np.stack(list(weights(step).values()), dtype="f8")


def checkpointer(run, step, state):
    moments = {"exp_avg": torch.full((4, 3), 1e6 * step)}
    saver = loadstone.Checkpointer(run, keep=9)
    saver.save(step, {"model": state, "optimizer": {"state": {0: moments}}})
    saver.wait()


def trainer(run, step, state):
    folder = run / f"checkpoint-{step}"
    loadstone.save(state, folder / "model.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.ones(4, 3)}}}, folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def lightning(run, step, state):
    folder = run / "version_0" / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    saved = {"state_dict": state, "optimizer_states": [{"state": {0: torch.ones(3) * step}}]}
    for name in (f"epoch=0-step={step}.ckpt", "last.ckpt"):
        torch.save(saved, folder / name)


def by_hand(run, step, state):
    run.mkdir(exist_ok=True)
    torch.save(state, run / f"model_{step}.pt")


@pytest.mark.parametrize("write", [checkpointer, trainer, lightning, by_hand])
def test_norms_and_updates_are_of_the_weights_alone(write, tmp_path):
    for step in STEPS:
        write(tmp_path / "run", step, weights(step))
    report = loadstone.history(tmp_path / "run")
    assert tuple(step.step for step in report.steps) == STEPS
    assert [step.norm for step in report.steps] == pytest.approx([norm(vector(s)) for s in STEPS])
    moved = norm(vector(100) - vector(10))
    assert report.steps[0].update is None and report.steps[2].update == pytest.approx(moved)
    assert report.steps[2].relative_update == pytest.approx(moved / norm(vector(10)))
    (own,) = (entry for name, entry in report.tensors.items() if name.endswith("layers.1.weight"))
    assert own.norms == pytest.approx([norm(vector(s)[1]) for s in STEPS])
    assert report.first_nonfinite is None


def test_deepspeed_and_orbax(tmp_path):
    (original,) = (RANKS / "zero2/input").glob("global_step*")
    for step in (9, 10):
        shutil.copytree(original, tmp_path / f"global_step{step}")
    report = loadstone.history(tmp_path)
    assert [(step.step, step.update) for step in report.steps] == [(9, None), (10, 0)]
    assert report.tensors.keys() <= set(loadstone.open(original))
    manager = RANKS / "orbax-manager/input"
    numbers = sorted(int(path.name) for path in manager.iterdir() if path.name.isdigit())
    assert [step.step for step in loadstone.history(manager).steps] == numbers


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_first_step_that_went_bad(bad, tmp_path):
    for step in STEPS:
        state = weights(step) | {"causal_mask": torch.tensor([0, -np.inf])}
        if step >= 10:
            state["layers.1.weight"][2, 1] = bad
        by_hand(tmp_path, step, state)
    report = loadstone.history(tmp_path, first_nonfinite=True)
    assert [(s.step, s.nonfinite) for s in report.steps] == [(5, ()), (10, ("layers.1.weight",))]
    result = run_cli("history", tmp_path, "--first-nonfinite")
    assert result.exit_code == 1
    assert "Step 10 is the first" in result.stdout and "layers.1.weight" in result.stdout
    assert run_cli("history", tmp_path, "layers.0.*", "--first-nonfinite").exit_code == 0
    printed = json.loads(run_cli("history", tmp_path, "--json").stdout)
    assert printed["first_nonfinite"]["step"] == 10 and len(printed["steps"]) == 3


def test_a_damaged_step_is_listed_and_passed_over(tmp_path):
    for step in STEPS:
        by_hand(tmp_path, step, weights(step))
    damaged = tmp_path / "model_10.pt"
    damaged.write_bytes(damaged.read_bytes()[:200])
    _, middle, last = loadstone.history(tmp_path).steps
    assert "model_10.pt" in middle.unreadable and middle.norm is None
    assert last.update == pytest.approx(norm(vector(100) - vector(5)))
    assert run_cli("history", tmp_path).exit_code == 2


def test_steps_can_be_listed():
    report = loadstone.history([weights(5), weights(5)])
    assert [(step.step, step.update) for step in report.steps] == [(0, None), (1, 0)]


def test_what_is_no_run(tmp_path):
    loadstone.save(weights(1), tmp_path / "model.safetensors")
    for path, message in (
        (tmp_path, "no numbered steps"),
        (tmp_path / "model.safetensors", "one file"),
        (tmp_path / "absent", "no such f"),
    ):
        with pytest.raises(loadstone.LoadstoneError, match=message):
            loadstone.history(path)
