"""The lazy operators and reductions, against NumPy."""

import operator
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import CountingFile, assert_same
from threadpoolctl import threadpool_info, threadpool_limits

import loadstone

BF16 = ml_dtypes.bfloat16
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
DTYPES = ["bool", "uint8", "int16", "int64", "float16", BF16, "float32", "float64", "complex64"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(floating-point fault|encountered|overflow)")


@pytest.fixture
def stored(tmp_path):
    """Arrays as the lazy tensors of a file."""
    opened = []

    def store(*arrays):
        path = tmp_path / f"{len(opened)}.safetensors"
        loadstone.save({str(n): np.array(array) for n, array in enumerate(arrays)}, path)
        opened.append(loadstone.open(path))
        return [opened[-1][str(n)] for n in range(len(arrays))]

    yield store
    for checkpoint in opened:
        checkpoint.close()


def values(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).uniform(1, 9, shape)).astype(dtype)


def wide(array):
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_follow_numpys_dtypes_and_broadcasting(stored, dtype):
    arrays = [values((3, 1, 4), dtype), *(values((2, 4), other, 1) for other in DTYPES)]
    left, *rights = stored(*arrays)
    numbers = [3, 0.1, True, np.float32(1.5), np.int64(2), np.array(2.5), [1, 2, 3, 4]]
    others = [*zip(rights, arrays[1:], strict=True), *((x, x) for x in [*numbers, arrays[7]])]
    for function in OPERATORS:
        for lazy, plain in others:
            for flip in (slice(None), slice(None, None, -1)):
                try:
                    expected = function(*(arrays[0], plain)[flip])
                except TypeError:
                    with pytest.raises(TypeError):
                        function(*(left, lazy)[flip])
                    continue
                if wide(expected) is not expected:
                    pair = [np.asarray(x).astype(np.float32) for x in (arrays[0], plain)]
                    expected = function(*pair[flip]).astype(expected.dtype)
                result = function(*(left, lazy)[flip])
                assert isinstance(result, loadstone.Tensor)
                assert_same(result.read(), expected)


def expression(rng, leaves, steps):
    pool = list(leaves)
    for _ in range(steps):
        a, b, number = rng.choice(pool[-3:]), rng.choice(pool), rng.choice([2, 0.5, 0.3, -3])
        function = rng.choice(OPERATORS[:3])
        pool.append(
            rng.choice(
                [
                    lambda: function(a, b),  # noqa: B023
                    lambda: (a + b) / number,  # noqa: B023
                    lambda: (number * a - b * 0.7) * 0.25,  # noqa: B023
                    lambda: abs(-a) / (abs(b) + 1),  # noqa: B023
                    lambda: function(a.T, b[::-1]),  # noqa: B023
                    lambda: function(a.reshape(-1)[7:14], b),  # noqa: B023
                ]
            )()
        )
    return pool[-1]


@pytest.mark.parametrize("dtype", [BF16, "float16", "float32"])
def test_an_expression_is_worked_in_float32_and_rounded_once(stored, any_pieces, dtype):
    arrays = [(values((7, 7), seed=seed) / 8).astype(dtype) for seed in range(3)]
    tensors = stored(*arrays)
    for seed in range(24):
        steps = 1 + seed % 8
        expected = expression(random.Random(seed), map(wide, arrays), steps).astype(dtype)
        result = expression(random.Random(seed), tensors, steps)
        assert_same(result.read(), expected)
        assert_same(pickle.loads(pickle.dumps(result))[1::2, 3].read(), expected[1::2, 3].copy())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("held", [True, False])
def test_reductions_match_numpy(stored, any_pieces, monkeypatch, dtype, held):
    if not held:
        monkeypatch.setattr("loadstone._tensors.reductions._SMALL", 1)
    array = values((3, 18, 2), dtype)
    (tensor,) = stored(array.transpose(2, 0, 1))
    tensor = tensor.transpose(1, 2, 0)
    for kind in ("sum", "mean", "min", "max", "norm"):
        for axis, keepdims in [(None, False), (0, True), (-2, False), ((0, 2), True), ((), False)]:
            if kind == "norm":
                dtype = np.abs(array).dtype if array.dtype.kind not in "biu" else np.float64
                squares = np.abs(array.astype(complex)) ** 2
                expected = np.sqrt(squares.sum(axis, keepdims=keepdims))
            else:
                dtype = getattr(array, kind)(axis).dtype
                exact = array.astype(complex if array.dtype.kind == "c" else float)
                expected = getattr(exact, kind)(axis, keepdims=keepdims)
            result = getattr(tensor, kind)(axis=axis, keepdims=keepdims).read()
            assert (result.dtype, result.shape) == (dtype, expected.shape)
            np.testing.assert_allclose(wide(result), wide(np.asarray(expected).astype(dtype)), 1e-6)


def test_reductions_of_nothing_of_one_value_and_of_nan(stored):
    empty, one, nan = stored(np.ones((0, 3), "float32"), BF16(2), np.float32([1, np.nan]))
    assert_same(empty.sum(axis=0).read(), np.zeros(3, "float32"))
    assert empty.max(axis=1).read().shape == (0,)
    assert np.isnan([float(empty.mean()), float(nan.min()), float(nan.max())]).all()
    assert (float(one.norm()), int(-one * one), bool((one - one).max())) == (2, -4, False)
    for mistake in (empty.min, lambda: nan.sum(1), lambda: nan.sum((0, -1)), lambda: nan + empty):
        with pytest.raises(loadstone.MismatchError) as caught:
            mistake()
        assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 3), (3, 4)),
        ((3,), (3, 4)),
        ((5, 3), (3,)),
        ((3,), (3,)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((3,), (2, 3, 4)),
        ((2, 0), (0, 3)),
        ((2, 600), (600, 3)),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", BF16, "float64"])
def test_matrix_products_match_numpy(stored, left, right, dtype):
    a, b = values(left, "int8").astype(dtype), values(right, "int8", 1).astype(dtype)
    x, y = stored(a, b)
    expected = np.asarray(wide(a) @ wide(b)).astype(dtype)  # whole numbers, so any order is exact
    for result in (x @ y, a @ y, x @ b):
        assert_same(result.read(), expected)


def test_shapes_that_are_not_matrices_of_a_product_are_refused(stored):
    (a,) = stored(values((2, 3)))
    with pytest.raises(loadstone.MismatchError, match="3 is not 2"):
        a @ a
    with pytest.raises(loadstone.MismatchError, match="at least one axis"):
        a @ 2
    with pytest.raises(TypeError):
        a + "1"


@pytest.mark.parametrize("inner", [16, 700])
def test_bytes_follow_neither_the_threads_nor_the_slice(stored, monkeypatch, inner):
    monkeypatch.setattr("loadstone._engine.sweep.PIECE", 1 << 21)
    monkeypatch.setattr("loadstone._engine.schedule.PIECE", 1 << 20)
    arrays = values((300, inner), "float64"), values((inner, 530), "float64")
    a, b = stored(*arrays)

    def result():
        product = a @ b
        return product / product.norm(axis=0) - product.mean()

    found = []
    for threads in (1, 3):
        monkeypatch.setattr("loadstone._engine.sweep.local_threads", lambda n=threads: n)
        with threadpool_limits(threads):
            before = threadpool_info()
            found.append(result().read())
            assert threadpool_info() == before
    assert_same(*found)
    assert_same(result()[290:3:-7, 511:].read(), found[0][290:3:-7, 511:].copy())
    plain = arrays[0] @ arrays[1]
    np.testing.assert_allclose(found[0], plain / np.linalg.norm(plain, axis=0) - plain.mean())


@pytest.mark.parametrize("held", [True, False])
def test_a_reduction_is_computed_once(tmp_path, tiny_pieces, monkeypatch, held):
    if not held:
        monkeypatch.setattr("loadstone._tensors.reductions._SMALL", 1)
        monkeypatch.setattr("loadstone._engine.passes.HELD", 1)
    array = values((16, 64))
    loadstone.save({"w": array}, tmp_path / "w.safetensors")
    with CountingFile(tmp_path / "w.safetensors") as file, loadstone.open(file) as checkpoint:
        w, before = checkpoint["w"], file.bytes_read
        result = (w / w.norm(axis=0, keepdims=True)).read()
        assert file.bytes_read - before == 2 * array.nbytes
    np.testing.assert_allclose(result, array / np.linalg.norm(array, axis=0), 1e-6)


def test_shards_on_an_executor_share_a_pass(tmp_path):
    loadstone.save({"a": values(999), "b": values(999, seed=1)}, tmp_path / "w.safetensors")
    with CountingFile(tmp_path / "w.safetensors") as file, loadstone.open(file) as checkpoint:
        a, b, before = checkpoint["a"], checkpoint["b"], file.bytes_read
        norm = (a - a.mean()).norm()
        with ThreadPoolExecutor(2) as pool:
            state = {"a": a / norm, "b": b / norm}
            loadstone.convert(state, tmp_path / "out", max_shard_size=a.nbytes, executor=pool)
        assert file.bytes_read - before == 4 * a.nbytes
    expected = values(999, seed=1) / (values(999).std() * 999**0.5)
    np.testing.assert_allclose(loadstone.load(tmp_path / "out")["b"], expected, 1e-6)


def test_a_reduction_follows_an_edit(tmp_path):
    with loadstone.raw(tmp_path / "x", (4,), "float32", "w+") as tensor:
        total = tensor.sum()
        tensor[:] = 2
        assert float(total) == 8
        tensor /= total
        assert (float(total), tensor.read().tolist()) == (1, [0.25] * 4)


def test_an_array_counts_as_it_was_when_it_was_used(stored):
    (total,) = stored(np.zeros(3))
    buffer = np.empty(3)
    for step in range(4):
        buffer[:] = step
        total = total + buffer
    assert total.read().tolist() == [6, 6, 6]


def test_in_place_operators_never_pretend_to_write(stored):
    (w,) = stored(np.ones(3, "float32"))
    for total in (w * 1, w.astype("float64")):
        total += w
        total /= 4
        assert total.read().tolist() == [0.5] * 3
        with pytest.raises(loadstone.LoadstoneError, match="not open for writing"):
            total[:2] += 1
    with pytest.raises(loadstone.LoadstoneError, match=r"t = t \+ x"):
        w += 1


def test_numpys_own_calls_still_give_arrays(stored):
    array = values((2, 3))
    (w,) = stored(array)
    assert (np.sum(w), np.max(w), np.mean(w)) == (array.sum(), array.max(), array.mean())
    assert_same(np.exp(w), np.exp(array))
    total = alias = np.zeros((2, 3), "float32")
    total += w
    assert_same(alias, array)


def test_faults_warn_with_the_name(stored, tmp_path):
    (w,) = stored(np.float16([0, 60000]))
    with pytest.warns(UserWarning, match="'big'.*overflow"):
        loadstone.save({"big": w + w}, tmp_path / "x.safetensors")
    with pytest.warns(UserWarning, match="'odd'.*invalid"):
        loadstone.save({"odd": w / w}, tmp_path / "x.safetensors")


def test_equal_expressions_stay_tied(stored, tmp_path):
    (w,) = stored(values(3, BF16))
    state = {
        "a": w / w.norm() * 2,
        "b": w / w.norm() * 2,
        "c": w / w.norm() * 3,
        "d": w / w.max() * 2,
    }
    assert loadstone.save(state, tmp_path / "x.safetensors").tied == {"b": "a"}


def test_memory_is_less_than_a_tensor(stored, tmp_path, monkeypatch):
    for module in ("sweep", "schedule"):
        monkeypatch.setattr(f"loadstone._engine.{module}.PIECE", 1 << 18)
    monkeypatch.setattr("loadstone._engine.sweep.BUDGET", 1 << 19)
    monkeypatch.setattr("loadstone._engine.sweep.local_threads", lambda: 2)
    (w,) = stored(values((1024, 1024)))
    state = {"unit": w / w.norm(axis=1, keepdims=True), "mean": loadstone.stack([w, -w]).mean(0)}
    tracemalloc.start()
    try:
        loadstone.save(state, tmp_path / "x.safetensors")
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 2
    finally:
        tracemalloc.stop()
    assert not loadstone.load(tmp_path / "x.safetensors")["mean"].any()
