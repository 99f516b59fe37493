"""Ordinary training state, saved and restored."""

import collections
import dataclasses
import datetime as dt
import enum
import os
import random
import subprocess
import sys
import types
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from support import assert_same, torch_bytes

import loadstone
from loadstone import MismatchError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


class Phase(enum.Enum):
    WARM = 1
    TRAIN = "train"
    DONE = (1, 2)


class Flags(enum.IntFlag):
    A = 1
    B = 2


def test_paths_enums_and_dates(path):
    @dataclasses.dataclass
    class Settings:
        phase: Phase
        data: Path

    def build(n):
        phase = list(Phase)[n]
        return {
            "phases": [phase] * (n + 1),
            "seen": {phase},
            "counts": {phase: n},
            "flags": Flags(n + 1),
            "settings": Settings(phase, Path(f"data/{n}")),
            "layer": types.SimpleNamespace(weight=np.full(1, n), home=PurePosixPath(f"/{n}")),
            "started": dt.datetime(2024, 1, n + 1, tzinfo=dt.UTC),
            "spent": dt.timedelta(n),
        }

    loadstone.save(build(2), path)
    state = build(0)
    loadstone.restore(state, path)
    assert repr(state) == repr(build(2))


def test_a_member_that_the_enum_has_lost_changes_nothing():
    state = {"w": np.zeros(1), "phase": Phase.WARM}
    with pytest.raises(MismatchError, match="'phase': 7 is not a valid Phase"):
        loadstone.restore(state, {"w": np.ones(1), "phase": 7})
    assert not state["w"]


def test_formats_with_fewer_types_get_text_and_dicts(tmp_path):
    pair = collections.namedtuple("Pair", "a b")(torch.ones(1), 2)
    loadstone.save({"home": Path("/a"), "pair": pair, "phase": Phase.WARM}, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == {"home": "/a", "pair": {"a": 1, "b": 2}, "phase": 1}


def test_omegaconf(path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf  # noqa: N806

    def build(lr, widths):
        config = OmegaConf.create(
            {"peak": "${lr}", "lr": lr, "net": {"widths": widths}, "key": "???"}
        )
        OmegaConf.set_readonly(config, True)
        OmegaConf.set_struct(config, True)
        return types.SimpleNamespace(config=config, weight=np.ones(1))

    loadstone.save(build(0.5, [4, 8]), path)
    expected = {"peak": 0.5, "lr": 0.5, "net": {"widths": [4, 8]}, "key": "???"}
    assert loadstone.load(path)["config"] == expected
    trainer = build(0.1, [1])
    config = trainer.config
    loadstone.restore(trainer, path)
    assert OmegaConf.to_container(config) == expected | {"peak": "${lr}"}
    assert trainer.config is config and OmegaConf.is_readonly(config)


def test_optax_state_goes_by_its_fields_and_still_by_index(path):
    optax = pytest.importorskip("optax")
    import jax

    adam = optax.chain(optax.clip(1.0), optax.adam(0.1))
    params = {"w": jax.numpy.ones(3, "bfloat16")}
    _, stepped = adam.update({"w": jax.numpy.array([0.1, 0.2, 0.3])}, adam.init(params))

    def by_index(node):
        return tuple(map(by_index, node)) if isinstance(node, tuple) else node

    for saved, name in ((stepped, "opt.1.0.mu.w"), (by_index(stepped), "opt.1.0.1.w")):
        assert name in loadstone.save({"opt": saved}, path).written
        state = {"opt": adam.init(params)}
        loadstone.restore(state, path)
        assert jax.tree.structure(state["opt"]) == jax.tree.structure(stepped)
        for ours, theirs in zip(*map(jax.tree.leaves, (state["opt"], stepped)), strict=True):
            assert_same(ours, theirs)


def test_typed_jax_keys(path):
    import jax

    keys = jax.random.split(jax.random.key(7, impl="rbg"), 3)
    loadstone.save({"keys": keys}, path)
    for old in (jax.random.split(jax.random.key(0, impl="rbg"), 3), None):
        state = {"keys": old}
        loadstone.restore(state, path)
        assert (state["keys"] == keys).all()
    with pytest.raises(MismatchError, match="unsafe_rbg key here"):
        loadstone.restore({"keys": jax.random.split(jax.random.key(0, impl="unsafe_rbg"), 3)}, path)


def test_every_kind_of_mesh(tmp_path):
    program = """if True:
        import jax, loadstone, numpy as np
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        values = np.arange(48, dtype="f4").reshape(4, 12)
        auto, explicit = AxisType.Auto, AxisType.Explicit
        for kinds in [(explicit, explicit), (auto, explicit), (auto, auto)]:
            mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=kinds)
            for spec in P(), P(None, "y"), P("y", "x"):
                place = NamedSharding(mesh, spec)
                array = jax.device_put(values, place)
                state = {"w": jax.device_put(values * 0, place)}
                with jax.set_mesh(mesh):
                    loadstone.save({"w": array}, "m.safetensors")
                    loadstone.restore(state, "m.safetensors")
                assert state["w"].sharding == place and (np.asarray(state["w"]) == values).all()
                part = loadstone.open({"w": array})["w"][::-1, 10:1:-4].read()
                assert (part == values[::-1, 10:1:-4]).all()
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | flags, check=True
    )


def test_wrapper_subclasses_are_saved_as_their_parts(path):
    from torch.testing._internal.two_tensor import TwoTensor

    def build(n):
        layer = torch.nn.Module()
        inner = TwoTensor(torch.full((2,), n), torch.full((2,), n + 1))
        layer.weight = torch.nn.Parameter(TwoTensor(inner, torch.full((2,), n + 2)))
        return layer

    assert set(loadstone.save(build(1.0), path).written) == {"weight.a.a", "weight.a.b", "weight.b"}
    sources = [path, torch_bytes(build(1.0).state_dict()), {"weight": torch.full((2,), 9.0)}]
    for source, expected in zip(sources, [[1, 2, 3], [1, 2, 3], [9, 9, 9]], strict=True):
        layer = build(5.0)
        loadstone.restore(layer, source)
        assert [part[0] for part in loadstone.state_dict(layer).values()] == expected


@pytest.mark.parametrize("size", [0, 32])
def test_a_freed_storage_is_neither_read_nor_written(path, size):
    weight = torch.ones(4, 4)
    weight.untyped_storage().resize_(size)
    with pytest.raises(MismatchError, match=r"'w'.*storage was freed"):
        loadstone.save({"w": weight}, path)
    with pytest.raises(MismatchError, match=r"'w'.*storage was freed"):
        loadstone.restore({"w": weight}, {"w": torch.ones(4, 4)})


def test_tensors_on_a_lazy_device_are_not_ties(path):
    backend = pytest.importorskip("torch._lazy.ts_backend")
    backend.init()

    def build(*values):
        return [torch.full((4,), value).to("lazy") for value in values]

    assert not loadstone.save(build(1.0, 2.0), path).tied
    state = build(0.0, 0.0)
    loadstone.restore(state, path)
    assert [tensor.cpu().tolist() for tensor in state] == [[1] * 4, [2] * 4]


@pytest.mark.parametrize(
    "holding", [lambda v: {"v": v}, lambda v: [v], lambda v: types.SimpleNamespace(v=v, n=[v])]
)
@pytest.mark.parametrize("kind", ["jax", "plain"])
def test_an_object_reached_twice_gets_each_places_own_values(path, holding, kind):
    import jax.numpy as jnp

    make = (lambda n: jnp.full(1, n)) if kind == "jax" else int
    one, two, shared = holding(make(1)), holding(make(0)), holding(make(0))
    loadstone.save({"a": one, "b": two, "c": one}, path)
    state = {"a": shared, "b": shared, "c": shared}
    loadstone.restore(state, path)
    assert repr(state) == repr({"a": one, "b": two, "c": one})
    assert state["a"] is state["c"] is shared


@pytest.mark.parametrize("build", [lambda: torch.nn.Linear(2, 2), random.Random])
def test_one_stateful_object_cannot_take_two_states(path, build):
    loadstone.save([build(), build()], path)
    with pytest.raises(MismatchError, match=r"'0' and '1' are one .* here, but differ"):
        loadstone.restore([build()] * 2, path)


@pytest.mark.slow
def test_a_long_log_is_read_back(path):
    log = [((),)] * 460_000
    loadstone.save({"log": log}, path)
    assert loadstone.open(path).tree["log"] == log


def nested(depth, wrap):
    node = 0
    for _ in range(depth):
        node = wrap(node)
    return node


@pytest.mark.parametrize("wrap", [lambda n: [n], lambda n: {"k": n}, lambda n: (n,)])
def test_the_deepest_tree_that_is_written_is_read_back(path, wrap):
    loadstone.save({"t": nested(199, wrap), "w": np.ones(1)}, path)
    state = {"t": nested(199, wrap), "w": np.zeros(1)}
    loadstone.restore(state, path)
    assert state["t"] == nested(199, wrap) and state["w"] == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: nested(201, lambda node: [node]),
        lambda: {nested(230, lambda node: (node,)): 1},
        lambda: {n * (2**61 - 1) for n in range(100)},
        lambda: np.ones((1,) * 33),
        lambda: "[" * 5_000_001,
    ],
    ids=["depth", "depth of a key", "equal hashes", "rank", "brackets"],
)
def test_what_could_not_be_read_back_is_not_written(path, build):
    with pytest.raises((loadstone.LimitError, MismatchError)):
        loadstone.save({"value": [build()]}, path)
    assert not path.exists()
