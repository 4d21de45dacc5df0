"""Gives each rank a GPU, or the simulation if REHEARSAL is 1. ROUTE is `nccl` or `staged`."""

import atexit
import os
from collections import Counter
from functools import cache

import torch

from hvdbind.transports import nccl

REHEARSING = os.environ.get("REHEARSAL") == "1"
CYCLES_PER_SECOND = 1_500_000_000  # about a card's clock

calls = Counter()  # into NCCL, by the collective's name, and "communicators"
options = []  # of torch's group behind each communicator

if REHEARSING:
    from harness import simulated_gpu


def over_nccl():
    return os.environ["ROUTE"] == "nccl"


@cache
def take_card(rank, size):
    """Ranks on one card are staged, unless NCCL is told that they are on different hosts."""
    if REHEARSING:
        simulated_gpu.install()
    cards = torch.cuda.device_count()
    if over_nccl() and cards < size:
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    _count_calls()
    if REHEARSING:
        return simulated_gpu.DEVICE
    device = torch.device("cuda", rank % cards if over_nccl() else 0)
    torch.cuda.set_device(device)
    return device


def _count_calls():
    queue, connect = nccl._queue, nccl.Communicator.connect

    def counted_queue(collective, *arguments):
        calls[collective.__name__] += 1
        queue(collective, *arguments)

    def counted_connect(communicator, address):
        connect(communicator, address)
        calls["communicators"] += 1
        options.append(communicator._group.options)

    nccl._queue, nccl.Communicator.connect = counted_queue, counted_connect
    if path := os.environ.get("NCCL_CALLS_FILE"):
        atexit.register(_note_calls, path)


def _note_calls(path):
    """For the report of `make gpu`. Each communicator's set-up makes one call of its own."""
    with open(path, "a") as file:
        file.write(f"{sum(calls.values()) - 2 * calls['communicators']}\n")


def start_own_nccl_group(rank, size):
    """As a program would, with torch.distributed. Returns a function that sums in place."""
    dist = torch.distributed
    store = dist.FileStore("own-store", size)
    dist.init_process_group(
        "gloo" if REHEARSING else "nccl", store=store, rank=rank, world_size=size
    )
    if not REHEARSING:
        return dist.all_reduce
    dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = "cuda:nccl"
    group = dist.ProcessGroupNCCL(store, rank, size, None, is_the_programs=True)
    return lambda tensor: group.allreduce([tensor]).wait()


def keep_busy(seconds):
    """Queues a kernel of about that length on the current stream."""
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def spent():
    """All counts so far. Only the simulation has those of kernels, bytes and waits."""
    return calls + (simulated_gpu.counts if REHEARSING else Counter())


def take_hazards():
    """What the simulation has found since the last call."""
    if not REHEARSING:
        return []
    found, simulated_gpu.hazards[:] = list(simulated_gpu.hazards), []
    return found
