"""`apply` gives NumPy's answer on the whole tensor, or refuses."""

import functools
import itertools
import pickle
import types

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import loadstone

RNG = np.random.default_rng(0)
ARRAYS = {
    "varied": RNG.standard_normal((12, 40)).astype("float32"),
    "steps": np.repeat(np.arange(1, 4, dtype="float32"), 160).reshape(3, 160),
}
SCALE = 1


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("loadstone._engine.sweep.PIECE", 2240)
    monkeypatch.setattr("loadstone._engine.sweep._SMALL", 16)


def masked(x):
    x[x < 0] = 0
    return x


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        lambda x: x - np.asarray(x).mean(),
        lambda x: x / np.linalg.norm(x, axis=0, keepdims=True),
        lambda x: np.minimum(x, np.percentile(x, 99).astype(x.dtype)),
        lambda x: x if x.max() < 2.5 else x / 2,
        lambda x: np.cumsum(x, axis=0),
        lambda x: np.sort(x, axis=1),
        lambda x: x[::-1],
        lambda x: np.roll(x, 1),
        np.triu,
        lambda x: x + np.arange(x.shape[0], dtype=x.dtype)[:, None],
        lambda x: x / x.size,
        lambda x: x / len(x),
        lambda x: x * 2 if x.size > 400 else x,
        lambda x: x * 2 if x.shape in [(12, 40), (3, 160)] else x,
    ],
)
def test_what_is_not_elementwise_is_right_or_refused(small_pieces, array, function):
    with np.errstate(all="ignore"):
        expected = function(array)
    for index in (..., (slice(1, 2), slice(5, 6))):
        try:
            result = loadstone.apply(function, array)[index].read()
        except loadstone.MismatchError as error:
            message = str(error)
        else:
            assert_same(result, expected[index].copy())
            continue
        assert "not elementwise" in message


def test_a_tensor_of_one_piece_gets_the_answer_for_the_whole():
    array = ARRAYS["varied"]
    assert_same(loadstone.apply(lambda x: x - x.mean(), array).read(), array - array.mean())


def test_state_is_refused(small_pieces):
    counter, rng = itertools.count(), np.random.default_rng(0)
    for function in (
        lambda x: x + next(counter),
        lambda x: x * next(counter),
        lambda x: x + rng.normal(size=x.shape),
        lambda x: x * (rng.random(x.shape) < 0.5),
    ):
        with pytest.raises(loadstone.MismatchError, match="not elementwise"):
            loadstone.apply(function, ARRAYS["varied"]).read()


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "int32"])
@pytest.mark.parametrize(
    "function",
    [
        masked,
        np.tanh,
        lambda x: np.exp(x / 8) - 1,
        lambda x: np.where(abs(x) < 1, np.zeros(x.shape, x.dtype), x),
        lambda x: np.mean([x, x * 2], axis=0),
        lambda x: x.ravel().clip(-1, 1).reshape(x.shape),
        lambda x: np.arange(20.0)[x.astype(int) + 10],
        lambda x: x.astype("complex64") * 1j,
        np.vectorize(lambda v: max(float(v), 0.5)),
    ],
)
def test_what_is_elementwise_is_not_refused(small_pieces, dtype, function):
    array = (ARRAYS["varied"] * 2).astype(dtype)
    assert_same(loadstone.apply(function, array).read(), function(array.copy()))


def test_loop_variables_keep_their_values(tmp_path):
    ones, state = np.ones(3), {}

    def helper(x):
        return x * scale

    for scale in (2, 3):
        globals()["SCALE"] = scale
        state[f"closure{scale}"] = loadstone.apply(lambda x: x * scale, ones)  # noqa: B023
        state[f"global{scale}"] = loadstone.apply(lambda x: x * SCALE, ones)
        state[f"helper{scale}"] = loadstone.apply(lambda x: helper(x) + 0, ones)
        state[f"partial{scale}"] = loadstone.apply(functools.partial(helper), ones)
    loadstone.save(state, tmp_path / "x.safetensors")
    for name, array in loadstone.load(tmp_path / "x.safetensors").items():
        assert array.tolist() == [int(name[-1])] * 3


class Pruner:
    def __init__(self):
        self.least = 0.1

    def __call__(self, x):
        return np.where(abs(x) < self.least, 0, x)


def test_a_setting_that_is_changed_afterwards_is_refused():
    table, array, space, pruner = {"s": 2}, np.float32([2]), types.SimpleNamespace(s=2), Pruner()
    functions = [lambda x: x * table["s"], lambda x: x * array, lambda x: x * space.s, pruner]
    results = [loadstone.apply(function, ARRAYS["varied"]) for function in functions]
    table["other"] = 0
    assert_same(results[0].read(), ARRAYS["varied"] * 2)
    table["s"] = array[0] = space.s = 3
    pruner.least = 0.2
    for result in results:
        with pytest.raises(loadstone.MismatchError, match="has changed since"):
            result.read()
    assert_same(pickle.loads(pickle.dumps(results[-1])).read(), Pruner()(ARRAYS["varied"]))


def test_a_modules_function_needs_no_cloudpickle():
    result = pickle.loads(pickle.dumps(loadstone.apply(masked, np.float32([-1, 2]))))
    assert result.read().tolist() == [0, 2]
