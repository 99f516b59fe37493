"""A run's folder opens at its latest finished step."""

import shutil

import pytest
import torch
from ranks_support import CASES, assert_model, copy_case, expected, save

import loadstone
from loadstone import DamagedError, FormatError


def write_steps(folder, names):
    """Each holds its own place among the names."""
    for place, name in enumerate(names):
        state = {"place": torch.tensor(place)}
        if name.endswith(".safetensors"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            loadstone.save(state, folder / name)
        else:
            save(state, folder / name)


def opened_place(folder):
    return loadstone.load(folder)["place"]


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-9/model.safetensors checkpoint-100/model.safetensors",
        "training_args.bin checkpoint-9/pytorch_model.bin checkpoint-10/pytorch_model.bin",
        "step-00000009.safetensors step-00000010.safetensors",
        "epoch=0-step=9.ckpt epoch=1-step=10.ckpt",
        "epoch=0-step=9.ckpt epoch=1-step=10.ckpt last.ckpt",
        "checkpoints/checkpoint_2/model.safetensors checkpoints/checkpoint_11/model.safetensors",
        # A model of the folder's own is not hidden by its steps.
        "checkpoint-9/model.safetensors model.safetensors",
        "checkpoint-9/model.safetensors final.pt",
    ],
)
def test_the_latest_step(names, tmp_path):
    write_steps(tmp_path, names.split())
    assert opened_place(tmp_path) == len(names.split()) - 1


def test_steps_of_two_runs_are_not_guessed_between(tmp_path):
    write_steps(tmp_path, ["epoch=0-step=9.ckpt", "epoch=0-step=9-v1.ckpt"])
    with pytest.raises(FormatError, match="several checkpoints"):
        loadstone.open(tmp_path)


def test_unfinished_steps_are_passed_over(tmp_path):
    write_steps(tmp_path, ["checkpoint-1/model.safetensors", "checkpoint-2/model.safetensors"])
    (tmp_path / "checkpoint-1" / "trainer_state.json").write_text("{}")
    assert opened_place(tmp_path) == 0
    (tmp_path / "checkpoint-3").mkdir()
    assert opened_place(tmp_path) == 0
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text("{}")
    assert opened_place(tmp_path) == 1


def test_a_distributed_step_is_finished_when_it_has_its_metadata(tmp_path):
    for name in ("checkpoint_1", "checkpoint_2"):
        shutil.copytree(CASES / "fsdp1-dcp" / "input", tmp_path / name)
    (tmp_path / "checkpoint_2" / "pytorch_model_fsdp_0" / ".metadata").unlink()
    assert_model(tmp_path, expected("fsdp1-dcp"))


def test_unfinished_orbax_steps_are_passed_over(tmp_path):
    folder = copy_case("orbax-manager", tmp_path)
    shutil.copytree(folder / "9", folder / "11.orbax-checkpoint-tmp")
    (folder / "12").mkdir()
    (folder / "12" / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    assert_model(folder, expected("orbax-manager"))
    for name in ("11.orbax-checkpoint-tmp", "12"):
        with pytest.raises(DamagedError, match="did not finish"):
            loadstone.open(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("tracker", "text", "step"),
    [
        ("latest", "my-tag", "my-tag"),
        ("latest_checkpointed_iteration.txt", "20", "iter_0000020"),
        ("latest_checkpointed_iteration.txt", "release", "release"),
    ],
)
def test_a_tracker_decides(tracker, text, step, encoding, tmp_path):
    write_steps(tmp_path, [f"{step}/model.pt", "iter_0000030/model.pt"])
    (tmp_path / tracker).write_bytes(f"{text}\r\n".encode(encoding))
    assert opened_place(tmp_path) == 0


@pytest.mark.parametrize("tag", ["gone", "..", ".", "../other"])
def test_a_tracker_that_leads_nowhere_or_outside(tag, tmp_path):
    write_steps(tmp_path, ["other/model.pt", "run/global_step1/model.pt"])
    (tmp_path / "run" / "latest").write_text(tag)
    with pytest.raises(DamagedError, match="no such folder"):
        loadstone.open(tmp_path / "run")


def test_trainer_with_deepspeed(tmp_path):
    step = shutil.copytree(CASES / "zero3" / "input", tmp_path / "run" / "checkpoint-2")
    (step / "config.json").write_text('{"model_type": "tiny"}')
    write_steps(step, ["training_args.bin", "rng_state_0.pth", "scheduler.pt"])
    assert_model(tmp_path / "run", expected("zero3"))
    loadstone.convert(tmp_path / "run", tmp_path / "out")
    assert loadstone.open(tmp_path / "out").config["model_type"] == "tiny"


def test_lightning_with_deepspeed(tmp_path):
    shutil.copytree(CASES / "zero2" / "input", tmp_path / "epoch=0-step=9.ckpt")
    shutil.copytree(CASES / "zero3" / "input", tmp_path / "epoch=1-step=10.ckpt")
    assert_model(tmp_path, expected("zero3"))
