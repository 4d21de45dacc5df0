"""One rank of the allreduce benchmark."""

from __future__ import annotations

import sys
from functools import partial
from typing import Callable

import torch
import torch.distributed as dist
from gloo import start_gloo
from timing import median_seconds, report, start_hvd

CASES = {
    "4 B": (4, 250),
    "64 KiB": (64 << 10, 100),
    "1 MiB": (1 << 20, 50),
    "64 MiB": (64 << 20, 4),
}

Prepare = Callable[[torch.Tensor], Callable[[], object]]


def start(peer: str) -> tuple[int, int, Prepare]:
    if peer == "gloo":
        return *start_gloo(), lambda tensor: partial(dist.all_reduce, tensor)
    if peer == "mpi4py":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        return world.rank, world.size, lambda t: partial(world.Allreduce, MPI.IN_PLACE, t.numpy())
    hvd = start_hvd(peer, "torch")
    return hvd.rank(), hvd.size(), lambda t: partial(hvd.allreduce_, t, name="x", op=hvd.Sum)


def main(peers: list[str]) -> None:
    started = {peer: start(peer) for peer in peers}
    seconds = {}
    for case, (nbytes, repeats) in CASES.items():
        pattern, work = torch.arange(nbytes // 4) % 251 + 1.0, {}
        for peer, (rank, size, prepare) in started.items():
            tensor = pattern * (rank + 1)
            work[peer] = prepare(tensor)
            work[peer]()
            assert torch.equal(tensor, pattern * (size * (size + 1) // 2)), f"{peer} is wrong"
            tensor.zero_()  # so that repeated sums do not overflow
        seconds[case] = median_seconds(work, repeats)
    report(rank, seconds)


if __name__ == "__main__":
    main(sys.argv[1:])
