"""Saving and restoring a sharded state on two gloo ranks, beside torch.distributed.checkpoint.

Each contender is rank 0. It starts rank 1, which makes the same calls.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OURS, Row
from benchmarks.workloads import half

RANKS = 2


def _state(source, out, rank):
    import torch.distributed as dist
    from safetensors.torch import load_file
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (out / "meeting").as_uri(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    return {
        name: DTensor.from_local(tensor.chunk(RANKS)[rank].clone(), mesh, [Shard(0)])
        for file in sorted(source.glob("*.safetensors"))
        for name, tensor in load_file(file).items()
    }


def _our_save(state, out):
    import loadstone

    save = loadstone.save
    return lambda: save(state, out / "state")


def _dcp_save(state, out):
    import torch.distributed.checkpoint as dcp

    return lambda: dcp.save(state, checkpoint_id=out / "state")  # it syncs by default


def _our_step(state, out):
    import loadstone

    checkpointer = loadstone.Checkpointer(out / "run")
    checkpointer.save(1, state)
    checkpointer.wait()
    return lambda: checkpointer.save(2, state)


def _dcp_async(state, out):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    group = dist.new_group()
    dcp.async_save(state, checkpoint_id=out / "first", process_group=group).result()
    return lambda: dcp.async_save(state, checkpoint_id=out / "second", process_group=group)


def _warmed(folder, call):
    import torch.distributed as dist

    from benchmarks.harness import set_cache

    dist.barrier()
    set_cache(folder, cold=False)
    return call


def _our_restore(state, out):
    import loadstone

    checkpointer = loadstone.Checkpointer(out / "run")
    checkpointer.save(1, state)
    checkpointer.wait()
    return _warmed(out / "run", lambda: checkpointer.restore(state))


def _our_plain_restore(state, out):
    import loadstone

    loadstone.save(state, out / "state")
    restore = loadstone.restore
    return _warmed(out / "state", lambda: restore(state, out / "state"))


def _dcp_load(state, out):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=out / "state")
    return _warmed(out / "state", lambda: dcp.load(state, checkpoint_id=out / "state"))


def _on_rank(rank, name, source, out):
    import torch.distributed as dist

    call = globals()[name](_state(source, out, rank), out)
    dist.barrier()

    def together():
        dist.barrier()
        outcome = call()
        dist.barrier()
        return outcome

    return together


def _contender(prepare):
    def start(source, out):
        subprocess.Popen([sys.executable, "-m", __name__, prepare.__name__, source, out])
        return _on_rank(0, prepare.__name__, source, out)

    start.__name__ = prepare.__name__.removeprefix("_")
    return start


our_save, dcp_save = _contender(_our_save), _contender(_dcp_save)
our_step, dcp_async = _contender(_our_step), _contender(_dcp_async)
our_restore, dcp_load = _contender(_our_restore), _contender(_dcp_load)
our_plain_restore = _contender(_our_plain_restore)

ROWS = [
    Row(
        "sharded-save",
        "Save half from 2 ranks, synced",
        half,
        {OURS: our_save, "dcp.save": dcp_save},
        ["dcp.save"],
        1.5,
    ),
    Row(
        "sharded-step",
        "Training held up by a save of half from 2 ranks",
        half,
        {OURS: our_step, "dcp.async_save": dcp_async},
        ["dcp.async_save"],
        1,
    ),
    Row(
        "sharded-restore",
        "Restore half on 2 ranks, warm, checksums on",
        half,
        {OURS: our_plain_restore, "dcp.load": dcp_load, "Checkpointer.restore": our_restore},
        ["dcp.load"],
        2,
    ),
]

if __name__ == "__main__":
    _on_rank(1, sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))()
