"""Comparing and summarising, and jobs on very many tensors, beside release 0.1."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.workloads import half, half_tuned, once

_RELEASE, _PEER, _PEER_FOLDER = "11b46b1", "release 0.1", "release-0.1"


def _install_release(folder: Path) -> None:
    """From this repository's history, with the one dependency that only it has."""
    source = f"git+{Path(__file__).resolve().parents[2].as_uri()}@{_RELEASE}"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, source, "deflate"], check=True)


def halves(data: Path) -> Path:
    """A folder with the weights of `half` and of a fine-tune of it."""

    def write(path: Path) -> None:
        path.mkdir(exist_ok=True)
        for name, model in (("a", half(data)), ("b", half_tuned(data))):
            (path / f"{name}.safetensors").symlink_to(model / "model.safetensors")

    once(data / _PEER_FOLDER, _install_release)
    return once(data / "halves", write)


def experts(data: Path) -> Path:
    """A folder with 200,000 tensors of 1 KiB, as a PyTorch zip and as safetensors."""

    def write(path: Path) -> None:
        import torch
        from safetensors.torch import save_file

        path.mkdir(exist_ok=True)
        names = (f"blocks.{n // 10}.part{n % 10}.weight" for n in range(200_000))
        state = {name: torch.randn(1, 256) for name in names}
        torch.save(state, path / "a.pt")
        save_file(state, path / "b.safetensors")

    once(data / _PEER_FOLDER, _install_release)
    return once(data / "experts", write)


def _both(*arguments: str, status: int = 0) -> dict[str, Command]:
    script = f'"$0" -m loadstone "$@"; [ $? = {status} ]'
    command = ["sh", "-c", script, sys.executable, *arguments]
    older = ["env", f"PYTHONPATH={{source}}/../{_PEER_FOLDER}", *command]
    return {OURS: Command(command), _PEER: Command(older)}


def _reading(*files: str) -> dict[str, Command]:
    return {"cat": Command(["cat", *files])}


_A, _B, _ZIP = "{source}/a.safetensors", "{source}/b.safetensors", "{source}/a.pt"
_MANY = {
    "ls": ["ls", _ZIP],
    "convert": ["convert", _ZIP, "{out}/model.safetensors"],
    "diff": ["diff", _ZIP, _B],
    "stats": ["stats", _ZIP],
}
ROWS = [
    Row(
        "diff",
        "diff of two halves that differ",
        halves,
        _both("diff", _A, _B, status=1) | _reading(_A, _B),
        [_PEER],
        3,
    ),
    Row("stats", "stats of half", halves, _both("stats", _A) | _reading(_A), [_PEER], 3),
    *(
        Row(f"experts-{job}", f"{job} of 200,000 tensors", experts, _both(*line), [_PEER], 3, 400)
        for job, line in _MANY.items()
    ),
]
