"""A step on DTensors, against the same local tensors. It starts two gloo processes."""

import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from bench.timing import Run, ours
from bench.workloads import SHAPES

# The dimension to shard, for the ith matrix.
LAYOUTS = {
    "FSDP2: whole rows": lambda i: 0,
    "tensor parallel: half the matrices split": lambda i: i % 2,
}


def _compare(shapes, dimension, mesh):
    matrices = [i for i, shape in enumerate(shapes) if len(shape) == 2]
    placements = [
        [Shard(dimension(matrices.index(i)) if i in matrices else 0)] for i in range(len(shapes))
    ]

    def shard(tensors):
        return [
            distribute_tensor(x.detach(), mesh, y, src_data_rank=None)
            for x, y in zip(tensors, placements, strict=True)
        ]

    whole, sharded = Run(ours, shapes, "cpu"), Run(ours, [(1,)], "cpu")
    sharded.params, sharded.source = shard([x.clone() for x in whole.params]), shard(whole.source)
    sharded.optimizer = ours(sharded.params)
    sharded.step = sharded.optimizer.step
    for run in (whole, sharded) * 2:
        run.cycle()
    torch.testing.assert_close([x.full_tensor() for x in sharded.params], whole.params)
    del whole
    local = Run(ours, [x.to_local().shape for x in sharded.params], "cpu")
    # The ranks start each step together, as a backward pass with collectives leaves them.
    sharded.ready = local.ready = dist.barrier
    # A fixed count of rounds, so that both ranks make the same collective calls.
    seconds = torch.tensor([[run.cycle() for run in (sharded, local)] for _ in range(9)])
    return (1000 * seconds.median(0).values).tolist()


def _rank(rank, store, results):
    torch.set_num_threads(max(1, os.cpu_count() // 2))
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for workload in ("GPT-2", "ViT-B"):
        for name, dimension in LAYOUTS.items():
            ms, local = _compare(SHAPES[workload], dimension, mesh)
            if rank == 0:
                results.put(
                    {"workload": workload, "layout": name, "ms": ms, "time / local": ms / local}
                )
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort a normal shutdown, with any optimizer


def sharded(device):
    """A step on DTensors over two gloo ranks, against plain tensors of the same local shapes"""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, ((Path(folder) / "store").as_uri(), results), nprocs=2)
    while not results.empty():
        yield results.get()
