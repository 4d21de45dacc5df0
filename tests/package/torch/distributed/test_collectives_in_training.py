"""torch's ways to share out a model, on our backend, against the weights of one process."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from harness.examples import run_example
from harness.programs import HVDRUN
from harness.sharding import in_a_group, whole
from harness.torch_training import batch, make_model, momentum_sgd, train

pytestmark = pytest.mark.min_ranks(2)


def one_process(ranks, steps=range(3)):
    model = make_model()
    train(model, momentum_sgd(model.parameters()), ranks, steps)
    return model.state_dict()


@pytest.mark.parametrize("case", ["plain", "hook", "zero"])
@in_a_group
def test_ddp(hvd, case):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(make_model(seed=hvd.rank()))
    optimizer = momentum_sgd(model.parameters())
    if case == "hook":
        model.register_comm_hook(None, allreduce_hook)
    elif case == "zero":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, **optimizer.defaults
        )
    train(model, optimizer, [hvd.rank()])
    assert_close(model.module.state_dict(), one_process(range(hvd.size())))


@pytest.mark.parametrize("finds_unused", [False, True])
@in_a_group
def test_ddp_with_join(hvd, finds_unused):
    model = DistributedDataParallel(make_model(), find_unused_parameters=finds_unused)
    reference = make_model()
    with model.join(divide_by_initial_world_size=False):
        train(model, momentum_sgd(model.parameters()), [hvd.rank()], range(hvd.rank() + 1))
    optimizer = momentum_sgd(reference.parameters())
    for step in range(hvd.size()):
        train(reference, optimizer, range(step, hvd.size()), [step])
    assert_close(model.module.state_dict(), reference.state_dict())


def sharded(seed=0):
    model, mesh = make_model(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def train_sharded(model, ranks):
    optimizer = momentum_sgd(model.parameters())
    for step in range(3):
        inputs, targets = (torch.cat(part) for part in zip(*(batch(r, step) for r in ranks)))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


@in_a_group
def test_fsdp2(hvd):
    train_sharded(model := sharded(), [hvd.rank()])
    assert_close(whole(model), one_process(range(hvd.size())))


@in_a_group
def test_tensor_parallelism_on_one_dimension_of_a_mesh(hvd):
    from torch.distributed.tensor import parallel

    shape = (1, 2) if hvd.size() == 2 else (hvd.size(), 1)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
    layout = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train_sharded(model := parallel.parallelize_module(make_model(), mesh["model"], layout), [0])
    assert_close(whole(model), one_process([0]))


@in_a_group
def test_a_pipeline_of_two_stages(hvd):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    pair, rank = dist.new_group([0, 1]), hvd.rank()
    if rank > 1:
        return
    part = make_model()[2:] if rank else make_model()[:2]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"), group=pair)
    schedule = Schedule1F1B(stage, 5, torch.nn.functional.mse_loss)
    optimizer = momentum_sgd(part.parameters())
    for step in range(3):
        inputs, targets = batch(0, step)
        optimizer.zero_grad()
        schedule.step(target=targets) if rank else schedule.step(inputs)
        optimizer.step()
    expected = one_process([0])
    assert_close(part.state_dict(), {name: expected[name] for name in part.state_dict()})


@pytest.mark.min_ranks(3)
@in_a_group
def test_a_checkpoint_is_saved_on_two_ranks_and_loaded_on_three(hvd):
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import DeviceMesh

    pair = dist.new_group([0, 1])
    if hvd.rank() < 2:
        train_sharded(
            model := fully_shard(make_model(), mesh=DeviceMesh.from_group(pair, "cpu")),
            [hvd.rank()],
        )
        checkpoint.async_save(
            model.state_dict(), checkpoint_id="saved", process_group=pair
        ).result()
    dist.barrier()
    model = sharded(seed=1)
    checkpoint.load(model.state_dict(), checkpoint_id="saved")
    assert_close(whole(model), one_process(range(2)))


def test_the_example(hvd):
    if hvd.size() != 2:
        pytest.skip("one size is enough")
    run_example(hvd, "torch_sharded.py")


def test_lightning_2(programs):
    script = Path(__file__).with_name("use_lightning.py")
    ran = programs.run([*HVDRUN, "-np", "2", sys.executable, script])
    assert ran.stdout.count("all checks passed") == 2
