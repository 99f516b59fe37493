"""Train an FSDP2 model that can be killed at any moment, and resumed on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py run/

The folder may also be a URL, such as s3://bucket/run.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import loadstone


def train(folder: str, steps: int = 200, save_every: int = 10) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.Generator().manual_seed(dist.get_rank())  # each rank gets its own back
    state = {"model": model, "optimizer": optimizer, "data": data, "loss": None}

    checkpointer = loadstone.Checkpointer(folder, keep=2)
    done = checkpointer.restore(state) or 0
    for step in range(done + 1, steps + 1):
        inputs = torch.randn(16, 32, generator=data)
        loss = (model(inputs) - inputs.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state["loss"] = loss.item()
        if step % save_every == 0:
            checkpointer.save(step, state)  # written while training goes on
    checkpointer.wait()
    return state["loss"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()}: loss {train(sys.argv[1]):.6f}")
    dist.destroy_process_group()
