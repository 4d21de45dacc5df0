"""For tests of the torch.distributed backend."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from harness.resizing import rows_for
from harness.torch_training import make_model


@contextmanager
def _group():
    import hvdbind.torch.distributed  # noqa: F401

    dist.init_process_group("hvdbind")
    try:
        yield
    finally:
        dist.destroy_process_group()


in_a_group = _group()  # a decorator, which makes the default group anew for each test


def adam(parameters):
    return torch.optim.Adam(parameters, 0.1)


def shard(kind):
    """A model and its Adam."""
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = torch.nn.parallel.DistributedDataParallel(make_model())
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = make_model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model, adam(model.parameters())


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in state.items()}


def take_step(model, optimizer, step, place=None):
    """On this rank's share of a batch that is the same at every size."""
    rows = rows_for(step, *(place or (dist.get_rank(), dist.get_world_size())))
    optimizer.zero_grad()
    (model(torch.from_numpy(rows).double()) - 1).square().mean().backward()
    optimizer.step()


def in_one_process(make_optimizer, steps, decay=1.0):
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        take_step(model, optimizer, step, (0, 1))
        optimizer.param_groups[0]["lr"] *= decay
    return model.state_dict()
