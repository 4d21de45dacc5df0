"""Jobs that end, stall or lose a rank with work on their cards."""

import textwrap
import time

import pytest

from harness.programs import VARIANTS, launcher

pytestmark = pytest.mark.native

START = """
import os, sys, time, torch, hvdbind.torch as hvd
from harness.cards import calls, keep_busy, take_card, take_hazards
hvd.init()
rank = hvd.rank()
device = take_card(rank, hvd.size())
own = torch.full([1000], rank + 1.0, device=device)
def add_up():
    return hvd.allreduce(own, op=hvd.Sum)
"""


@pytest.fixture
def run(programs, framework):
    if framework != "cuda-nccl":
        pytest.skip("these programs choose their own route")

    def run(source, status=0, flags=(), size=2, **variables):
        script = programs.script(START + textwrap.dedent(source))
        command = [*launcher(programs.engine, size), *flags, *script]
        return programs.run(command, status, **{**VARIANTS[framework], **variables})

    return run


def test_a_clean_exit_with_work_queued_leaves_the_peer_its_result(run):
    ran = run("""
        add_up()
        keep_busy(rank * 2)
        result = add_up()
        if rank == 0:
            print("saved", result.unique().tolist(), calls["communicators"])
        """)
    assert "saved [3.0] 1" in ran.stdout and "hvdbind:" not in ran.stderr


def test_a_rank_that_dies_inside_nccl_ends_its_peer(run):
    started = time.monotonic()
    ran = run(
        """
        add_up().sum().item()
        keep_busy(rank * 100)
        result = add_up()
        hvd.barrier()
        if rank:
            os._exit(0)  # after another status the launcher would be the one to end the peer
        print("saved", result[0].item())
        """,
        status=None,
    )
    assert "rank 0 ends, as its GPU waits in NCCL" in ran.stderr or "NCCL has failed" in ran.stderr
    assert "rank 1" in ran.stderr and "saved" not in ran.stdout
    assert time.monotonic() - started < 60


def test_a_stall_inside_nccl_is_reported_and_then_limited(run):
    ran = run(
        """
        from harness.clock import hurrying
        add_up().sum().item()
        keep_busy(rank * 100)
        with hurrying():
            print("saved", hvd.allreduce(own, name="late")[0].item())
        """,
        status=None,
        HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="200",
    )
    assert "late" in ran.stderr and "NCCL, among ranks" in ran.stderr
    assert "the GPU of rank 1, which is busy with earlier work" in ran.stderr
    assert "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in ran.stderr and "saved" not in ran.stdout


@pytest.mark.parametrize(
    ("sabotage", "variables", "reason"),
    [
        ("", {"HVDBIND_NCCL": "0"}, "HVDBIND_NCCL is 0"),
        ("torch.cuda.device_count = lambda: 2", {"ROUTE": "staged"}, "ranks share a card"),
        (
            "if rank: torch.distributed.ProcessGroupNCCL = None",
            {},
            "NCCL's set-up failed on rank 1",
        ),
        (
            "if rank: torch.distributed.TCPStore = lambda *_, **__: time.sleep(99)",
            {"HVDBIND_NCCL_SETUP_SECONDS": "1"},
            "NCCL's set-up failed on rank",
        ),
    ],
    ids=["switched off", "one card of two", "set-up fails", "set-up hangs"],
)
def test_rank_0_says_once_why_ops_are_staged(run, sabotage, variables, reason):
    ran = run(f"{sabotage}\nprint([add_up()[0].item() for _ in range(3)])", **variables)
    assert ran.stdout.count("[3.0, 3.0, 3.0]") == 2
    assert ran.stderr.count("go through host memory") == 1 and f"because {reason}" in ran.stderr


def test_only_ops_that_block_use_nccl_beside_a_group_of_the_programs_own(run):
    """Left to start when the ranks have agreed, the async op would be first only on rank 1."""
    ran = run("""
        from harness.cards import start_own_nccl_group
        from harness.torch_training import *
        add_up_in_place = start_own_nccl_group(rank, hvd.size())
        theirs = add_up()
        time.sleep(0.3 * rank)
        handle = hvd.allreduce_async(own, op=hvd.Sum)
        time.sleep(0.3 * rank)
        add_up_in_place(theirs)
        print("sums", hvd.synchronize(handle)[0].item(), theirs[0].item())

        ours, reference = twins(hvd, make=lambda: make_model().to(device))
        before = calls.copy()
        hvd.broadcast_parameters(ours[0].state_dict(), 0)
        for twin in (ours, reference):
            train(*twin)
        assert_same_weights(ours, reference)
        print(sorted((calls - before).items()))
        torch.distributed.destroy_process_group()
        """)
    assert ran.stdout.count("sums 3.0 6.0") == 2
    assert ran.stdout.count("[('allreduce', 3), ('broadcast', 4)]") == 2
    assert ran.stderr.count("because the program has a NCCL group of its own") == 1


def test_an_elastic_job_aborts_nccl_and_trains_on_with_a_new_communicator(run):
    ran = run(
        """
        from harness.torch_training import *
        model, reference = make_model().to(device), make_model().to(device)
        optimizer = hvd.DistributedOptimizer(plain_sgd(model.parameters()))
        state = hvd.elastic.TorchState(model, optimizer, sizes=[])

        @hvd.elastic.run
        def train_on(state):
            while (step := len(state.sizes)) < 5:
                dies = step == 3 and hvd.rank() == 2
                optimizer.zero_grad()
                loss_on(model, [hvd.rank()], step).backward()
                optimizer.step()
                keep_busy(100 * dies)
                hvd.allreduce_(model[0].bias.data)  # an average of equals, unless it is aborted
                if dies:
                    os.kill(os.getpid(), 9)
                state.sizes.append(hvd.size())
                state.commit()

        train_on(state)
        for step, size in enumerate(state.sizes):
            train(reference, plain_sgd(reference.parameters()), range(size), [step])
        assert_same_weights([model], [reference])
        print(state.sizes, calls["communicators"], take_hazards())
        """,
        flags=["--min-np", "2"],
        size=3,
    )
    assert ran.stdout.count("[3, 3, 3, 2, 2] 2 []") == 2
