import argparse
import collections
import dataclasses
import random
import tracemalloc
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from support import CountingFile, assert_same, torch_bytes
from torch import nn
from training_runs import torch_state, torch_step

import loadstone
from loadstone import MismatchError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_equal_states(ours, theirs):
    ours, theirs = loadstone.state_dict(ours), loadstone.state_dict(theirs)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same(ours[name], theirs[name])


class Layer:
    def __init__(self, seed, bias=True):
        self.weight = np.random.default_rng(seed).random((3, 4)).T
        self.bias = np.full(4, seed, np.float32) if bias else None
        self.activation = np.tanh


class Momentum:
    def __init__(self, layers):
        self.layers, self.velocity, self.steps = layers, {}, 0


def test_state_dict_gives_live_tensors_once():
    layers = [Layer(0), np.tanh, Layer(1, bias=False)]
    found = loadstone.state_dict({"model": layers, "optimizer": Momentum(layers), "step": 1})
    assert list(found) == ["model.0.weight", "model.0.bias", "model.2.weight"]
    assert found["model.2.weight"] is layers[2].weight


def test_state_dict_keeps_the_names_of_a_module():
    model = torch_state(0)["model"]
    assert list(loadstone.state_dict(model)) == list(model.state_dict())
    assert len(loadstone.state_dict([model, model])) == len(model.state_dict())
    assert loadstone.state_dict(nn.Linear(2, 2, device="meta"))["bias"].is_meta


def test_numpy_objects_with_state_that_did_not_exist_yet(path):
    def build(seed):
        layers = [Layer(seed), np.tanh, Layer(seed + 1)]
        model = layers[0].owner = types.SimpleNamespace(layers=layers)
        return {"model": model, "optimizer": Momentum(layers)}

    old, new = build(0), build(5)
    old["optimizer"].velocity, old["optimizer"].steps = {0: np.ones(3)}, 7
    loadstone.save(old, path)
    weight = new["model"].layers[0].weight
    report = loadstone.restore(new, path)
    assert_equal_states(new, old)
    assert new["model"].layers[0].weight is weight and new["model"].layers[1] is np.tanh
    assert new["optimizer"].steps == 7 and list(new["optimizer"].velocity) == [0]
    assert report.missing == report.unexpected == ()


def test_a_layer_without_a_bias_does_not_gain_one(path):
    loadstone.save(Layer(0), path)
    with pytest.raises(MismatchError, match="Unexpected: 'bias'"):
        loadstone.restore(Layer(1, bias=False), path)


def test_plain_values_are_updated(path):
    @dataclasses.dataclass(frozen=True)
    class Progress:
        epoch: int

    saved = {"step": 3, "losses": [0.5, float("inf")], "seen": collections.Counter("aab")}
    saved |= {"best": torch.tensor(0.5), "pair": (1, b"x"), "weights": {"w": torch.ones(2)}}
    loadstone.save(
        {**saved, "progress": Progress(2), "args": argparse.Namespace(lr=0.1), "note": "hi"}, path
    )
    losses = []
    state = {"step": 0, "losses": losses, "seen": {}, "best": 9.0, "pair": (), "weights": None}
    state |= {"progress": Progress(0), "args": argparse.Namespace(lr=1), "w": torch.ones(1)}
    report = loadstone.restore(state, path, strict=False)
    assert repr({key: state[key] for key in saved}) == repr(saved)
    assert state["losses"] is losses
    assert (state["progress"].epoch, state["args"].lr) == (2, 0.1)
    assert (report.missing, report.ignored) == (("w",), ("note",))


def test_a_value_that_cannot_be_stored_is_refused_by_its_path(path):
    with pytest.raises(MismatchError, match=r"'hooks\.1' is a function"):
        loadstone.save({"model": nn.Linear(2, 2), "hooks": [1, lambda: 0]}, path)
    assert not list(path.parent.iterdir())


GENERATORS = {
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "python module": (lambda seed: random.seed(seed) or random, lambda g: g.random()),
    "numpy module": (lambda seed: np.random.seed(seed) or np.random, lambda g: g.randn()),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "PCG64": (np.random.default_rng, lambda g: g.random()),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "torch": (lambda n: torch.Generator().manual_seed(n), lambda g: torch.randn((), generator=g)),
}


@pytest.mark.parametrize("wrap", [lambda g: g, lambda g: {"g": g, "w": torch.ones(1)}])
@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_go_on_where_they_were(path, kind, wrap):
    make, draw = GENERATORS[kind]
    generator = make(0)
    draw(generator)
    loadstone.save(wrap(generator), path)
    expected = [draw(generator) for _ in range(3)]
    generator = make(1)
    loadstone.restore(wrap(generator), path)
    assert [draw(generator) for _ in range(3)] == expected


def test_random_states_as_values(path):
    def states():
        return {"p": random.getstate(), "n": np.random.get_state(), "t": torch.get_rng_state()}

    def draw():
        return random.random(), np.random.randn(), torch.rand(1).item()

    loadstone.save(states(), path)
    expected = draw()
    for state in (states(), {"p": None, "n": None, "t": torch.get_rng_state()}):
        loadstone.restore(state, path)
        random.setstate(state["p"])
        np.random.set_state(state["n"])
        torch.set_rng_state(state["t"])
        assert draw() == expected


def test_the_state_of_another_generator_is_refused(path):
    loadstone.save({"w": np.ones(1), "g": random.Random(0)}, path)
    state = {"w": np.zeros(1), "g": np.random.default_rng(0)}
    with pytest.raises(MismatchError, match="does not fit this generator"):
        loadstone.restore(state, path)
    assert state["w"] == 0


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("form", ["safetensors", "sharded", "torch.save", "recipe"])
def test_a_run_goes_on_the_same(path, form, warm):
    state = torch_state(0)
    for _ in range(3):
        torch_step(state)
    source, recipe = path, None
    if form == "torch.save":
        parts = {name: state[name].state_dict() for name in ("model", "optimizer", "scheduler")}
        python, numpy, generator = state["random"]
        states = [python.getstate(), numpy.bit_generator.state, generator.get_state()]
        source = torch_bytes({**parts, "random": states, "step": 0})
    elif form == "recipe":
        loadstone.save({("net" if k == "model" else k): v for k, v in state.items()}, path)
        recipe = loadstone.Recipe([loadstone.Rule("net.*", "model.*"), loadstone.Rule("*", "*")])
    else:
        source = path.parent if form == "sharded" else path
        loadstone.save(state, source, max_shard_size=1000 if form == "sharded" else None)
    expected = [torch_step(state) for _ in range(5)]
    state = torch_state(1)
    if warm:
        torch_step(state)
    loadstone.restore(state, source, recipe=recipe)
    assert state["model"][4].weight is state["model"][0].weight
    assert [torch_step(state) for _ in range(5)] == expected


def _schedulers(optimizer):
    lr = torch.optim.lr_scheduler
    parts = [lr.LambdaLR(optimizer, lambda step: 0.9**step), lr.CosineAnnealingLR(optimizer, 5)]
    return lr.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "kind", ["Adam", "NAdam", "ASGD", "Adagrad", "Adafactor", "RMSprop", "Rprop", "SGD", "LBFGS"]
)
def test_every_kind_of_optimizer(path, kind, dtype):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 2).to(dtype)
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(kind, {})
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
        return [model, optimizer, _schedulers(optimizer)]

    def train(model, optimizer, scheduler):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.arange(6, dtype=dtype).reshape(2, 3)).square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
            scheduler.step()

    old, new = build(0), build(1)
    train(*old)
    loadstone.save(old, path)
    loadstone.restore(new, path)
    train(*old)
    train(*new)
    assert_equal_states(new, old)
    assert new[2].get_last_lr() == old[2].get_last_lr()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda m: torch.optim.Adam([m.weight]), r"\[1\] parameters here, but \[2\]"),
        (lambda m: torch.optim.Adam([m.bias, m.weight]), r"exp_avg': its shape is \(2,\) here"),
        (lambda m: torch.optim.SGD(m.parameters()), "Missing: 'o.param_groups.0.momentum'"),
    ],
)
def test_another_optimizer_is_refused(path, optimizer, message):
    model = nn.Linear(3, 2)
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    adam.step()
    loadstone.save({"o": adam}, path)
    other = optimizer(model)
    with pytest.raises(MismatchError, match=message):
        loadstone.restore({"o": other}, path)
    assert not other.state


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"b": torch.ones(3)}, r"'b': its shape is \(2,\) here, but \(3,\)"),
        ({"b": torch.ones(2, dtype=torch.int8)}, "float32 here, but int8"),
        ({}, "Missing: 'b'"),
        ({"b": torch.ones(2), "c": torch.ones(2)}, "Unexpected: 'c'"),
        ({"b": torch.ones(2, device="meta")}, "meta"),
    ],
)
def test_nothing_changes_when_something_does_not_fit(last, message):
    state = {"a": torch.zeros(2), "step": 0, "b": torch.zeros(2)}
    with pytest.raises(loadstone.LoadstoneError, match=message):
        loadstone.restore(state, torch_bytes({"a": torch.ones(2), "step": 1, **last}))
    assert not state["a"].any() and state["step"] == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "to_empty"),
        (lambda: {"weight": nn.UninitializedParameter()}, "Run the model once"),
        (lambda: {"weight": torch.zeros(2).expand(2, 2)}, "broadcast"),
        (lambda: 3, "cannot be filled"),
        (lambda: (np.ones(1), 0), "Pass it in a dict"),
        (lambda: types.MappingProxyType({"step": 0}), "Pass it in a dict"),
        (object, "no state to fill"),
    ],
)
def test_what_cannot_be_filled(build, message):
    with pytest.raises(MismatchError, match=message):
        loadstone.restore(build(), nn.Linear(2, 2).state_dict(), strict=False)


def test_casts_are_reported_and_lose_no_integer():
    values = torch.tensor([1.004, 2.5])
    state = {"w": torch.zeros(2, dtype=torch.bfloat16), "n": np.zeros((), np.int32)}
    report = loadstone.restore(state, {"w": values, "n": np.array([7])})
    assert_same(state["w"], values.bfloat16())
    assert state["n"] == 7 and report.cast == {"w": "float32", "n": "int64"}
    with pytest.raises(MismatchError, match="int32 here, but int64"):
        loadstone.restore(state, {"w": values, "n": np.array(1 << 40)})


def test_tensors_alone_restore_all_but_the_settings():
    old, new = torch_state(0), torch_state(1)
    torch_step(old)
    report = loadstone.restore(new, loadstone.state_dict(old), strict=False)
    assert_equal_states(new, old)
    assert {"optimizer.param_groups", "step"} < set(report.missing) and not report.unexpected


def test_weights_fit_a_model_that_has_its_own_generator():
    old, new = Layer(0), Layer(1)
    old.noise, new.noise = np.random.RandomState(0), np.random.RandomState(1)
    assert loadstone.restore(new, loadstone.state_dict(old)).restored == ("weight", "bias")


def test_the_model_alone(path):
    state = torch_state(0)
    torch_step(state)
    loadstone.save(state, path)
    model = torch_state(1)["model"]
    with pytest.raises(MismatchError, match=r"subtree\('model'\)"):
        loadstone.restore(model, path)
    with loadstone.open(path) as checkpoint:
        loadstone.restore(model, checkpoint.subtree("model"))
    assert_equal_states(model, state["model"])
    model = torch_state(2)["model"]
    report = loadstone.restore({"model": model}, path, strict=False)
    assert_equal_states(model, state["model"])
    assert "optimizer.state.0.exp_avg" in report.unexpected and not report.missing


def _tied():
    model = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "write",
    [
        loadstone.save,
        lambda model, path: safetensors.torch.save_model(model, path),
        lambda model, path: loadstone.save({"1.weight": model[1].weight}, path),
    ],
)
def test_a_tied_tensor_is_read_once(path, write):
    old, new = _tied(), _tied()
    write(old, path)
    with CountingFile(path) as file:
        report = loadstone.restore(new, file)
    assert file.bytes_read < 1.05 * old[0].weight.nbytes
    assert new[1].weight is new[0].weight and not report.missing
    assert_equal_states(new, old)


def test_a_tie_that_the_checkpoint_contradicts():
    source = {"0.weight": torch.ones(512, 256), "1.weight": torch.zeros(512, 256)}
    model = _tied()
    with pytest.raises(MismatchError, match="are one tensor here, but differ"):
        loadstone.restore(model, source)
    with pytest.warns(UserWarning, match="The first was restored"):
        loadstone.restore(model, source, strict=False)
    assert model[1].weight.all()


def test_memory_is_the_model_and_a_fixed_buffer(path):
    loadstone.save({"w": np.ones((4096, 8192), np.float16)}, path)
    state = {"w": np.zeros((8192, 4096), np.float32).T}
    loadstone.restore({"w": np.zeros(1)}, {"w": np.zeros(1)})
    tracemalloc.start()
    loadstone.restore(state, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < state["w"].nbytes * 0.75 and state["w"].all()


def test_modules_with_extra_state_and_sparse_buffers(path):
    class Counting(nn.Module):
        def __init__(self, calls):
            super().__init__()
            self.calls = calls
            self.register_buffer("graph", (torch.eye(3) * len(calls)).to_sparse())

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, state):
            self.calls.clear()
            self.calls.extend(state)

    loadstone.save(Counting([1, 2]), path)
    module = Counting([])
    loadstone.restore(module, path)
    assert module.calls == [1, 2]
    assert_same(module.graph.to_dense(), torch.eye(3) * 2)


def test_an_object_whose_state_dict_is_a_copy(path):
    class Average:
        def __init__(self, value, **more):
            self.state = {"shadow": {"a.b": torch.full((2,), value)}, **more}

        def state_dict(self):
            return {**self.state, "shadow": {"a.b": self.state["shadow"]["a.b"].clone()}}

        def load_state_dict(self, state):
            self.state = state

    loadstone.save({"ema": Average(1.0, updates=4)}, path)
    average = Average(0.0)
    loadstone.restore({"ema": average}, path)
    assert average.state["updates"] == 4 and average.state["shadow"]["a.b"].all()


def test_damage_is_told_with_what_it_did():
    data = bytearray(torch_bytes({"w": torch.full((64,), 3.0)}))
    data[data.index(torch.full((4,), 3.0).numpy().tobytes())] ^= 1
    with pytest.raises(loadstone.DamagedError, match=r"'w'.*partly overwritten"):
        loadstone.restore({"w": torch.zeros(64)}, bytes(data))


def test_special_containers_of_plain_values_keep_their_class(path):
    empty, pair = collections.namedtuple("Empty", ""), collections.namedtuple("Pair", "a b")

    def build(n):
        return {
            "chain": (np.full(2, n), empty(), (pair(n, n),)),
            "log": {"seen": collections.defaultdict(list, {n: [n]})},
            "labels": np.array(["x" * n, "y"]),
        }

    loadstone.save(build(3), path)
    state = build(1)
    loadstone.restore(state, path)
    assert type(state["chain"][1]) is empty and state["chain"][2][0].b == 3
    assert state["log"]["seen"] == {3: [3]} and state["log"]["seen"]["new"] == []
    assert state["labels"].tolist() == ["xxx", "y"]


def test_two_values_of_one_name_do_not_both_get_the_first(path):
    loadstone.save({1: 5, "1": 6}, path)
    with pytest.raises(MismatchError, match="two values have this name"):
        loadstone.restore({1: 0, "1": 0}, path)


def test_a_tie_is_contradicted_between_equal_ends():
    source = {"0.weight": torch.zeros(512, 256), "1.weight": torch.zeros(512, 256)}
    source["1.weight"][8:-8] = 1
    with pytest.raises(MismatchError, match="are one tensor here, but differ"):
        loadstone.restore(_tied(), source)


def test_state_dict_knows_a_parameter_from_its_module():
    model = _tied()
    state = {"model": model, "average": types.SimpleNamespace(of=list(model.parameters()))}
    assert list(loadstone.state_dict(state)) == ["model.0.weight", "model.1.weight"]


def test_save_tells_of_attributes_that_it_leaves_out(path):
    layer = Layer(1)
    layer.home, layer.parts = object(), [np.ones(1), object()]
    notes = loadstone.save({"layer": layer}, path).notes
    assert any(note.endswith("left out: 'layer.home', 'layer.parts.1'.") for note in notes)


def test_a_tree_too_deep_for_python_is_past_a_limit(path):
    tree = []
    for _ in range(5000):
        tree = [tree]
    with pytest.raises(loadstone.LimitError, match="depth"):
        loadstone.save(tree, path)
