"""What many tests need."""

import inspect
import io
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from loadstone._cli.main import cli

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
CLASSIC = [
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]
TORCH_DTYPES = [*CLASSIC, "uint16", "uint32", "uint64", *FLOAT8]

needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="tinygrad's CPU needs clang")


def to_numpy(value):
    """A torch tensor or NumPy array as a NumPy array of the same dtype and bits."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    name = str(value.dtype).removeprefix("torch.")
    dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    raw = dense.reshape(-1).view(torch.uint8).numpy()
    return raw.view(getattr(ml_dtypes, name, name)).reshape(tuple(value.shape))


def assert_same(ours, theirs):
    """Bytes are compared, so that NaN and -0.0 count."""
    ours, theirs = to_numpy(ours), to_numpy(theirs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


def random_tensor(rng, shape, dtype):
    """A torch tensor of random bits. `rng` is a random.Random."""
    dtype = getattr(torch, dtype)
    count = int(np.prod(shape, dtype=int))
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = torch.frombuffer(bytearray(rng.randbytes(count * dtype.itemsize)), dtype=torch.uint8)
    return (raw % 2 if dtype is torch.bool else raw).view(dtype).reshape(shape).clone()


def torch_bytes(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


class CountingFile(io.FileIO):
    """Counts the bytes that are read from it, and the reads."""

    bytes_read = reads = 0

    def readinto(self, buffer):
        count = super().readinto(buffer)
        self.bytes_read += count
        self.reads += 1
        return count


def run_cli(*arguments):
    mixes = "mix_stderr" in inspect.signature(CliRunner).parameters  # before click 8.2
    runner = CliRunner(mix_stderr=False) if mixes else CliRunner()
    return runner.invoke(cli, [str(a) for a in arguments], catch_exceptions=False)
