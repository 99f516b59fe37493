"""concatenate, stack and apply, against NumPy."""

import pickle
import random
import runpy
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support import CountingFile, assert_same, torch_bytes

import loadstone

EXAMPLE = Path(__file__).parents[1] / "examples" / "average_checkpoints.py"


def lazy(*arrays):
    data = torch_bytes([torch.from_numpy(np.array(array)) for array in arrays])
    return list(loadstone.open(data).values())


@pytest.mark.parametrize("seed", range(25))
def test_random_joins_match_numpy(seed, any_pieces):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
    axis = rng.randrange(-len(shape), len(shape))
    arrays = []
    for _ in range(rng.randint(1, 4)):
        shape[axis] = rng.randint(0, 4)
        arrays.append(values.random(shape, np.float32))
    ours, theirs = loadstone.concatenate(lazy(*arrays), axis), np.concatenate(arrays, axis)
    assert_same(ours.read(), theirs)
    axis = rng.randint(-theirs.ndim - 1, theirs.ndim)
    ours, theirs = loadstone.stack([ours, ours[::-1]], axis), np.stack([theirs, theirs[::-1]], axis)
    ours, theirs = loadstone.concatenate([ours, ours], -1), np.concatenate([theirs, theirs], -1)
    index = tuple(slice(rng.randint(0, 1), None, rng.choice([1, 2, -1])) for _ in theirs.shape)
    ours = loadstone.apply(np.subtract, ours, ours[..., :1]) if theirs.size else ours
    theirs = theirs - theirs[..., :1]
    assert_same(pickle.loads(pickle.dumps(ours))[index].T.read(), theirs[index].T)


def test_scalars_stack_and_apply():
    a, b = lazy(np.float32(1), np.float32(2))
    assert_same(loadstone.stack([a, b]).read(), np.float32([1, 2]))
    assert_same(loadstone.apply(lambda x, y: x + y, a, b).read(), np.float32(3))


def test_a_tensor_can_grow_in_a_loop():
    (grown,) = (one,) = lazy(np.arange(2))
    for _ in range(200):
        grown = loadstone.concatenate([grown, one])
    assert_same(pickle.loads(pickle.dumps(grown)).read(), np.tile(np.arange(2), 201))


def test_only_the_wanted_part_is_read(tmp_path):
    loadstone.save({k: np.ones((256, 256), np.float32) for k in "ab"}, tmp_path / "x.safetensors")
    with CountingFile(tmp_path / "x.safetensors") as file, loadstone.open(file) as checkpoint:
        before = file.bytes_read
        result = loadstone.apply(np.negative, loadstone.concatenate(checkpoint.values()))
        assert file.bytes_read == before
        assert_same(result[255:257].read(), -np.ones((2, 256), np.float32))
        assert file.bytes_read - before == 2 * 256 * 4


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda a: loadstone.concatenate([a, a.T]), r"\(2, 3\) and \(3, 2\)"),
        (lambda a: loadstone.concatenate([a, a[0]], 1), r"\(2, 3\) and \(3,\)"),
        (lambda a: loadstone.concatenate([a, a.astype("half")]), "float64 and float16"),
        (lambda a: loadstone.concatenate([a, a], 2), "axis 2"),
        (lambda a: loadstone.concatenate([]), "no tensor"),
        (lambda a: loadstone.stack([a, a[:1]]), "cannot stack"),
        (lambda a: loadstone.apply(np.add, a, a.T), "do not broadcast"),
        (lambda a: loadstone.apply(np.sum, a), "one value for each"),
        (lambda a: loadstone.apply(np.transpose, a).read(), "one value for each"),
        (lambda a: loadstone.apply(lambda x: x.astype(object), a), "return numbers"),
        (lambda a: loadstone.apply(lambda x: x if x.any() else x > 0, a).read(), "and then"),
    ],
)
def test_misfits_are_told(combine, message):
    with pytest.raises(loadstone.LoadstoneError, match=message) as caught:
        combine(*lazy(np.ones((2, 3))))
    assert isinstance(caught.value, ValueError)


def test_apply_sees_real_dtypes_and_sets_its_own():
    array = np.float32([1.5, -2, 3]).astype(ml_dtypes.bfloat16)
    assert_same(loadstone.apply(lambda x: x + x, array).read(), array + array)
    assert_same(loadstone.apply(lambda x: x > 0, array).read(), array > 0)


def test_a_function_that_works_in_place_spares_its_inputs():
    array = np.arange(4.0)
    assert_same(loadstone.apply(lambda x: np.add(x, 1, out=x), array).read(), np.arange(4.0) + 1)
    assert_same(array, np.arange(4.0))


def test_a_floating_point_fault_is_a_warning_with_the_name(tmp_path):
    result = loadstone.apply(lambda x: x * x, np.float16([1, 60000]))
    with pytest.warns(UserWarning, match="'big'.*overflow"):
        loadstone.save({"big": result}, tmp_path / "x.safetensors")


def test_ties_survive_a_comprehension_and_none_are_invented(tmp_path):
    (w,) = lazy(np.ones(3))
    same = {name: loadstone.apply(lambda x: x * 2, w) for name in "ab"}
    assert loadstone.save(same, tmp_path / "x.safetensors").tied == {"b": "a"}

    def scale(factor):
        return lambda x: x * factor

    different = {f"d{n}": loadstone.apply(lambda x, n=n: x * n, w) for n in (2, 3)}
    different |= {f"c{n}": loadstone.apply(scale(n), w) for n in (2, 3)}
    assert loadstone.save(different, tmp_path / "x.safetensors").tied == {}


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["average", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_averages(tmp_path, monkeypatch):
    torch.manual_seed(0)
    states, paths = [], [tmp_path / f"{n}.pt" for n in range(3)]
    for step, path in enumerate(paths):
        shared = torch.randn(5, 4).bfloat16()
        states.append({"in": shared, "out": shared, "b": torch.randn(4), "n": torch.tensor(step)})
        torch.save({"model": states[-1], "epoch": step}, path)
    target = tmp_path / "mean.safetensors"
    run_example(monkeypatch, *paths, "--select", "model", "-o", target)
    with loadstone.open(target) as result:
        assert result.tied == [["in", "out"]]
        assert result["n"].read() == 2
        for name in ("in", "b"):
            mean = sum(state[name].double() for state in states) / 3
            assert_same(result[name].read(), mean.to(states[0][name].dtype))
    torch.save({"model": {**states[0], "b": torch.zeros(1)}}, paths[0])
    with pytest.raises(SystemExit, match=r"differ.*\['b'\]"):
        run_example(monkeypatch, *paths, "--select", "model", "-o", target)


def test_the_example_needs_less_memory_than_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone._engine.sweep.PIECE", 1 << 18)
    monkeypatch.setattr("loadstone._engine.sweep.BUDGET", 1 << 20)
    paths, size = [tmp_path / f"{n}.safetensors" for n in (1, 3)], 1 << 21
    for path in paths:
        loadstone.save({"w": np.full(size, int(path.stem), np.float32)}, path)
    tracemalloc.start()
    try:
        run_example(monkeypatch, *paths, "-o", tmp_path / "mean")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * size / 2
    assert_same(loadstone.load(tmp_path / "mean")["w"], np.full(size, 2, np.float32))
