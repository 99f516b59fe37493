import collections
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import training_runs
from support import assert_same, needs_clang

import loadstone


@pytest.mark.parametrize("name", ["torch", pytest.param("tinygrad", marks=needs_clang)])
def test_a_run_resumed_in_a_new_process_has_the_same_losses(tmp_path, name):
    unbroken, checkpointer = training_runs.run(name, tmp_path / "unbroken", 8, seed=0)
    checkpointer.wait()
    first, checkpointer = training_runs.run(name, tmp_path / "broken", 4, seed=0)
    checkpointer.wait()
    command = [sys.executable, training_runs.__file__, name, tmp_path / "broken", "8"]
    rest = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert first + rest == unbroken and len(set(unbroken)) == 8
    last = [tmp_path / run / "step-00000008.safetensors" for run in ("broken", "unbroken")]
    assert last[0].read_bytes() == last[1].read_bytes()


@needs_clang
def test_a_tinygrad_parameter_is_stored_once_under_its_first_name(tmp_path):
    state = training_runs.tinygrad_state(0)
    loadstone.save(state, tmp_path / "state.safetensors")
    with safetensors.safe_open(tmp_path / "state.safetensors", "np") as file:
        names = set(file.keys())
    assert names == set(loadstone.state_dict(state))
    assert "model.layers.2.weight" in names and not any("params" in name for name in names)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("form", ["loadstone", "paddle.save"])
def test_paddle_goes_on_the_same(tmp_path, form, warm):
    import paddle
    from paddle import nn

    def build():
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Linear(4, 1))
        schedule = paddle.optimizer.lr.StepDecay(0.1, 3)
        optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def step(state):
        inputs = paddle.arange(12, dtype="float32").reshape([4, 3]).sin()
        loss = (state["model"](inputs) - 1).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        state["schedule"].step()
        return float(loss)

    old, new, path = build(), build(), tmp_path / "state.safetensors"
    step(old), step(old)
    if form == "loadstone":
        loadstone.save(old, path)
    else:
        paddle.save({name: part.state_dict() for name, part in old.items()}, str(path))
    if warm:
        step(new)
    loadstone.restore(new, path)
    assert [step(new) for _ in range(4)] == [step(old) for _ in range(4)]
    other = paddle.optimizer.AdamW(parameters=nn.Linear(3, 4).parameters())
    with pytest.raises(loadstone.MismatchError, match=r"Unexpected: 'optimizer\..*moment1"):
        loadstone.restore({**new, "optimizer": other}, path)


def test_paddle_master_weights(tmp_path):
    import paddle

    def build():
        model = paddle.nn.Linear(3, 2).to(dtype="bfloat16")
        options = {"parameters": model.parameters(), "multi_precision": True}
        return [model, paddle.optimizer.Adam(**options)]

    def begin_step(model, optimizer):  # the CPU has no kernel for the rest of it
        block = paddle.base.framework.default_main_program().global_block()
        optimizer._create_accumulators(block, model.parameters())

    old, new = build(), build()
    begin_step(*old)
    for number, tensor in enumerate(loadstone.state_dict(old[1]).values()):
        tensor.set_value(paddle.full_like(tensor, number))
    loadstone.save(old, tmp_path)
    loadstone.restore(new, tmp_path)
    begin_step(*new)
    ours, theirs = loadstone.state_dict(new[1]), loadstone.state_dict(old[1])
    assert len(ours) == 10
    for our_name, their_name in zip(sorted(ours), sorted(theirs), strict=True):
        assert_same(ours[our_name], theirs[their_name])


def test_a_live_bert_straight_from_tensorflow(tmp_path):
    from transformers import BertConfig, BertForPreTraining

    folder = Path(__file__).parent / "data" / "recipes" / "bert-google-tf1"
    model = BertForPreTraining(BertConfig.from_json_file(folder / "config.json"))
    loadstone.restore(model, folder / "bert_model.ckpt", recipe="bert-google-tf1")
    loadstone.convert(folder / "bert_model.ckpt", tmp_path, recipe="bert-google-tf1")
    converted = loadstone.load(tmp_path)
    for name, parameter in model.named_parameters():
        assert_same(parameter, converted[name])
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight


def test_jax_arrays_are_replaced_in_what_holds_them(tmp_path):
    import jax.numpy as jnp

    moments = collections.namedtuple("Moments", "mu nu")
    loadstone.save({"adam": (moments(jnp.ones(2), jnp.arange(2.0)), 3)}, tmp_path)
    zeros = jnp.zeros(2)
    state = {"adam": (moments(zeros, zeros), 0)}
    loadstone.restore(state, tmp_path)
    assert type(state["adam"][0].mu) is type(zeros) and state["adam"][1] == 3
    assert_same(state["adam"][0].mu, np.ones(2, np.float32))
    assert_same(state["adam"][0].nu, np.arange(2, dtype=np.float32))
    with pytest.raises(loadstone.MismatchError, match="Pass it in a dict"):
        loadstone.restore(zeros, {"tensor": zeros})
