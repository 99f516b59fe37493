"""Seeded random views, lazy operations and files, against torch, NumPy and safetensors."""

import random
import warnings
from math import prod

import numpy as np
import pytest
import safetensors.torch
import torch
from support import CLASSIC, FLOAT8, TORCH_DTYPES, assert_same, random_tensor, to_numpy, torch_bytes

import loadstone
from loadstone._tensors.tensor import dtype_of, node_of
from loadstone._tensors.tiled import Tiled


def random_shape(rng, least=0):
    sizes = [1, 1, 2, 3, 4, 5, 6, 8, *[0] * (rng.random() < 0.1)]
    return [rng.choice(sizes) for _ in range(rng.randint(least, 4))]


def random_view(rng, storage):
    shape = random_shape(rng)
    strides = [rng.choice([0, 1, 1, 2, 3, 7, 12, 40]) for _ in shape]
    return storage.as_strided(shape, strides, rng.randrange(50))


def random_index(rng, shape):
    index = []
    for size in shape[: rng.randint(0, len(shape))]:
        if size and rng.random() < 0.25:
            index.append(rng.randrange(-size, size))
        else:
            ends = [rng.choice([None, None, None, rng.randint(-size - 1, size + 1)]) for _ in "ab"]
            index.append(slice(*ends, rng.choice([None, None, 1, 2, 3, -1, -2])))
    if rng.random() < 0.2:
        index.insert(rng.randint(0, len(index)), None)
    return (*index, ...)


def random_factors(rng, count):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0] or [2]))
        count //= shape[-1]
    return rng.sample([*shape, count], len(shape) + 1)


def random_step(rng, lazy, array):
    kind = rng.choice(["index", "index", "transpose", "reshape", "reshape", "cast", "tile"])
    if kind == "index":
        index = random_index(rng, array.shape)
        return lazy[index], array[index]
    if kind == "transpose":
        axes = rng.sample(range(array.ndim), array.ndim)
        return lazy.transpose(axes), array.transpose(axes)
    if kind == "reshape":
        shape = random_factors(rng, array.size)
        return lazy.reshape(shape), array.reshape(shape)
    if kind == "cast" or not array.ndim:
        dtype = rng.choice(["int16", "int64", "float32", "float64", "complex64"])
        return lazy.astype(dtype), array.real.astype(dtype)
    axis, world = rng.randrange(array.ndim), rng.randint(1, 4)
    tiles, origin = [], [0] * array.ndim
    for rank in range(world):
        part = lazy.shard(rank, world, axis)
        tiles.append((tuple(origin), node_of(part)))
        origin[axis] += part.shape[axis]
    return loadstone.Tensor(Tiled(lazy.shape, dtype_of(lazy), tiles)), array


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_random_views_match_torch(dtype, any_pieces, tmp_path):
    rng = random.Random(dtype)
    storage = random_tensor(rng, [1300], dtype)
    views = {f"v{n}": random_view(rng, storage) for n in range(25)}
    for new_format in (True, False):
        data = torch_bytes(views, _use_new_zipfile_serialization=new_format)
        for framework in ("numpy", "torch"):
            loaded = loadstone.load(data, framework)
            for name, view in views.items():
                assert_same(loaded[name], view)
    if dtype != "complex128":
        loadstone.convert(data, tmp_path / "out.safetensors", tied="copy")
        for name, tensor in safetensors.torch.load_file(tmp_path / "out.safetensors").items():
            assert_same(tensor, views[name])


@pytest.mark.parametrize("seed", range(10))
def test_chains_of_lazy_operations_match_numpy(seed, any_pieces, tmp_path):
    rng = random.Random(seed)
    chains = {}
    for number in range(40):
        shape = random_shape(rng, 1)
        tensor = torch.arange(prod(shape), dtype=torch.int32).reshape(shape)
        lazy, array = loadstone.open(torch_bytes(tensor))["tensor"], tensor.numpy()
        for _ in range(rng.randint(1, 7)):
            lazy, array = random_step(rng, lazy, array)
        result = lazy.read()
        assert_same(result, array)
        assert result.flags.c_contiguous and result.flags.writeable
        chains[f"c{number}"] = lazy, array
    loadstone.save({name: lazy for name, (lazy, _) in chains.items()}, tmp_path / "o.safetensors")
    for name, tensor in safetensors.torch.load_file(tmp_path / "o.safetensors").items():
        assert_same(tensor, chains[name][1])


@pytest.mark.parametrize("old", ["float64", "float32", "bfloat16", "float16", *FLOAT8[:4], "int64"])
@pytest.mark.parametrize("new", ["float64", "float32", "bfloat16", "float16", *FLOAT8[:4]])
def test_casts_match_torch(old, new):
    rng = random.Random(old + new)
    ordinary = torch.randn(4000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    twice_rounded = torch.tensor([1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30], dtype=torch.float64)
    given = [(ordinary * 30).to(getattr(torch, old)), twice_rounded.to(getattr(torch, old))]
    for tensor in (random_tensor(rng, [20_000], old), *given):
        with warnings.catch_warnings(action="ignore"):
            ours = loadstone.open(torch_bytes(tensor))["tensor"].astype(new).read()
            theirs = to_numpy(tensor.to(getattr(torch, new)))
            nan = np.isnan(theirs)  # torch's own NaN payloads differ from kernel to kernel
            assert (np.isnan(ours) == nan).all()
        assert_same(ours[~nan], theirs[~nan])


@pytest.mark.parametrize("old", ["bfloat16", "float16"])
@pytest.mark.parametrize("new", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn"])
def test_long_casts_of_every_16_bit_value_match_torch(old, new):
    """Some go through a table, for as long as no value is out of range."""
    every = torch.arange(1 << 16).to(torch.int16).view(getattr(torch, old))
    largest = torch.finfo(getattr(torch, new)).max
    fitting = every[every.double().abs() <= largest].repeat(8)
    for tensor in (fitting, torch.cat([fitting, every[~every.isnan()]])):
        with warnings.catch_warnings(record=True, action="always") as caught:
            ours = loadstone.open(torch_bytes(tensor))["tensor"].astype(new).read()
        theirs = tensor.to(getattr(torch, new))
        assert_same(ours, to_numpy(theirs))
        narrower = largest < torch.finfo(tensor.dtype).max
        overflows = narrower and tensor is not fitting
        flushes = bool(theirs.double().count_nonzero() <= 0.9 * tensor.double().count_nonzero())
        assert any("overflow" in str(warning.message) for warning in caught) == overflows
        assert len(caught) == overflows + flushes


@pytest.mark.parametrize("seed", range(40))
def test_random_files_equal_the_safetensors_library(seed, any_pieces, tmp_path):
    rng = random.Random(seed)
    dtypes = [dtype for dtype in TORCH_DTYPES if dtype != "complex128"]
    letters = 'abZ09._/ "\\\n\x7f\x01é权🙂\uffee'
    tensors = {
        "".join(rng.choices(letters, k=rng.randint(0, 6))): random_tensor(
            rng, random_shape(rng), rng.choice(dtypes)
        )
        for _ in range(rng.randint(1, 12))
    }
    metadata = rng.choice([None, {}, {"format": "pt"}, {letters: letters}])
    reference = safetensors.torch.save(tensors, metadata)
    for given in (tensors, {name: to_numpy(tensor) for name, tensor in tensors.items()}):
        loadstone.save(given, tmp_path / "ours.safetensors", metadata=metadata)
        assert (tmp_path / "ours.safetensors").read_bytes() == reference
    for name, tensor in loadstone.load(reference, "torch").items():
        assert_same(tensor, tensors[name])


@pytest.mark.parametrize("seed", range(10))
def test_shards_match_torch_chunk(seed):
    rng = random.Random(seed)
    tensor = random_tensor(rng, [rng.randint(1, 9) for _ in "abc"], rng.choice(CLASSIC))
    lazy = loadstone.open(torch_bytes(tensor))["tensor"]
    for world in range(1, 7):
        axis = rng.randrange(-3, 3)
        chunks = tensor.chunk(world, axis)
        for rank in range(world):
            expected = chunks[rank] if rank < len(chunks) else tensor.narrow(axis, 0, 0)
            assert_same(lazy.shard(rank, world, axis).read(), expected)
