"""Which op meets which, and what happens when ranks disagree."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness.inputs import await_poll, total


def test_ops_match_by_name_in_any_order(hvd, fw):
    numbers = random.Random(hvd.rank()).sample(range(100), 100)
    inputs = {n: fw.tensor(np.full(n * n, n * (hvd.rank() + 1.0))) for n in numbers}
    handles = {n: hvd.allreduce_async(inputs[n], name=f"any.{n}", op=hvd.Sum) for n in numbers}
    for n, handle in handles.items():
        fw.check(hvd.synchronize(handle), np.full(n * n, n * total(hvd)))


def test_ops_come_from_any_thread(hvd, fw):
    def work(thread):
        for turn in range(10):
            tensor = fw.tensor(np.full(1 + 3000 * thread, (hvd.rank() + 1.0) * turn))
            result = hvd.allreduce(tensor, name=f"thread.{thread}", op=hvd.Sum)
            fw.check(result, np.full(1 + 3000 * thread, total(hvd) * turn))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.min_ranks(2)
def test_a_pending_op_blocks_neither_a_ready_one_nor_a_barrier(hvd, fw):
    def start():
        return hvd.allreduce_async(fw.tensor([hvd.rank() + 1.0]), name="pending", op=hvd.Sum)

    early = start() if hvd.rank() == 0 else None
    fw.check(hvd.allreduce(fw.tensor([hvd.rank()], "int32"), op=hvd.Max), [hvd.size() - 1])
    hvd.barrier()
    assert early is None or not hvd.poll(early)
    hvd.barrier()
    fw.check(hvd.synchronize(start() if early is None else early), [total(hvd)])


def test_an_op_completes_with_nobody_waiting(hvd, fw):
    tensor = fw.variable(np.full(100_000, hvd.rank() + 1.0))
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    await_poll(hvd, handle)
    fw.check(tensor, np.full(100_000, total(hvd)))
    hvd.synchronize(handle)


def test_a_barrier_waits_for_the_last_rank(hvd):
    mark = Path("reached the barrier")
    if hvd.rank() == hvd.size() - 1:
        time.sleep(0.1)
        mark.touch()
    hvd.barrier()
    assert mark.exists()


def test_a_name_is_scoped_to_its_kind_and_free_once_finished(hvd, fw):
    for length in [1, 5]:
        tensor = fw.tensor([hvd.rank() + 1.0] * length)
        starts = {
            total(hvd): lambda t: hvd.allreduce_async(t, name="shared", op=hvd.Sum),
            hvd.size() + 0.5: lambda t: hvd.broadcast_async(t + 0.5, hvd.size() - 1, name="shared"),
        }
        order = sorted(starts, reverse=hvd.rank() % 2)
        for expected, handle in [(key, starts[key](tensor)) for key in order]:
            fw.check(hvd.synchronize(handle), [expected] * length)


@pytest.mark.min_ranks(2)
def test_a_duplicate_name_fails_and_the_first_op_survives(hvd, fw):
    tensor = fw.tensor([hvd.rank() + 1.0])
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(tensor, name="twice", op=hvd.Sum)
        with pytest.raises(fw.duplicate, match=r"twice|same name"):
            hvd.allreduce_async(tensor * 100, name="twice", op=hvd.Sum)
    hvd.barrier()  # unnamed, so it also shows that the refusal left the counts in step
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(tensor, name="twice", op=hvd.Sum)
    fw.check(hvd.synchronize(handle), [total(hvd)])


@pytest.mark.native
@pytest.mark.parametrize("second", ["reducescatter_async", "reducescatter"])
def test_a_duplicate_name_fails_even_if_the_first_op_has_just_ended(hvd, fw, second):
    """A name is taken for 50 ms, so a rank that a busy machine holds up for longer tries again."""
    if fw.name == "mxnet" and second == "reducescatter":
        pytest.skip("MXNet queues its plain ops behind any of the same name")
    tensor, is_last = fw.tensor([hvd.rank() + 1.0] * hvd.size()), hvd.rank() == hvd.size() - 1
    was_quick = False
    while not hvd.broadcast_object(was_quick, hvd.size() - 1):
        handle = None if is_last else hvd.reducescatter_async(tensor, name="a", op=hvd.Sum)
        hvd.barrier()
        if is_last:
            began = time.monotonic()
            handle = hvd.reducescatter_async(tensor, name="a", op=hvd.Sum)
            time.sleep(0.005)
            if was_quick := time.monotonic() - began < 0.02:
                with pytest.raises(fw.duplicate, match="Duplicate name"):
                    getattr(hvd, second)(tensor, name="a", op=hvd.Sum)
        fw.check(hvd.synchronize(handle), [total(hvd)])


@pytest.mark.native
@pytest.mark.frameworks("numpy", "torch", "tensorflow", "jax")
def test_a_name_is_free_once_the_program_can_know_that_its_op_has_ended(hvd, fw):
    def poll_without_a_pause(handle):
        while not hvd.poll(handle):
            time.sleep(0)

    def run_a_later_op(_):
        hvd.allreduce(fw.tensor([1.0]))

    handles = []
    for learn in [poll_without_a_pause, run_a_later_op, lambda _: hvd.barrier(), hvd.synchronize]:
        tensor = fw.tensor([hvd.rank() + 1.0])
        handles.append(hvd.allreduce_async(tensor, name="again", op=hvd.Sum))
        learn(handles[-1])
    fw.check(hvd.allreduce(tensor, name="again", op=hvd.Sum), [total(hvd)])
    for handle in handles[:-1]:
        fw.check(hvd.synchronize(handle), [total(hvd)])


def disagree(hvd, fw, about):
    """Rank 1 is the odd one out."""
    odd, tensor = hvd.rank() == 1, fw.tensor([[1.0, 2.0]], "float32")
    name = f"about {about}"
    if about == "dtype":
        return hvd.allreduce(fw.tensor([1], "float64" if odd else "float32"), name=name)
    if about == "shape":
        return hvd.allreduce(fw.tensor([[1], [2]], "float32") if odd else tensor, name=name)
    if about == "row shape":
        return hvd.allgather(fw.tensor([[1]], "float32") if odd else tensor, name=name)
    if about == "reduce op":
        return hvd.allreduce(tensor, op=hvd.Max if odd else hvd.Sum, name=name)
    if about == "root rank":
        return hvd.broadcast(tensor, int(odd), name=name)
    return hvd.allreduce(tensor, op=hvd.Sum, name=name, **{about: 2.0 if odd else 1.0})


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize(
    ("about", "usual", "odd"),
    [
        ("dtype", "float32", "float64"),
        ("shape", "[1, 2]", "[2, 1]"),
        ("row shape", "[any, 2]", "[any, 1]"),
        ("reduce op", "Sum", "Max"),
        ("root rank", "0", "1"),
        ("prescale_factor", "1.0", "2.0"),
        ("postscale_factor", "1.0", "2.0"),
    ],
)
def test_a_mismatch_fails_everywhere_and_the_job_goes_on(hvd, fw, about, usual, odd):
    with pytest.raises(fw.failure, match="Mismatched") as caught:
        fw.numpy(disagree(hvd, fw, about))
    if hvd.engine_name() != "horovod":
        for part in [f"'about {about}'", f"{usual} on rank", f"{odd} on rank 1"]:
            assert part in str(caught.value), caught.value
    fw.check(hvd.allreduce(fw.tensor([hvd.rank() + 1.0]), op=hvd.Sum), [total(hvd)])


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_different_unnamed_collectives_fail_on_each_rank(hvd, fw):
    with pytest.raises(fw.failure, match=r"Mismatched collective.*allgather on rank 1"):
        fw.numpy((hvd.allgather if hvd.rank() == 1 else hvd.allreduce)(fw.tensor([1.0])))


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_a_local_error_in_an_unnamed_op_reaches_the_peers(hvd, fw):
    odd = hvd.rank() == 1
    with pytest.raises(ValueError if odd else fw.failure, match="Invalid root rank 99"):
        fw.numpy(hvd.broadcast(fw.tensor([1.0]), 99 if odd else 0))
    fw.check(hvd.broadcast(fw.tensor([hvd.rank() + 7.0]), 0), [7])


@pytest.mark.native
def test_thousands_of_ops_with_long_names_may_be_in_flight(hvd, fw):
    """More than fits in shared memory at once."""
    numbers = random.Random(hvd.rank()).sample(range(1500), 1500)
    handles = {
        n: hvd.allreduce_async(fw.tensor([n + hvd.rank()], "int32"), name=f"{n:01000}", op=hvd.Min)
        for n in numbers
    }
    for n, handle in handles.items():
        fw.check(hvd.synchronize(handle), [n])
