"""Casts give torch's bits, and say when they spoil a tensor."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import loadstone
from loadstone import _kernels

WIDE = ["float32", "float16", "bfloat16"]
NARROW = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.fixture(params=dict.fromkeys([_kernels.available()[0], _kernels.NUMPY]))
def with_and_without_kernels(request):
    before = _kernels.in_use()
    _kernels.use(request.param)
    yield
    _kernels.use(before)


def opened(tmp_path, **tensors):
    loadstone.save(tensors, tmp_path / "w.pt")
    return loadstone.open(tmp_path / "w.pt")


def every_pattern(name):
    """All values of a narrow dtype. For float32, all its high halves, each with ties below.

    A long run of ordinary values follows, because those take a shorter path.
    """
    dtype = getattr(torch, name)
    if dtype.itemsize == 1:
        ordinary = torch.cat([torch.arange(0x78), torch.arange(0x80, 0xF8)]).repeat(300)
        return torch.cat([torch.arange(256), ordinary]).to(torch.uint8).view(dtype)
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return torch.cat([patterns, torch.arange(1 << 14).repeat(4)]).short().view(dtype)
    tails = torch.tensor([0, 1, 0x1000, 0x8000], dtype=torch.int32)
    return (patterns[:, None] << 16 | tails).reshape(-1).view(dtype)


@pytest.mark.filterwarnings("ignore:tensor 'w' has")
@pytest.mark.parametrize("old", WIDE + NARROW)
def test_float_casts_equal_torch(tmp_path, with_and_without_kernels, old):
    values = every_pattern(old)
    with opened(tmp_path, w=values) as checkpoint:
        for new in WIDE + NARROW:
            ours = checkpoint["w"].astype(new).read("torch").double()
            theirs = values.to(getattr(torch, new)).double()
            assert torch.equal(ours.isnan(), theirs.isnan()), new
            numbers = ~theirs.isnan()
            assert ours[numbers].numpy().tobytes() == theirs[numbers].numpy().tobytes(), new


TOO_SMALL = [
    ("float32", "float16", 1e-9),
    ("bfloat16", "float16", -1e-9),
    ("float64", "float32", 1e-60),
    ("float64", "bfloat16", 1e-60),
    ("float32", "bfloat16", 1e-44),
    ("bfloat16", "float8_e4m3fn", 1e-4),
]


@pytest.mark.parametrize(("case", "size"), list(itertools.product(TOO_SMALL, [4, 1 << 17])))
def test_flushing_a_tensor_to_zero_warns(tmp_path, with_and_without_kernels, case, size):
    old, new, small = case
    values = torch.zeros(size, dtype=getattr(torch, old))
    values[:3] = torch.tensor([small, small, 1], dtype=values.dtype)
    expected = pytest.warns(UserWarning, match=f"'w' has many values .* too small for {new}")
    with opened(tmp_path, w=values) as checkpoint, expected:
        assert checkpoint["w"].astype(new).read().astype(np.float32)[:3].tolist() == [0, 0, 1]


def test_a_few_tiny_rows_and_true_zeros_give_no_warning(tmp_path, any_pieces):
    embedding = np.ones((100, 8), np.float32)
    embedding[-5:] = 1e-21  # as in the rows of tokens that training never met
    with opened(tmp_path, embedding=embedding, bias=np.zeros(8, np.float32)) as checkpoint:
        with warnings.catch_warnings(action="error"):
            loaded = loadstone.load(checkpoint, dtype="fp16")
        assert np.count_nonzero(loaded["embedding"]) == 95 * 8
