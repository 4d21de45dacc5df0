"""The checks of the backend for torch.distributed on one torch, with its Gloo as the oracle."""

import importlib
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from harness.torch_training import batch, make_model, momentum_sgd, train

# In torch 2.4, freeing a Gloo group holds the GIL and waits for threads that may still need it.
_kept = []


def with_ddp(group, **options):
    model = DistributedDataParallel(make_model(dist.get_rank()), process_group=group, **options)
    with model.join(divide_by_initial_world_size=False):
        train(
            model, momentum_sgd(model.parameters()), [dist.get_rank()], range(2 + dist.get_rank())
        )
    return model.state_dict()


def with_a_hook_and_zero(group):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(make_model(), process_group=group, find_unused_parameters=True)
    model.register_comm_hook(group, fp16_compress_hook)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1)
    train(model, zero, [dist.get_rank()])
    return model.state_dict()


def with_fsdp2(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_model(), mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = momentum_sgd(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        inputs, targets = batch(dist.get_rank(), step)
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def check():
    try:
        if not hasattr(dist.Backend, "_ensure_backend_registered"):  # from its entry point
            importlib.import_module("hvdbind.torch.distributed")
    except ImportError as error:
        assert torch.__version__ < (2, 4) and "needs torch 2.4" in str(error)
        return
    from harness.distributed_calls import CASES, compare

    dist.init_process_group("hvdbind", timeout=timedelta(minutes=5))
    ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    _kept.append(gloo)
    for name in CASES:
        compare(name, ours, gloo)
    for training in (
        with_ddp,
        partial(with_ddp, find_unused_parameters=True),
        with_a_hook_and_zero,
    ):
        torch.testing.assert_close(training(ours), training(gloo))
    if torch.__version__ >= (2, 7):  # before which it needs a GPU
        torch.testing.assert_close(with_fsdp2(ours), in_one_process())
    dist.destroy_process_group()


def in_one_process():
    model = make_model()
    train(model, momentum_sgd(model.parameters()), range(dist.get_world_size()))
    return model.state_dict()
