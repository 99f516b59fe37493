"""Joining the ranks of a DeepSpeed ZeRO-3 checkpoint."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.workloads import half, once

_RANKS = 8
_DEEPSPEED = ["deepspeed==0.20.3", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]
_PEER_FOLDER, _RESULT = "deepspeed-packages", "half-float32"


def _write_ranks(folder: Path) -> None:
    """DeepSpeed's layout without Adam's moments, which neither contender reads."""
    import torch
    from safetensors.torch import load_file

    state = load_file(half(folder.parent) / "model.safetensors")
    step = folder / "global_step1"
    step.mkdir(parents=True, exist_ok=True)
    (folder / "latest").write_text(step.name)
    model = {
        "module": {name: torch.zeros(0, dtype=torch.bfloat16) for name in state},
        "param_shapes": [{name: tensor.shape for name, tensor in state.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    for rank in range(_RANKS):
        flat = torch.cat([tensor.view(_RANKS, -1)[rank] for tensor in state.values()]).float()
        optimizer = {"zero_stage": 3, "partition_count": _RANKS, "fp32_flat_groups": [flat]}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_{stem}_optim_states.pt")
        torch.save(model, step / f"{stem}_model_states.pt")


def _install_deepspeed(folder: Path) -> None:
    """Beside the data, for the peer alone: other peers import DeepSpeed wherever they find it."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    environment = os.environ | {"DS_BUILD_OPS": "0"}
    subprocess.run([*pip, "--target", folder, *_DEEPSPEED], check=True, env=environment)


def zero3(data: Path) -> Path:
    import loadstone

    once(data / _PEER_FOLDER, _install_deepspeed)
    source = once(data / "half-zero3", _write_ranks)
    once(data / _RESULT, lambda path: loadstone.convert(source, path))
    return source


def _synced(script: str) -> Command:
    """In the script, $0 is Python, $1 the source and $2 the folder to write."""
    return Command(
        ["sh", "-c", f'{script} && sync "$2"/*', sys.executable, "{source}", "{out}/model"]
    )


ROWS = [
    Row(
        "zero3",
        "Join half from 8 ZeRO-3 ranks, synced",
        zero3,
        {
            OURS: _synced('"$0" -m loadstone convert "$1" "$2"'),
            "zero_to_fp32.py": _synced(
                f'PYTHONPATH="$1/../{_PEER_FOLDER}" "$0" -m deepspeed.utils.zero_to_fp32 "$1" "$2" '
                "--safe_serialization 2>/dev/null"
            ),
            "cp of the result, and sync": _synced(f'cp -R "$1/../{_RESULT}" "$2"'),
        },
        ["zero_to_fp32.py"],
        required=4,
        most_mib=300,
    ),
]
