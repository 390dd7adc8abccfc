"""Train with FSDP2. Run: torchrun --nproc-per-node=2 examples/sharded.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ranger_compiled import Ranger


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    teacher = nn.Linear(32, 4).to(device).requires_grad_(False)
    model = fully_shard(nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4)), mesh=mesh)
    optimizer = Ranger(model.parameters(), lr=3e-2, compile=True)  # after sharding

    torch.manual_seed(1 + dist.get_rank())
    for step in range(201):
        inputs = torch.randn(64, 32, device=device)
        loss = nn.functional.mse_loss(model(inputs), teacher(inputs))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step:3} loss {loss.item():.4f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    os._exit(0)  # gloo's threads can abort a normal shutdown, with any optimizer
