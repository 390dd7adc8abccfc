"""Scenarios that `test_distributed` runs in two processes."""

import copy
import itertools
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import pytorch_optimizer
import pytorch_ranger
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ranger_compiled import Ranger
from ranger_compiled.runtime import sharding
from tests import rules
from tests.training import gradients, parameters

OPTIONS = {"lr": 0.5, "compile": True}


def network(seed=0):
    """Its sizes give uneven shards, and an empty one."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 5), nn.Tanh(), nn.Linear(5, 1))


def fit(model, optimizer, steps=range(14), part=slice(None)):
    for t in steps:
        batch = torch.randn(8, 7, generator=torch.Generator().manual_seed(t))[part]
        optimizer.zero_grad()
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
    return model


def my_half():
    return slice(dist.get_rank(), None, 2)


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def assert_as_one_process(model):
    alone = network()
    fit(alone, Ranger(alone.parameters(), **OPTIONS))
    torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))


def sharded(seed=0):
    model = fully_shard(network(seed), mesh=init_device_mesh("cpu", (2,)))
    return model, Ranger(model.parameters(), **OPTIONS)


def ddp(folder):
    model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    assert_as_one_process(fit(model, Ranger(model.parameters(), **OPTIONS), part=my_half()))


def zero(folder):
    model = nn.parallel.DistributedDataParallel(network())
    first, second = (
        ZeroRedundancyOptimizer(model.parameters(), Ranger, **OPTIONS) for _ in range(2)
    )
    fit(model, first, range(8), my_half())
    first.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(first.state_dict(), folder / "zero.pt")
    dist.barrier()
    second.load_state_dict(torch.load(folder / "zero.pt", weights_only=True))
    assert_as_one_process(fit(model, second, range(8, 14), my_half()))


def zero_from_another_ranger(folder):
    for peer in (pytorch_ranger.Ranger, pytorch_optimizer.Ranger):
        model, options = network(), {"use_gc": False, "degenerated_to_sgd": True}
        theirs = options if peer is pytorch_optimizer.Ranger else {}
        other = peer(model.parameters(), lr=0.5, **theirs)
        ours = copy.deepcopy(fit(model, other, range(3)))
        direct, converted = (
            ZeroRedundancyOptimizer(ours.parameters(), Ranger, **options, **OPTIONS) for _ in "ab"
        )
        direct.load_state_dict(copy.deepcopy(other.state_dict()))
        with pytest.raises(ValueError, match="plain Ranger"):
            fit(ours, direct, [3])
        plain = Ranger(ours.parameters(), **options)
        plain.load_state_dict(other.state_dict())
        converted.load_state_dict(plain.state_dict())
        fit(ours, converted, range(3, 14)), fit(model, other, range(3, 14))
        torch.testing.assert_close(ours.state_dict(), model.state_dict())


def fsdp2(folder):
    model, optimizer = sharded()
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError("rows are whole")):
        fit(model, optimizer, part=my_half())
    assert_as_one_process(model)
    assert not optimizer.explain().eager
    alone, x = network(), torch.ones(2, 7)
    reference = Ranger(alone.parameters(), **OPTIONS)
    fit(alone, reference)
    with torch.no_grad():
        fast = model(x)  # this leaves the root's weights gathered
        with optimizer.slow_weights(), reference.slow_weights():
            torch.testing.assert_close(model(x), alone(x))
            assert not torch.allclose(model(x), fast)
        assert torch.equal(model(x), fast)
    with (
        torch.inference_mode(),
        optimizer.slow_weights(),
        reference.slow_weights(),
        torch.inference_mode(False),  # torch 2.11 cannot gather in it
    ):
        torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))


def fsdp2_compiled_step(folder):
    model, optimizer = sharded()
    optimizer.step = torch.compile(optimizer.step)
    assert_as_one_process(fit(model, optimizer, part=my_half()))


def tensor_parallel(folder):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}  # the last layer stays a plain tensor
    model = parallelize_module(network(), init_device_mesh("cpu", (2,)), plan)
    assert_as_one_process(fit(model, Ranger(model.parameters(), **OPTIONS)))


def split_rows(folder):
    mesh = init_device_mesh("cpu", (2,))
    cases = [((5, 7), Shard(1)), ((3, 2), Shard(1)), ((4, 1, 3), Shard(1)), ((4, 3, 5), Shard(2))]
    cases += [((1, 6), Shard(0)), ((3, 4), Replicate())]
    for compile in (True, False):
        plain = parameters([shape for shape, _ in cases])
        params = [
            distribute_tensor(x.detach().clone(), mesh, [c[1]])
            for x, c in zip(plain, cases, strict=True)
        ]
        optimizers = [Ranger(x, lr=0.5, compile=compile) for x in (params, plain)]
        for t in range(14):
            for param, same, grad in zip(params, plain, gradients(plain, t), strict=True):
                param.grad, same.grad = distribute_tensor(grad, mesh, param.placements), grad
            params[-1].grad = DTensor.from_local(plain[-1].grad / 2, mesh, [Partial()])
            if t == 3:
                params[0].grad = plain[0].grad = None
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
                for optimizer in optimizers:
                    optimizer.step()
            assert reduce.call_count == 1
        torch.testing.assert_close(whole(params), plain)


def rows_split_twice(folder):
    """Two groups of the same two ranks stand for a 2 x 2 mesh."""
    sums, groups = torch.full((3,), 1.0 + dist.get_rank()), (dist.new_group(), dist.new_group())
    sharding.complete([sharding.Partial(sums, "sum", groups)])
    assert sums.tolist() == [6.0] * 3


def reductions_go_by_the_global_tensor(folder):
    mesh = init_device_mesh("cpu", (2,))
    cases = [((5, 7), Shard(0)), ((5, 7), Shard(1)), ((9,), Shard(0)), ((1, 6), Shard(0))]
    cases += [((4, 1, 3), Shard(1)), ((3, 4), Replicate()), ((1,), Shard(0)), ((2, 3), None)]
    for rule, compile in itertools.product((rules.ROWS, rules.TOTALS), (True, False)):
        plain = parameters([shape for shape, _ in cases])

        def spread(tensors):
            pairs = zip(tensors, (how for _, how in cases), strict=True)
            return [distribute_tensor(x.clone(), mesh, [y]) if y else x.clone() for x, y in pairs]

        params = spread([x.detach() for x in plain])
        ours = Ranger(params, lr=0.5, rule=rule, compile=compile)
        alone = Ranger(plain, lr=0.5, rule=rule, compile=False)
        for t in range(13):
            grads = gradients(plain, t)
            for param, grad in zip(params + plain, spread(grads) + grads, strict=True):
                param.grad = grad
            ours.step(), alone.step()
            if t == 7:
                ours.load_state_dict(ours.state_dict())
        torch.testing.assert_close(whole(params), plain)
        for param, same in zip(params, plain, strict=True):
            got, wanted = (list(x.values()) for x in (ours.state[param], alone.state[same]))
            torch.testing.assert_close(whole(got), wanted)


def checkpoint_of_a_rule(folder):
    def make(seed):
        model = fully_shard(network(seed), mesh=init_device_mesh("cpu", (2,)))
        return model, Ranger(model.parameters(), rule=rules.TOTALS, gamma=0.2 + seed / 2, **OPTIONS)

    model, optimizer = make(0)
    fit(model, optimizer, range(8), my_half())
    saved = dict(zip("mo", dsd.get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder / "rule")
    fit(model, optimizer, range(8, 14), my_half())
    resumed = resume(*make(1), folder / "rule", part=my_half())
    torch.testing.assert_close(
        whole(resumed.parameters()), whole(model.parameters()), rtol=0, atol=0
    )


def checkpoint(folder):
    for flatten in (False, True):
        options, path = (
            dsd.StateDictOptions(flatten_optimizer_state_dict=flatten),
            folder / f"dcp{flatten}",
        )
        model, optimizer = sharded()
        fit(model, optimizer, range(8), my_half())
        dcp.save(
            dict(zip("mo", dsd.get_state_dict(model, optimizer, options=options), strict=True)),
            checkpoint_id=path,
        )
        fit(model, optimizer, range(8, 14), my_half())
        resumed = resume(*sharded(seed=1), path, options, my_half())
        torch.testing.assert_close(
            whole(resumed.parameters()), whole(model.parameters()), rtol=0, atol=0
        )


def resume(model, optimizer, path, options=None, part=slice(None), steps=range(8, 14)):
    weights, state = dsd.get_state_dict(model, optimizer, options=options)
    dcp.load(loaded := {"m": weights, "o": state}, checkpoint_id=path)
    dsd.set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["m"],
        optim_state_dict=loaded["o"],
        options=options,
    )
    return fit(model, optimizer, steps, part)


def overwritten_weights(folder):
    """They are kept after a distributed resume, and one from version 1 is the same run."""
    for version in 1, 2:
        model, optimizer = sharded()
        fit(model, optimizer, range(8), my_half())
        saved = dict(zip("mo", dsd.get_state_dict(model, optimizer), strict=True))
        if version == 1:
            saved["o"]["param_groups"][0]["format_version"] = 1
        dcp.save(saved, checkpoint_id=folder / f"version{version}")
        assert_as_one_process(resume(*sharded(1), folder / f"version{version}", part=my_half()))

    model, optimizer = sharded(seed=1)
    resume(model, optimizer, folder / "version2", steps=())
    model.load_state_dict(sharded(seed=2)[0].state_dict())
    loaded = list(network(seed=2).parameters())
    for param, value in zip(model.parameters(), loaded, strict=True):
        param.data.mul_(100), value.data.mul_(100)
    with optimizer.slow_weights():
        torch.testing.assert_close(whole(model.parameters()), loaded, rtol=0, atol=0)
    fit(model, optimizer, range(8, 14), my_half())
    torch.testing.assert_close(whole(model.parameters()), loaded, rtol=0, atol=1)


def asking_for_state(folder):
    model, optimizer = sharded(seed=1)
    dsd.get_optimizer_state_dict(model, optimizer)
    model.load_state_dict(sharded()[0].state_dict())
    assert_as_one_process(fit(model, optimizer, part=my_half()))


def bf16_replicas(folder):
    torch.manual_seed(dist.get_rank())
    (param,) = parameters([(5, 37)], dtype=torch.bfloat16)
    optimizer = Ranger([param], state_dtype=torch.bfloat16, compile=True)
    for t in range(14):
        (param.grad,) = gradients([param], t)
        optimizer.step()
    both = [None, None]
    dist.all_gather_object(both, [param.detach(), optimizer.state[param]])
    torch.testing.assert_close(*both, rtol=0, atol=0)


def fsdp1(folder):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match=r"fully_shard.*use_gc=False"):
            Ranger(model.parameters())
        with pytest.raises(ValueError, match="other reductions"):
            Ranger(model.parameters(), use_gc=False, rule=rules.TOTALS)
        fit(model, Ranger(model.parameters(), use_gc=False, **OPTIONS), range(7), my_half())


def clipped(folder):
    alone = network()
    reference, norms = Ranger(alone.parameters(), **OPTIONS), []
    reference.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(alone.parameters(), 0.05))
    )
    fit(alone, reference)
    mesh, plan = init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for compile in True, False:
        stacks = [  # each with its part of a batch, and the step's all-reduces
            (nn.parallel.DistributedDataParallel(network()), my_half(), 0),
            (fully_shard(network(), mesh=mesh), my_half(), 1),
            (parallelize_module(network(), mesh, plan), slice(None), 2),  # one is for split rows
        ]
        for model, part, count in stacks:
            optimizer = Ranger(model.parameters(), lr=0.5, compile=compile, max_grad_norm=0.05)
            fit(model, optimizer, part=part)
            torch.testing.assert_close(optimizer.grad_norm.float(), norms[-1])
            if count:  # one rank's infinity stops them all
                sharding.local(next(model.parameters()).grad)[0] *= 1e38 ** (2 * dist.get_rank())
                optimizer.step()
                assert optimizer.skipped_steps == 1
            torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))
            fit(model, optimizer, [14], part)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
                optimizer.step()
            assert reduce.call_count == count
    assert min(norms) > 0.05


def clipping_a_part_is_refused(folder):
    model = network()
    with pytest.raises(ValueError, match="a part of the model"):
        ZeroRedundancyOptimizer(model.parameters(), Ranger, max_grad_norm=1.0)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), Ranger)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    for _ in range(2):
        with pytest.raises(ValueError, match="a part of the model"):
            fit(model, optimizer, [0])
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="max_grad_norm"):
        Ranger(model.parameters(), use_gc=False, max_grad_norm=1.0)


SCENARIOS = ddp, zero, fsdp2, fsdp2_compiled_step, tensor_parallel, split_rows, checkpoint
SCENARIOS += zero_from_another_ranger, rows_split_twice, asking_for_state, bf16_replicas, fsdp1
SCENARIOS += reductions_go_by_the_global_tensor, checkpoint_of_a_rule, overwritten_weights
SCENARIOS += clipped, clipping_a_part_is_refused


def main(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    for scenario in SCENARIOS:
        try:
            scenario(folder)
            outcome = "ok"
        except Exception:
            outcome = traceback.format_exc()
        (folder / f"{scenario.__name__}.{rank}").write_text(outcome)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort a normal shutdown, with any optimizer


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (Path(sys.argv[1]),), nprocs=2)
