"""Steps in two gloo processes: on DTensors, and under DDP and ZeRO."""

import json
import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from bench import stacks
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
    # A fixed count of rounds, so that both ranks make the same collective calls.
    seconds = torch.tensor([[run.cycle() for run in (sharded, local)] for _ in range(25)])
    return (1000 * seconds.median(0).values).tolist()


def _dtensors():
    mesh = init_device_mesh("cpu", (2,))
    for workload in ("GPT-2", "ViT-B"):
        for name, dimension in LAYOUTS.items():
            ms, local = _compare(SHAPES[workload], dimension, mesh)
            yield {"workload": workload, "layout": name, "ms": ms, "time / local": ms / local}


def _ddp(model, make, watch):
    """DDP, with bucket views"""
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return stacks.loop(model, make(model.parameters()), watch)


def _zero(model, make, watch):
    """ZeRO, without its broadcasts"""
    model = DistributedDataParallel(model)
    zero = ZeroRedundancyOptimizer(model.parameters(), make)
    return stacks.loop(model, zero, watch, zero.optim)


def _replicas():
    for stack in (_ddp, _zero):
        for workload in ("ResNet-50", "LoRA r=8"):
            yield stacks.compare(stack, workload)


def _rank(rank, rows, folder):
    torch.set_num_threads(max(1, os.cpu_count() // 2))
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    (folder / f"{rank}.json").write_text(json.dumps([*rows()]))
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort a normal shutdown, with any optimizer


def _on_two_ranks(rows):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (rows, Path(folder)), nprocs=2)
        return json.loads(Path(folder, "0.json").read_text())


def sharded(device):
    """A step on DTensors over two gloo ranks, against plain tensors of the same local shapes"""
    return _on_two_ranks(_dtensors)


def replicated(device):
    """The optimizer's time under DDP and ZeRO, on two gloo ranks"""
    return _on_two_ranks(_replicas)
