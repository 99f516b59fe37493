"""Loading onto a GPU."""

import subprocess
import sys

from benchmarks.harness import OURS, Row
from benchmarks.workloads import big_safetensors


def _on_gpu(load):
    import torch

    torch.zeros(1, device="cuda")  # starting CUDA is not part of the work

    def call():
        state = load()
        torch.cuda.synchronize()
        return state

    return call


def ours(source, out):
    from loadstone import load

    return _on_gpu(lambda: load(source, "torch", device="cuda"))


def load_file(source, out):
    from safetensors.torch import load_file

    return _on_gpu(lambda: load_file(source, device="cuda"))


def _lacks_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return "a GPU" if subprocess.run([sys.executable, "-c", probe]).returncode else None


ROWS = [
    Row(
        "gpu",
        "Load big safetensors onto a GPU, warm",
        big_safetensors,
        {OURS: ours, "load_file": load_file},
        ["load_file"],
        lacks=_lacks_gpu,
    )
]
