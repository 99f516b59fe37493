"""Each adapter against its real framework."""

import gc
import os
import pickle
import random
import shutil
import subprocess
import sys
import warnings
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from support import FLOAT8, TORCH_DTYPES, assert_same, needs_clang, to_numpy

import loadstone
from loadstone._dtypes import DTYPES
from loadstone._engine import relay
from loadstone._frameworks import framework_of, get_framework
from loadstone._tensors import handover
from loadstone._tensors.tensor import node_of

os.environ.setdefault("DEV", "CPU" if shutil.which("clang") else "PYTHON")
with warnings.catch_warnings(action="ignore"):
    import paddle
    import tinygrad

NEW = ["jax", "paddle", pytest.param("tinygrad", marks=needs_clang)]
ALL = ["torch", *NEW]
MUTABLE = ["numpy", "torch", *NEW[1:]]
HELD = {
    "torch": TORCH_DTYPES,
    "jax": [name for name in DTYPES if name != "complex32" and "float6_" not in name],
    "paddle": [n for n in TORCH_DTYPES if n not in FLOAT8 or n in ("float8_e4m3fn", "float8_e5m2")],
    "tinygrad": [n for n in TORCH_DTYPES if "complex" not in n and n != "float8_e8m0fnu"],
}
SHAPES = [(3, 5), (), (0, 4), (1,)]


def random_array(shape, name, seed=0):
    dtype = DTYPES[name].numpy
    raw = np.frombuffer(random.Random(seed).randbytes(dtype.itemsize * int(np.prod(shape))), "u1")
    bits = {"bool": 1, "int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    return (raw & (1 << bits.get(name, 8)) - 1).view(dtype).reshape(shape)


def native(array):
    """An array's values, by its framework's own means."""
    if isinstance(array, paddle.Tensor):
        (name,) = (name for name in HELD["paddle"] if getattr(paddle, name) == array.dtype)
        return array.numpy().view(DTYPES[name].numpy)
    if isinstance(array, tinygrad.Tensor):
        name = str(array.dtype).removeprefix("dtypes.")
        if name != "bfloat16" and "fp8" not in name:
            return array.numpy()
        name = {"fp8e4m3": "float8_e4m3fn"}.get(name, name.replace("fp8", "float8_"))
        bits = array.bitcast(f"uint{8 * array.dtype.itemsize}").numpy()
        return bits.view(getattr(ml_dtypes, name))
    return to_numpy(array)


def make(framework, values):
    """An array made by the framework itself."""
    constructors = {"numpy": np.array, "torch": torch.tensor, "jax": jax.numpy.array}
    constructors |= {"paddle": paddle.to_tensor, "tinygrad": tinygrad.Tensor}
    return constructors[framework](values.copy())


def address(array):
    if isinstance(array, jax.Array):
        return array.unsafe_buffer_pointer()
    if isinstance(array, tinygrad.Tensor):
        return array.uop.buffer._buf.va_addr
    return array.data_ptr()


@pytest.fixture
def allocated(monkeypatch):
    """The address of each buffer that is read into, and a weak reference to its memory."""
    seen, read_into = [], handover.read_into

    def spy(tensors, arrays, **options):
        seen.extend((a.ctypes.data, weakref.ref(a if a.base is None else a.base)) for a in arrays)
        read_into(tensors, arrays, **options)

    monkeypatch.setattr(handover, "read_into", spy)
    return seen


@pytest.fixture
def as_accelerator(monkeypatch):
    """Treat a framework's CPU as a device that the host cannot address."""

    def pretend(framework):
        monkeypatch.setattr(relay, "BUFFER", 128)
        if framework == "tinygrad":
            return "PYTHON"
        monkeypatch.setattr(type(get_framework(framework)), "is_host", lambda *_: False)
        return "cpu"

    return pretend


@pytest.mark.parametrize("framework", ALL)
def test_every_dtype_goes_there_and_back(framework):
    arrays = {f"{n}{s}": random_array(s, n) for n in HELD[framework] for s in SHAPES}
    with jax.enable_x64():
        loaded = loadstone.load(arrays, framework)
        back = loadstone.load(loaded)
    for name, expected in arrays.items():
        assert framework_of(loaded[name]).name == framework
        assert_same(native(loaded[name]), expected)
        assert_same(back[name], expected)


@pytest.mark.parametrize("framework", NEW)
def test_transposed_arrays_of_every_dtype_keep_their_bits(framework):
    # Paddle cannot transpose these.
    skipped = ("uint16", "uint32", "uint64") if framework == "paddle" else ()
    arrays = {n: random_array((32, 40), n) for n in HELD[framework] if n not in skipped}
    with jax.enable_x64():
        turned = {name: array.T for name, array in loadstone.load(arrays, framework).items()}
        back = loadstone.load(turned)
    for name, array in arrays.items():
        # JAX transposes at once, and may change a NaN's bits as it does.
        assert_same(back[name], native(turned[name]) if framework == "jax" else array.T)


@pytest.mark.parametrize("framework", NEW)
def test_other_dtypes_are_refused_by_name(framework):
    for name in DTYPES.keys() - HELD[framework]:
        with pytest.raises(loadstone.MismatchError, match=f"'w': {framework} has no {name}"):
            loadstone.load({"w": np.zeros(2, DTYPES[name].numpy)}, framework)


@pytest.mark.parametrize("framework", NEW)
@pytest.mark.parametrize("mmap", [False, True])
def test_a_torch_file_loads_and_computes(tmp_path, framework, mmap):
    w = torch.arange(24.0).reshape(4, 6)
    state = {"w": w, "tied": w, "t": w.T, "odd": w.reshape(-1)[1:17], "half": w.bfloat16()}
    torch.save({**state, "array": np.arange(3), "step": 4}, tmp_path / "m.pt")
    loaded = loadstone.load(tmp_path / "m.pt", framework, mmap=mmap)
    gc.collect()
    assert loaded["w"] is loaded["tied"] and loaded["step"] == 4
    assert type(loaded["array"]) is np.ndarray
    assert_same(native(loaded["half"]), state["half"])
    for name in ("w", "t", "odd"):
        assert_same(native(loaded[name] * 2), state[name] * 2)
    with loadstone.open(tmp_path / "m.pt") as checkpoint:
        assert_same(
            native(checkpoint["half"][1:, ::-2].read(framework)), to_numpy(state["half"])[1:, ::-2]
        )


@pytest.mark.parametrize("framework", ALL)
def test_aligned_tensors_are_mapped_copy_on_write(tmp_path, framework, allocated):
    torch.save({"w": torch.ones(64)}, tmp_path / "m.pt")
    before = (tmp_path / "m.pt").read_bytes()
    w = loadstone.load(tmp_path / "m.pt", framework, mmap=True)["w"]
    assert not allocated
    w += 1
    assert_same(native(w), torch.full([64], 2.0))
    assert (tmp_path / "m.pt").read_bytes() == before


@pytest.mark.parametrize("framework", ALL)
@pytest.mark.parametrize("count", [3, 1000, 1 << 20])
def test_memory_is_shared_and_lives_as_long_as_the_array(framework, count, allocated):
    expected = random_array((count,), "bfloat16")
    array = loadstone.load({"w": expected}, framework)["w"]
    ((place, memory),) = allocated
    gc.collect()
    assert address(array) == place and memory() is not None
    assert_same(native(array), expected)
    del array
    make(framework, np.zeros(1, np.float32))  # JAX lets go of things at its next call
    gc.collect()
    assert memory() is None


@needs_clang
def test_tinygrad_results_and_pickles_outlive_the_tensor(allocated):
    tensor = loadstone.load({"w": np.ones(1 << 19, np.float32)}, "tinygrad")["w"]
    pending, pickled = tensor + 1, pickle.dumps(tensor)
    del tensor
    gc.collect()
    assert (pending.numpy() == 2).all()
    del pending
    gc.collect()
    assert allocated[0][1]() is None
    assert (pickle.loads(pickled).numpy() == 1).all()


def test_jax_narrowing_is_warned_of_by_name():
    arrays = {"ids": np.array([1, 2]), "mean": np.array(0.5), "w": np.ones(2, np.float32)}
    with pytest.warns(UserWarning) as caught:
        loaded = loadstone.load(arrays, "jax")
    first, second = (str(warning.message) for warning in caught)
    assert "'ids' from int64 to int32" in first and "'mean' from float64 to float32" in second
    assert caught[0].filename == __file__
    assert_same(loaded["ids"], np.array([1, 2], np.int32))
    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        assert_same(loadstone.load(arrays, "jax")["ids"], arrays["ids"])


@pytest.mark.parametrize("framework", NEW)
def test_save_takes_views_and_ties(tmp_path, framework, any_pieces):
    values = np.arange(120, dtype=np.float32).reshape(10, 12)
    views = {
        "t": lambda a: a.T,
        "steps": lambda a: a[1::2, 2:9:3],
        "rows": lambda a: a[2:5],
        "one": lambda a: a[3, 4],
        "none": lambda a: a[:0],
        "sum": lambda a: a + 1,
    }
    array = make(framework, values)
    tree = {"w": array, "tied": array, "equal": make(framework, values)}
    report = loadstone.save(tree | {k: f(array) for k, f in views.items()}, tmp_path / "m")
    assert report.tied == {"tied": "w"}
    loaded = loadstone.load(tmp_path / "m")
    assert_same(loaded["w"], values)
    for name, view in views.items():
        assert_same(loaded[name], view(values))


@needs_clang
def test_tinygrad_constants_shards_and_later_changes(tmp_path, tiny_pieces):
    values = np.arange(96, dtype=np.float32).reshape(8, 12)
    tensor = tinygrad.Tensor
    tree = {"a": tensor(1.5), "b": tensor(1.5), "n": tensor(3), "zeros": tensor.zeros(2, 3)}
    tree |= {"other zeros": tensor.zeros(2, 3), "random": tensor.rand(40)}
    tree["sharded"] = tensor(values).shard(("CPU:0", "CPU:1"), 0)
    base = tensor(values).realize()
    tree |= {"flip": base[::-1, 2::3], "pad": base.pad(((1, 2), (0, 3))), "detached": base.detach()}
    tree |= {"wide": base[:, :1].expand(2, 8, 5), "flat": base.T.reshape(-1), "one": base[1, 2]}
    tree |= {"bits": base.bitcast("int32"), "remote view": tensor(values, device="PYTHON").T}
    tree["remote"] = tensor(values, device="PYTHON")
    tree["disk"] = tensor(values).to(f"DISK:{tmp_path / 'disk'}").realize()
    checkpoint = loadstone.open(tree)
    assert not checkpoint.tied
    for name, loaded in loadstone.load(checkpoint).items():
        assert_same(loaded, tree[name].numpy())
    assert_same(checkpoint["remote"][1::3, ::-2].T.read(), values[1::3, ::-2].T)
    tree["zeros"] += 2
    assert_same(checkpoint["zeros"].read(), np.full((2, 3), 2, np.float32))


def test_paddle_layers_and_sparse_tensors(tmp_path):
    layer, other = paddle.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    loadstone.save(layer, tmp_path / "m")
    assert other.set_state_dict(loadstone.load(tmp_path / "m", "paddle")) == ([], [])
    assert_same(other.weight.numpy(), layer.weight.numpy())
    report = loadstone.save({"s": paddle.eye(3).to_sparse_coo(2)}, tmp_path / "m")
    assert report.expanded == {"s": "sparse-coo"}
    assert_same(loadstone.load(tmp_path / "m")["s"], np.eye(3, dtype=np.float32))


def test_arrays_without_values_are_refused(tmp_path):
    gone = jax.numpy.ones(2)
    gone.delete()
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 2).weight
    for value, reason in [(gone, "deleted"), (lazy, "no values")]:
        with pytest.raises(loadstone.MismatchError, match=f"'x'.*{reason}"):
            loadstone.save({"x": value}, tmp_path / "m")


@pytest.mark.parametrize("framework", ["numpy", *ALL])
def test_devices_are_checked(framework):
    tensor = loadstone.open({"w": np.ones(2, np.float32)})["w"]
    assert_same(native(tensor.read(framework, "cpu")), np.ones(2, np.float32))
    with pytest.raises(loadstone.LoadstoneError, match="abacus"):
        tensor.read(framework, "abacus")


@pytest.mark.parametrize("framework", ALL)
def test_upload_in_pieces(tmp_path, framework, as_accelerator):
    shapes = [(3, 70), (), (0, 2), (2,), (9, 2, 3)]
    arrays = {
        f"{n}{s}": random_array(s, n) for n in ("bfloat16", "int32", "uint16") for s in shapes
    }
    loadstone.save(arrays, tmp_path / "m")
    device = as_accelerator(framework)
    with loadstone.open(tmp_path / "m") as checkpoint:
        loaded = loadstone.load(checkpoint, framework, device=device)
        turned = checkpoint["int32(3, 70)"].T.read(framework, device)
    assert_same(native(turned), arrays["int32(3, 70)"].T)
    for name, expected in arrays.items():
        assert_same(native(loaded[name]), expected)


def test_upload_keeps_checksums_ties_and_numpy_arrays(tmp_path, as_accelerator, allocated):
    w, path = torch.arange(500.0), tmp_path / "m.pt"
    pairs = torch.arange(200, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"w": w, "tied": w, "array": np.arange(3), "pairs": pairs}, path)
    loaded = loadstone.load(path, "torch", device=as_accelerator("torch"))
    assert loaded["w"] is loaded["tied"] and type(loaded["array"]) is np.ndarray
    assert_same(loaded["pairs"].view(torch.uint8), pairs.view(torch.uint8))
    assert len(allocated) == 1  # only the NumPy array got host memory of its own
    data = bytearray(path.read_bytes())
    data[data.index(w.numpy().tobytes()) + 1000] ^= 1
    with pytest.raises(loadstone.DamagedError, match="'w'"):
        loadstone.load(bytes(data), "torch", device="cpu")


def test_jax_shardings(tmp_path):
    script = """
import jax, loadstone, numpy as np
from loadstone._frameworks import get_framework
from loadstone._engine import relay
values = np.arange(400, dtype=np.float32).reshape(20, 20)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])
sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
tensor = loadstone.open({"w": values})["w"]
assert tensor.read("jax", "cpu:1").devices() == {jax.devices()[1]}
arrays = [tensor.read("jax", sharding)]
relay.BUFFER, get_framework("jax").is_host = 512, lambda _: False
for array in [*arrays, tensor.read("jax", sharding)]:
    assert array.sharding == sharding and (np.asarray(array) == values).all()
    assert (loadstone.load({"w": array})["w"] == values).all()
"""
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("framework", MUTABLE)
@pytest.mark.parametrize("direct", [True, False])
def test_fill_in_place(framework, direct, monkeypatch):
    adapter = get_framework(framework)
    monkeypatch.setattr(relay, "BUFFER", 128)
    if not direct and framework != "paddle":
        monkeypatch.setattr(type(adapter), "writable", lambda *_: None)
    zeros = np.zeros((7, 20), np.float32)
    arrays = [make(framework, zeros), make(framework, zeros).T, make(framework, zeros[0, 0, ...])]
    arrays.append(loadstone.load({"w": zeros}, framework, dtype="bfloat16")["w"])
    if framework == "torch":
        arrays.append(torch.nn.Parameter(torch.zeros(5)))
    if framework == "tinygrad":
        arrays += [tinygrad.Tensor.rand(50), make(framework, zeros).shard(("CPU:0", "CPU:1"), 1)]
        arrays.append(make(framework, zeros).realize())
        arrays[-1] += 1
    place = None if framework == "numpy" else address(arrays[3])
    described = [adapter.describe(array) for array in arrays]
    values = [np.random.default_rng(0).normal(size=s).astype(d.numpy) for s, d in described]
    tensors = [
        (name, node_of(tensor)) for name, tensor in loadstone.open(dict(enumerate(values))).items()
    ]
    handover.fill(tensors, arrays, [adapter] * len(arrays))
    for array, expected in zip(arrays, values, strict=True):
        assert_same(native(array), expected)
    assert place is None or address(arrays[3]) == place


@needs_clang
def test_fill_a_bfloat16_view_in_tinygrad():
    values = random_array((32, 40), "bfloat16")
    w = loadstone.load({"w": np.zeros_like(values)}, "tinygrad")["w"]
    handover.fill([("t", node_of(loadstone.open({"t": values.T})["t"]))], [w.T], [framework_of(w)])
    assert_same(native(w), values)


@needs_clang
def test_fill_keeps_tinygrad_views_on_their_buffer():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    w = tinygrad.Tensor.zeros(2, 3).contiguous().realize()
    views = [w.T, w.detach(), w[1]]
    nodes = loadstone.open({"t": values.T, "d": values, "row": values[1]}).items()
    handover.fill([(name, node_of(t)) for name, t in nodes], views, [framework_of(w)] * 3)
    w.assign(w + 1).realize()
    for view, expected in zip([w, *views], [values, values.T, values, values[1]], strict=True):
        assert_same(view.numpy(), expected + 1)


@pytest.mark.parametrize("array", [np.broadcast_to(np.float32(0), 3), torch.zeros(1).expand(3)])
def test_fill_refuses_broadcast_arrays(array):
    node = node_of(loadstone.open({"w": np.ones(3, np.float32)})["w"])
    with pytest.raises(loadstone.MismatchError, match=r"'w'.*broadcast"):
        handover.fill([("w", node)], [array], [framework_of(array)])
