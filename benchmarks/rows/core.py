"""Loading, listing and converting PyTorch and safetensors files."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.workloads import big_legacy, big_safetensors, big_zip, many_zip

LOADSTONE = str(Path(sys.executable).with_name("loadstone"))


def our_load(source, out):
    import torch  # noqa: F401

    import loadstone

    return lambda: loadstone.load(source, "torch")


def our_map(source, out):
    import torch  # noqa: F401

    import loadstone

    return lambda: loadstone.load(source, "torch", mmap=True)


def our_open(source, out):
    import loadstone

    return lambda: {name: tensor.shape for name, tensor in loadstone.open(source).items()}


def torch_load(source, out):
    import torch

    return lambda: torch.load(source)


def torch_map(source, out):
    import torch

    return lambda: torch.load(source, mmap=True)


def safetensors_clone(source, out):
    from safetensors.torch import load_file

    return lambda: {name: tensor.clone() for name, tensor in load_file(source).items()}


def safetensors_pread(source, out):
    from safetensors.torch import load_file

    return lambda: load_file(source, backend="pread")


def ztensor_open(source, out):
    import ztensor

    return lambda: list(ztensor.open(str(source)).keys())


def bare_read(source, out):
    """The limit: the file's bytes into huge pages on every core, with no parsing or checksum."""

    def read():
        size, piece = source.stat().st_size, 8 << 20
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        view = memoryview(pages)
        with open(source, "rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
            for at in range(0, size, piece):
                pool.submit(os.preadv, file.fileno(), [view[at : at + piece]], at)
        return view

    return read


_LOADS = {OURS: our_load, "torch.load": torch_load, "bare read": bare_read}
_TORCH_LIST = """import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True).items(): print(name, tensor.shape)"""
_TORCH_CONVERT = """import os, sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))"""
_TARGET = "{out}/big.safetensors"

ROWS = [
    Row("zip", "Load big zip, warm, checksums on", big_zip, _LOADS, ["torch.load"], 4),
    Row("legacy", "Load big legacy, warm", big_legacy, _LOADS, ["torch.load"], 4),
    Row(
        "safetensors",
        "Load big safetensors, owned memory",
        big_safetensors,
        {
            OURS: our_load,
            "load_file and clone": safetensors_clone,
            "load_file with pread": safetensors_pread,
            "bare read": bare_read,
        },
        ["load_file and clone", "load_file with pread"],
        3,
    ),
    Row("cold", "Load big zip, cold cache", big_zip, _LOADS, ["torch.load"], 1.7, cold=True),
    Row(
        "mapped",
        "Load big zip, mapped",
        big_zip,
        {OURS: our_map, "torch.load(mmap=True)": torch_map},
        ["torch.load(mmap=True)"],
        1,
    ),
    Row(
        "many",
        "Open many (zip)",
        many_zip,
        {OURS: our_open, "torch.load(mmap=True)": torch_map, "ztensor": ztensor_open},
        ["ztensor"],
        1,
    ),
    Row(
        "ls",
        "List big, whole process",
        big_zip,
        {
            OURS: Command([LOADSTONE, "ls", "{source}"]),
            "torch one-liner": Command([sys.executable, "-c", _TORCH_LIST, "{source}"]),
        },
        ["torch one-liner"],
        7,
    ),
    Row(
        "convert",
        "Convert big to safetensors, synced",
        big_zip,
        {
            OURS: Command([LOADSTONE, "convert", "{source}", _TARGET]),
            "cp and sync": Command(["sh", "-c", 'cp "$0" "$1" && sync "$1"', "{source}", _TARGET]),
            "torch and save_file": Command(
                [sys.executable, "-c", _TORCH_CONVERT, "{source}", _TARGET]
            ),
        },
        ["cp and sync"],
        1 / 1.3,
        most_mib=200,
    ),
]
