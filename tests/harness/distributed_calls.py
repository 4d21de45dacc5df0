"""Each of torch.distributed's calls with each of its arguments, to be made on two backends.

A case takes a `Side`, and returns what this rank has got. It runs on every torch, with no pytest.
"""

import inspect
import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, distributed_c10d

CASES = {}
NUMBERS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def takes(function, argument):
    return argument in inspect.signature(function).parameters


class Side:
    """One rank of a group. Odd ranks make the async form, which must pair with the blocking one."""

    def __init__(self, group):
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.last = dist.get_global_rank(group, self.size - 1)
        self.is_last, self.is_gloo = self.rank == self.size - 1, dist.get_backend(group) == "gloo"

    def values(self, *shape, dtype=torch.float32, rank=None):
        """Small enough for exact sums and products in every dtype."""
        generator = torch.Generator().manual_seed(self.rank if rank is None else rank)
        return torch.randint(0, 4, shape, generator=generator).to(dtype)

    def blanks(self, *shape, dtype=torch.float32):
        return [torch.full(shape, 9).to(dtype) for _ in range(self.size)]

    def peer(self, step):
        return dist.get_global_rank(self.group, (self.rank + step) % self.size)

    def __call__(self, function, output, *arguments, **options):
        is_async = bool(self.rank % 2)
        work = function(output, *arguments, **options, group=self.group, async_op=is_async)
        assert (work is not None) == is_async
        if is_async:
            work.wait()
        return output


def case(function):
    CASES[function.__name__] = function


def compare(name, ours, gloo):
    results = [CASES[name](Side(group)) for group in (ours, gloo)]
    torch.testing.assert_close(*results, rtol=0, atol=0, msg=lambda text: f"{name}: {text}")


def reductions():
    for op in ["SUM", "PRODUCT", "MIN", "MAX"]:
        yield from ((getattr(ReduceOp, op), dtype) for dtype in NUMBERS + INTEGERS)
    for op in ["BAND", "BOR", "BXOR"]:
        yield from ((getattr(ReduceOp, op), dtype) for dtype in INTEGERS)


@case
def all_reduce(on):
    return [on(dist.all_reduce, on.values(2, 3, dtype=dtype), op) for op, dtype in reductions()]


@case
def all_reduce_of_odd_tensors(on):
    tensors = [on.values(), on.values(0, 2), on.values(3, 4).T, on.values(3, dtype=torch.complex64)]
    tensors += [on.values(6).view(2, 3) if on.rank else on.values(6), on.values(2).requires_grad_()]
    flags = on(dist.all_reduce, on.values(9, dtype=torch.bool), ReduceOp.MIN)
    return [flags, *(on(dist.all_reduce, tensor) for tensor in tensors)]


@case
def all_reduce_of_a_sparse_tensor(on):
    return on(dist.all_reduce, on.values(5, 2).to_sparse(1)).coalesce()


@case
def coalesced_forms(on):
    tensors, gathered = [on.values(2), on.values(3, 1)], list(zip(on.blanks(2), on.blanks(3, 1)))
    on(dist.all_gather_coalesced, list(map(list, gathered)), tensors)
    return [on(dist.all_reduce_coalesced, tensors, ReduceOp.MAX), gathered]


@case
def reduce(on):
    totals = [on(dist.reduce, on.values(3, dtype=dtype), on.last, op) for op, dtype in reductions()]
    if takes(dist.reduce, "group_dst"):
        totals.append(on(dist.reduce, on.values(3), group_dst=on.size - 1))
    return totals * on.is_last


@case
def broadcast(on):
    tensors = [on.values(3, dtype=dtype) for dtype in [*NUMBERS, *INTEGERS, torch.bool]]
    tensors += [on.values(3, 4).T, on.values(1).view([1] * on.is_last), on.values(0)]
    results = [on(dist.broadcast, tensor, on.last) for tensor in tensors]
    if takes(dist.broadcast, "group_src"):
        results.append(on(dist.broadcast, on.values(3), group_src=0))
    return results


@case
def all_gather(on):
    shapes = [(), (3,), (2, 3)]
    lists = [on(dist.all_gather, on.blanks(*shape), on.values(*shape)) for shape in shapes]
    complex_parts = on.blanks(2, dtype=torch.complex64)
    lists.append(on(dist.all_gather, complex_parts, on.values(2, dtype=torch.complex64)))
    return [*lists, on(all_gather_single, torch.empty(2 * on.size, 3), on.values(2, 3))]


@case
def gather_and_scatter(on):
    parts = on.blanks(2, 3) if on.is_last else None
    on(dist.gather, on.values(2, 3), parts, on.last)
    rows = list(on.values(on.size, 2, 3)) if on.is_last else None
    if hasattr(dist, "gather_single") and not on.is_gloo:  # which lacks it
        whole = on(
            partial(dist.gather_single, on.values(2, 3)), torch.zeros(on.size, 2, 3), on.last
        )
        assert not on.is_last or torch.equal(whole, torch.stack(parts))
    return [parts or [], on(dist.scatter, torch.empty(2, 3), rows, on.last)]


@case
def reduce_scatter(on):
    """Some versions of Gloo take every op for SUM here."""

    def share(op, dtype):
        whole = on.values(2 * on.size, 3, dtype=dtype)
        if on.is_gloo and op != ReduceOp.SUM:
            return on(dist.all_reduce, whole, op).chunk(on.size)[on.rank]
        return on(reduce_scatter_single, torch.empty(2, 3, dtype=dtype), whole, op)

    return [share(op, dtype) for op, dtype in reductions()]


@case
def all_to_all_single(on):
    sent, received = ([(on.rank + other) % 3 for other in range(on.size)] for _ in range(2))
    uneven = torch.empty(sum(received), 2), on.values(sum(sent), 2), received, sent
    even = torch.empty(on.size, 2, 3), on.values(on.size, 2, 3)
    return [on(dist.all_to_all_single, *arguments) for arguments in (even, uneven)]


@case
def objects(on):
    own, group = [on.rank] * (on.rank + 1), on.group
    everyone, gathered = [None] * on.size, [None] * on.size if on.is_last else None
    dist.all_gather_object(everyone, own, group)
    dist.gather_object(own, gathered, on.last, group)
    dist.broadcast_object_list(roots := [own, on.rank], on.last, group)
    dist.scatter_object_list(share := [None], everyone if on.is_last else None, on.last, group)
    if on.is_last:
        dist.send_object_list([own, 7], on.peer(1), group)
    message = [0, 0]
    source = on.rank or dist.recv_object_list(message, on.last, group)
    return [everyone, gathered or [], roots, share, message, source]


@case
def messages(on):
    received = [torch.empty(6), torch.empty(2, 3), torch.empty(2, dtype=torch.complex64)]
    sent = [on.values(3, 2), on.values(2, 3) + 1, on.values(2, dtype=torch.complex64)]
    works = [dist.isend(each, on.peer(1), on.group, tag) for tag, each in enumerate(sent)]
    works += [dist.irecv(received[tag], on.peer(-1), on.group, tag) for tag in (2, 1, 0)]
    received.append(torch.empty(4))
    batch = [
        dist.P2POp(dist.irecv, received[-1], on.peer(1), on.group, tag=3),
        dist.P2POp(dist.isend, on.values(4), on.peer(-1), on.group, tag=3),
    ]
    assert all(work.wait() for work in works + dist.batch_isend_irecv(batch))
    return received


@case
def messages_from_any_rank(on):
    """Each rank's first is sent before any recv, and one is asked for by its source."""
    first, got = dist.get_global_rank(on.group, 0), {}
    for number in range(3 * bool(on.rank)):
        dist.send(on.values(2) + number, first, on.group, tag=5)
    time.sleep(0.05)
    for turn in range(3 * (on.size - 1) * (not on.rank)):
        source = dist.recv(tensor := torch.empty(2), on.last if turn == 1 else None, on.group, 5)
        got.setdefault(source, []).append(tensor)
    return got


@case
def barriers(on):
    tensor = on.values(2)
    dist.all_reduce(tensor, group=on.group, async_op=True)
    dist.barrier(on.group, async_op=True).wait()
    dist.barrier(on.group)
    dist.monitored_barrier(on.group, timedelta(seconds=100), wait_all_ranks=True)
    return tensor


@case
def works(on):
    work = dist.all_reduce(tensor := on.values(3), group=on.group, async_op=True)
    following = work.get_future().then(lambda done: done.value()[0] + 1)
    assert work.wait(timedelta(seconds=100)) and work.is_completed()
    parts = on.blanks(2)
    gathering = dist.all_gather(parts, on.values(2), on.group, async_op=True)
    return [tensor, following.wait(), work.result(), gathering.get_future().wait()]


@case
def queries(on):
    ranks = dist.get_process_group_ranks(on.group)
    return [on.rank, on.size, ranks, [dist.get_group_rank(on.group, rank) for rank in ranks]]


@case
def functional_collectives(on):
    from torch.distributed import _functional_collectives as functional

    gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
    results = [
        functional.all_reduce(on.values(3), "max", on.group),
        gather(on.values(2, 2), 0, on.group),
        functional.broadcast(on.values(3), 0, on.group),
        functional.all_to_all_single(on.values(on.size), None, None, on.group),
    ]
    return [result + 0 for result in results]


@case
def collectives_with_gradients(on):
    from torch.distributed.nn import functional

    own = on.values(3).requires_grad_()
    total = functional.all_reduce(own * own, group=on.group)
    (total * on.values(3, rank=on.rank + 5)).sum().backward()
    return [total.detach(), own.grad]


@case
def a_coalescing_block(on):
    tensors = [on.values(2), on.values(3)]
    with distributed_c10d._coalescing_manager(on.group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=on.group)
    return tensors
