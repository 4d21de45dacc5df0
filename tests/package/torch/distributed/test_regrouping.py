"""DDP in an elastic job must equal one process that takes the same batches."""

import pytest

from harness.programs import HVDRUN
from harness.resizing import run_resizing

pytestmark = [pytest.mark.engines("shm"), pytest.mark.slow]

START = """
    import os, torch, torch.distributed as dist, hvdbind.torch as hvd, hvdbind.torch.distributed
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel
    from harness.elastic import die_if_due
    from harness.resizing import SIZES, await_size_of
    from harness.sharding import in_one_process, take_step
    from harness.torch_training import make_model, momentum_sgd

    hvd.init()
    print("started", flush=True)
    seed = int(os.environ["HVDBIND_WORKER"])

    def run(state, function):
        hvd.elastic.run(function)(state)
        torch.testing.assert_close(inner.state_dict(), in_one_process(momentum_sgd, len(SIZES)))
        print("as one process")
    """

OUTSIDE = """
    dist.init_process_group("hvdbind")
    inner = make_model(seed)
    # Its buckets have one shape at first and another later, which a new worker must keep up with.
    model = DistributedDataParallel(inner, bucket_cap_mb=1e-4, **eval(os.environ["OPTIONS"]))
    bystander = DistributedDataParallel(make_model(seed))
    calls = []

    def hook(group, bucket):
        calls.append(hvd.size())
        return default_hooks.allreduce_hook(group, bucket)

    if "HOOK" in os.environ:
        model.register_comm_hook(dist.group.WORLD, hook)
    optimizer = momentum_sgd(model.parameters())
    dist.barrier()

    def train(state):
        pair = dist.new_group([0, 1])
        if hvd.rank() < 2:
            dist.barrier(pair)
        while state.step < len(SIZES):
            await_size_of(hvd, state, state.step)
            assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
            calls.clear()
            take_step(model, optimizer, state.step)
            assert bool(calls) == ("HOOK" in os.environ)
            torch.testing.assert_close(bystander.module.state_dict(), make_model().state_dict())
            state.step += 1
            state.commit()

    run(hvd.elastic.TorchState(model, optimizer, step=0), train)
    """


@pytest.mark.parametrize(
    "variables",
    [
        {"OPTIONS": "dict(gradient_as_bucket_view=True)", "HVDBIND_OVERLAP": "0"},
        {"OPTIONS": "dict(static_graph=True)", "HOOK": "1", "HVDBIND_OVERLAP": "1"},
    ],
    ids=["plain", "hook"],
)
def test_a_model_from_before_the_function_follows_the_job(programs, variables):
    ran = run_resizing(programs, START + OUTSIDE, **variables)
    assert ran.stdout.count("as one process") == 2
    assert ran.stdout.count("started") == 4  # so nobody has started again


def test_the_function_may_make_the_group_and_the_model_itself(programs):
    source = """
    inner = make_model(seed)
    optimizer = momentum_sgd(inner.parameters())

    def train(state):
        dist.init_process_group("nccl", rank=int(os.environ["RANK"]), world_size=hvd.size())
        model = state.keep = DistributedDataParallel(inner)
        while state.step < len(SIZES):
            die_if_due(state.step)
            take_step(model, optimizer, state.step)
            state.step += 1
            if state.step % 2 == 0:
                state.commit()

    run(hvd.elastic.TorchState(inner, optimizer, step=0), train)
    """
    command = [*HVDRUN, "-np", "3", "--min-np", "1", "--as-torch", *programs.script(START + source)]
    assert programs.run(command, DEATHS="0@3 2@7").stdout.count("as one process") == 1


def test_powersgd_goes_on_with_a_new_worker_whose_early_collective_is_refused(programs):
    source = """
    import pytest
    dist.init_process_group("hvdbind")
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 2)
    model = DistributedDataParallel(torch.nn.Sequential(*layers).double())
    compression = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(compression, powerSGD_hook.powerSGD_hook)
    optimizer = momentum_sgd(model.parameters())
    if seed == 2:
        with pytest.raises(RuntimeError, match="Move it into the function"):
            dist.all_reduce(torch.ones(1))

    @hvd.elastic.run
    def train(state):
        while state.step < 8:
            die_if_due(state.step)
            take_step(model, optimizer, state.step)
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    torch.testing.assert_close(*hvd.allgather_object(model.state_dict()), rtol=0, atol=0)
    assert compression.error_dict and compression.iter == 4
    """
    flags = ["-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0", "0"]
    ran = programs.run([*HVDRUN, *flags, *programs.script(START + source)], DEATHS="0@4")
    assert ran.stderr.count("is lost") == 1
