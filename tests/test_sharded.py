"""Every rank of a real job saves, and any number of ranks restores."""

import json
import os
import random
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from jobs import launch
from remote_support import server
from s3_server import moto, s3
from support import assert_same
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import loadstone
from loadstone._saving.sharded.processors import share_out
from loadstone._storage.descriptors import Descriptor

__all__ = ["moto", "s3", "server"]


def build(seed, layout=None):
    torch.manual_seed(seed)
    layers = [nn.Linear(12, 24), nn.Linear(24, 12), nn.Dropout(0.3), nn.Linear(12, 1)]
    model = nn.Sequential(*layers, nn.Linear(1, 1), nn.Linear(1, 1))
    model[5].weight = model[4].weight  # of which most ranks hold nothing
    size = dist.get_world_size() if layout else 1
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif layout:
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "fsdp and tp":
            parallelize_module(
                model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
            )
        fully_shard(model, mesh=mesh["outer"] if layout == "fsdp and tp" else mesh)
    rank = dist.get_rank() if layout else 0
    # The ranks of a tensor-parallel group must see the same data.
    torch.manual_seed(100 * seed + (rank // 2 if layout == "fsdp and tp" else rank))
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), 0.05),
        "random": torch.default_generator,
        "loader": {"seen": 0, "order": random.Random(100 * seed + rank)},
    }


def train(state, steps):
    losses = []
    for _ in range(steps):
        state["loader"]["seen"] += state["loader"]["order"].randrange(100)
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(4, 12)).square().mean()
        loss.backward()
        state["optimizer"].step()
        losses.append((loss.item(), state["loader"]["seen"]))
    return losses


def whole(state):
    tensors = loadstone.state_dict({key: state[key] for key in ("model", "optimizer")})
    return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in tensors.items()}


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same(ours[name], theirs[name])


def first_run(rank, run, layout):
    state, checkpointer = build(0, layout), loadstone.Checkpointer(run, keep=2)
    assert checkpointer.restore(state) is None
    for step in (1, 2, 3):
        train(state, 1)
        checkpointer.save(step, state)
    saved = {name: tensor.clone() for name, tensor in whole(state).items()}
    losses = train(state, 3)  # while the step is written
    return saved, losses, checkpointer.steps


def resumed_run(rank, run, layout):
    state = build(1, layout)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert loadstone.Checkpointer(run).restore(state) == 3
    restored = {name: tensor.clone() for name, tensor in whole(state).items()}
    return restored, train(state, 3), [str(w.message) for w in caught if "ranks" in str(w.message)]


@pytest.fixture(scope="module")
def saved_on_four(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return run, launch(4, first_run, run, "fsdp")


def test_a_run_resumes_bit_for_bit(saved_on_four):
    run, first = saved_on_four
    assert len({str(losses) for _, losses, _ in first}) == 4
    for (_, losses, steps), (_, again, told) in zip(
        first, launch(4, resumed_run, run, "fsdp"), strict=True
    ):
        assert (again, steps, told) == (losses, [2, 3], [])
    assert sorted(os.listdir(run)) == ["step-00000002", "step-00000003"]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_step_restores_on_any_number_of_ranks(saved_on_four, size):
    run, first = saved_on_four
    results = launch(size, resumed_run, run, "fsdp")
    for restored, _, told in results:
        assert_equal(restored, first[0][0])
        assert "'loader.seen'" in told[0] and "4 ranks" in told[0]
    seen = [losses[0][1] - first[rank % 4][1][0][1] for rank, (_, losses, _) in enumerate(results)]
    assert not any(seen[:4]) and all(seen[4:])  # a new rank keeps its own generators


def test_a_step_is_one_model_and_ordinary_files(saved_on_four, tmp_path):
    run, ((saved, _, _), *_) = saved_on_four
    with loadstone.open(run) as checkpoint:
        assert_equal({name: checkpoint[name].read() for name in saved}, saved)
        assert checkpoint.tied == [["model.4.weight", "model.5.weight"]]
    assert not loadstone.verify(run).unchecked
    files = sorted((run / "step-00000003").glob("*.safetensors"))
    chunks = [safetensors.torch.load_file(file) for file in files]
    assert [chunk[f"model.0.weight@{6 * n},0"].shape for n, chunk in enumerate(chunks)] == [
        (6, 12)
    ] * 4
    assert ["optimizer.state.0.step@" in chunk for chunk in chunks] == [True, False, False, False]
    assert all("random@0" in chunk for chunk in chunks)
    report = loadstone.convert(run, tmp_path / "hub", select="model", tied="copy")
    build(1)["model"].load_state_dict(safetensors.torch.load_file(report.files[0]))
    assert "rank" not in str(report.notes)
    assert "'random'" in str(loadstone.convert(run, tmp_path / "all.safetensors").notes)
    with pytest.raises(loadstone.MismatchError, match="only one part"):
        loadstone.convert(files[0], tmp_path / "part")


@pytest.mark.parametrize("layout", ["fsdp and tp", "replicated fsdp"])
def test_two_dimensions(tmp_path, layout):
    first = launch(4, first_run, tmp_path, layout)
    again = launch(4, resumed_run, tmp_path, layout)
    assert [losses for _, losses, _ in again] == [losses for _, losses, _ in first]
    state = build(1)
    with pytest.warns(UserWarning, match="4 ranks"):
        loadstone.restore(state, tmp_path)
    assert_equal(whole(state), first[0][0])
    files = list((tmp_path / "step-00000003").glob("*.safetensors"))
    chunks = [item for file in files for item in safetensors.torch.load_file(file).items()]
    assert sum(t.numel() for name, t in chunks if name.startswith("model.0.weight")) == 12 * 24


def test_a_run_in_an_object_store(s3):
    first = launch(2, first_run, "s3://models/run", "fsdp")
    again = launch(2, resumed_run, "s3://models/run", "fsdp")
    assert [losses for _, losses, _ in again] == [losses for _, losses, _ in first]
    assert_equal(launch(3, resumed_run, "s3://models/run", "fsdp")[2][0], first[0][0])
    assert [key[4:17] for key in sorted(s3.keys())] == ["step-00000002"] * 3 + ["step-00000003"] * 3
    assert not s3.uploads() and not [request for request in s3.log if request.copies]


def test_one_process_keeps_its_steps_in_an_object_store(s3):
    checkpointer = loadstone.Checkpointer("s3://models/run/", keep=1, keep_best=1)
    for step, metric in enumerate([3, 1, 2, 4]):
        checkpointer.save(step, {"w": np.full(3, step)}, metric)
    assert checkpointer.steps == [1, 3]
    assert s3.keys() == ["run/step-00000001.safetensors", "run/step-00000003.safetensors"]
    s3.client.put_object(Bucket="models", Key=s3.keys()[1], Body=b"cut")
    state = {"w": np.zeros(3, int)}
    with pytest.warns(UserWarning, match="Step 3 is damaged"):
        assert checkpointer.restore(state) == state["w"][0] == 1


def spread(values):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(values, mesh, [Shard(0)], src_data_rank=None)


def saving_twice(rank, folder):
    for value in (1.0, 2.0):
        state = {"w": spread(torch.full((5, 2), value)), f"stage{rank}": torch.ones(rank + 1)}
        report = loadstone.save(state, folder, metadata={"by": "me"})
    own = list(loadstone.load(folder))
    for target, options in [(folder / "w.safetensors", {}), (folder, {"max_shard_size": 1})]:
        with pytest.raises(ValueError, match="Name a folder"):
            loadstone.save(state, target, **options)
    with pytest.raises(loadstone.LoadstoneError, match="same call on every rank"):
        loadstone.save(state, folder.parent / f"other{rank}")
    (folder.parent / f"node{rank}").mkdir()
    with pytest.raises(loadstone.SourceError, match="all of them share"):
        loadstone.save(state, folder.parent / f"node{rank}" / "same")
    with pytest.raises(loadstone.LoadstoneError, match="do not make one state"):
        loadstone.save({f"w{rank}": state["w"]}, folder)
    stage = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("stages", "own"))["own"]
    clash = distribute_tensor(torch.full((2,), rank), stage, [Shard(0)], src_data_rank=None)
    with pytest.raises(loadstone.LoadstoneError, match="another tensor on each stage"):
        loadstone.save({**state, "clash": clash}, folder)
    with pytest.raises(loadstone.LoadstoneError, match="without pickle"):
        loadstone.save({**state, "odd": object() if rank else None}, folder)
    return report.files, own


def test_save_replaces_a_folder_and_refuses_what_does_not_fit(tmp_path):
    folder = tmp_path / "state"
    loadstone.save({"old": np.ones(1)}, folder)
    (files, own), (same, other) = launch(2, saving_twice, folder)
    assert files == same and (own, other) == (["w", "stage0"], ["w", "stage1"])
    assert sorted(map(str, folder.glob("rank-*"))) == list(files[:2])
    with loadstone.open(folder) as checkpoint:
        assert {name: t.read().sum() for name, t in checkpoint.items()} == {
            "w": 20,
            "stage0": 1,
            "stage1": 2,
        }
        assert checkpoint.metadata == {"by": "me"}


def test_ranks_that_share_processors_share_them_out():
    pools = [("a", 16), ("a", 16), ("pinned", 4), *[("small", 2)] * 3]
    assert share_out(pools) == [8, 8, None, 1, 1, 1]


def writing_threads(rank, folder):
    state = {f"w{n}": spread(torch.ones(1 << 20)) for n in range(16)}
    threads, write = set(), Descriptor.write

    def noting(*arguments):
        threads.add(threading.current_thread())
        write(*arguments)

    with (
        mock.patch.object(Descriptor, "write", noting),
        mock.patch("loadstone._saving.sharded.processors.processors", lambda: 2),
    ):
        loadstone.save(state, folder)
    return len(threads)


def test_two_ranks_on_two_processors_write_with_a_thread_each(tmp_path):
    assert launch(2, writing_threads, tmp_path) == [1, 1]
    assert all(values.sum() == 1 << 20 for values in loadstone.load(tmp_path).values())


def drifted(rank, folder):
    """Each rank is a mesh of its own, as each pair would be in a larger job."""
    mesh = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("copies", "own"))["own"]
    state = {
        name: distribute_tensor(torch.full((3,), value), mesh, [Shard(0)], src_data_rank=None)
        for name, value in [("same", 5.0), ("apart", rank + 1.0)]
    }
    loadstone.save(state, folder)
    loadstone.restore(state, {name: torch.zeros(3) for name in state})
    loadstone.restore(state, folder)
    return state["same"].to_local()[0].item(), state["apart"].to_local()[0].item()


def test_copies_in_other_meshes_are_written_once_unless_they_differ(tmp_path):
    assert launch(2, drifted, tmp_path) == [(5, 1), (5, 2)]
    files = sorted(tmp_path.glob("rank-*"))
    assert [sorted(safetensors.torch.load_file(file)) for file in files] == [
        ["apart@0", "same@0"],
        ["apart@0"],
    ]
    assert loadstone.load(tmp_path)["apart"].tolist() == [1, 1, 1]


def unsharded_run(rank, run, savers):
    state = {"w": torch.arange(1000.0), "random": random.Random(rank)}
    checkpointer = loadstone.Checkpointer(run)
    dist.barrier()
    for step in (1, 2) if rank in savers else ():
        checkpointer.save(step, state)
    checkpointer.wait()
    dist.barrier()
    state["random"].seed(7)
    checkpointer.restore(state)
    return state["random"].random()


@pytest.mark.parametrize("savers", [(0, 1), (0,)], ids=["every rank", "rank 0"])
def test_a_state_with_no_sharded_tensor(tmp_path, savers):
    drawn = launch(2, unsharded_run, tmp_path, savers)
    assert drawn == [random.Random(rank * (rank in savers)).random() for rank in range(2)]
    files = [file for file in tmp_path.rglob("*.safetensors") if "00000002" in str(file)]
    assert sum(len(safetensors.torch.load_file(file)) for file in files) == 1


def jax_state(seed):
    import jax
    import optax
    from jax.sharding import NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 2), ("x", "y"))
    random = np.random.default_rng(seed)

    def placed(shape, *axes):
        values = random.normal(size=shape).astype("f4")
        return jax.make_array_from_callback(
            shape, NamedSharding(mesh, P(*axes)), values.__getitem__
        )

    params = {"a": placed((12, 6), "x", "y"), "b": placed((6, 6), None, "x"), "c": placed((6,))}
    everywhere = NamedSharding(mesh, P())
    adam = optax.adamw(0.1)
    slots = adam.init(params)
    count = jax.jit(lambda: jax.numpy.zeros((), "i4"), out_shardings=everywhere)()
    key = jax.jit(lambda: jax.random.key(seed), out_shardings=everywhere)()

    def step(params, slots, key):
        key, own = jax.random.split(key)
        inputs = jax.random.normal(own, (4, 12))
        loss, slopes = jax.value_and_grad(
            lambda p: ((inputs @ p["a"] @ p["b"] + p["c"]) ** 2).mean()
        )(params)
        updates, slots = adam.update(slopes, slots, params)
        return (optax.apply_updates(params, updates), slots, key), loss

    carried = params, (slots[0]._replace(count=count), *slots[1:]), key
    shardings = jax.tree.map(lambda array: array.sharding, carried)
    state = {"carried": carried, "loader": np.random.default_rng([seed, jax.process_index()])}
    return state, jax.jit(step, out_shardings=(shardings, everywhere))


def jax_run(rank, run, is_first):
    from jax.experimental.multihost_utils import process_allgather

    state, step = jax_state(0 if is_first else 1)
    checkpointer, losses = loadstone.Checkpointer(run), []
    if is_first:
        state["carried"], _ = step(*state["carried"])
        checkpointer.save(1, state)
    else:
        with warnings.catch_warnings(action="ignore"):
            assert checkpointer.restore(state) == 1
    params = process_allgather(state["carried"][0], tiled=True)
    for _ in range(3):
        state["carried"], loss = step(*state["carried"])
        losses.append((float(loss), state["loader"].random()))
    checkpointer.wait()
    return params, losses


@pytest.mark.parametrize("where", ["disk", pytest.param("s3://models/run", marks=pytest.mark.slow)])
def test_a_jax_job_of_two_processes(tmp_path, request, where):
    run = tmp_path if where == "disk" else request.getfixturevalue("s3") and where
    first = launch(2, jax_run, run, True, runtime="jax")
    again = launch(2, jax_run, run, False, runtime="jax")
    assert [losses for _, losses in again] == [losses for _, losses in first]
    assert_equal(loadstone.load(run)["carried"][0], first[0][0])
    for size in (1, 3) if where != "disk" else ():
        assert_equal(launch(size, jax_run, run, False, runtime="jax")[0][0], first[0][0])


def reading(rank, run):
    from loadstone._storage.descriptors import Descriptor

    counts, read_into = [], Descriptor.read_into
    Descriptor.read_into = lambda *call: counts.append(len(call[2])) or read_into(*call)
    state = {"w": spread(torch.zeros(4096, 256))}
    with warnings.catch_warnings(action="ignore"):
        step = loadstone.Checkpointer(run).restore(state)
    counts.clear()
    try:
        loadstone.restore({"w": spread(torch.zeros(4096, 256))}, run)
    except loadstone.DamagedError:
        counts = [0]
    return step, state["w"].to_local().unique().tolist(), sum(counts) / (4 << 20)


def two_steps(rank, run):
    checkpointer = loadstone.Checkpointer(run)
    for step in (1, 2):
        checkpointer.save(step, {"w": spread(torch.full((4096, 256), float(step)))})
    checkpointer.wait()


def test_a_rank_checks_its_own_part_and_all_pass_over_damage(tmp_path):
    launch(2, two_steps, tmp_path)
    _, last = sorted((tmp_path / "step-00000002").glob("rank-*"))
    data = bytearray(last.read_bytes())
    data[-5] ^= 1
    last.write_bytes(data)
    results = launch(3, reading, tmp_path)
    assert [result[:2] for result in results] == [(1, [1.0])] * 3
    assert [0.33 < share < 0.4 for _, _, share in results] == [True, True, False]
    assert not results[2][2]


def test_a_set_with_a_hole_or_from_a_later_release(saved_on_four, tmp_path):
    source = saved_on_four[0] / "step-00000003"
    files = sorted(source.iterdir())

    def copy(name, changes):
        folder = tmp_path / name / source.name
        folder.mkdir(parents=True)
        for file in files:
            if (data := changes.get(file, file.read_bytes())) is not None:
                (folder / file.name).write_bytes(data)
        return folder.parent

    index = json.loads(files[0].read_text())
    for number, (changes, error, message) in enumerate(
        [
            ({files[0]: None}, loadstone.DamagedError, "no loadstone.json"),
            ({files[2]: None}, loadstone.DamagedError, "rank-00001"),
            ({files[2]: files[3].read_bytes()}, loadstone.DamagedError, "not the file of rank 1"),
            ({files[0]: json.dumps(index | {"ranks": 3}).encode()}, loadstone.DamagedError, "sum"),
            (
                {files[0]: json.dumps(index | {"version": 3}).encode()},
                loadstone.FormatError,
                "newer",
            ),
        ]
    ):
        run = copy(str(number), changes)
        with pytest.raises(error, match=message):
            loadstone.open(run)
        with warnings.catch_warnings(action="ignore"), pytest.raises(error, match=message):
            loadstone.Checkpointer(run).restore(build(0))
