"""Each library's collectives on torch tensors, as calls that are ready to be timed.

A call returns its result. Gloo and MPI write theirs into memory that is allocated once, as their
interfaces allow. Horovod's interface, and so hvdbind's, returns a new tensor each time.
"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Union

import torch
import torch.distributed as dist
from timing import Work, start_hvd
from torch import Tensor


def start_torch_distributed(backend: str) -> None:
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group(backend, (Path.cwd() / "store").as_uri(), rank=rank, world_size=size)


class Hvd:
    def __init__(self, peer: str) -> None:
        self.hvd = start_hvd(peer, "torch")
        self.rank, self.size = self.hvd.rank(), self.hvd.size()

    def allreduce(self, tensor: Tensor) -> Work:
        allreduce, op = self.hvd.allreduce_, self.hvd.Sum
        return lambda: allreduce(tensor, name="x", op=op)

    def allreduce_async(self, tensor: Tensor) -> Work:
        start, wait, op = self.hvd.allreduce_async_, self.hvd.synchronize, self.hvd.Sum
        return lambda: wait(start(tensor, name="x", op=op))

    def allreduce_all(self, tensors: list[Tensor]) -> Work:
        hvd, named = self.hvd, {f"x.{n}": tensor for n, tensor in enumerate(tensors)}

        def work() -> None:
            for handle in [hvd.allreduce_async_(t, name=n, op=hvd.Sum) for n, t in named.items()]:
                hvd.synchronize(handle)

        return work

    def broadcast(self, tensor: Tensor) -> Work:
        return partial(self.hvd.broadcast_, tensor, 0, name="x")

    def allgather(self, tensor: Tensor) -> Work:
        return partial(self.hvd.allgather, tensor, name="x")

    def reducescatter(self, tensor: Tensor) -> Work:
        return partial(self.hvd.reducescatter, tensor, name="x", op=self.hvd.Sum)

    def alltoall(self, tensor: Tensor) -> Work:
        return partial(self.hvd.alltoall, tensor, name="x")

    def messages(self, tensor: Tensor, peer: int) -> tuple[Work, Work]:
        return partial(self.hvd.send, tensor, peer), partial(self.hvd.recv, peer)


class Gloo:
    def __init__(self, peer: str) -> None:
        start_torch_distributed("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def allreduce(self, tensor: Tensor) -> Work:
        return partial(dist.all_reduce, tensor)

    def allreduce_async(self, tensor: Tensor) -> Work:
        return lambda: dist.all_reduce(tensor, async_op=True).wait()

    def allreduce_all(self, tensors: list[Tensor]) -> Work:
        return lambda: [op.wait() for op in [dist.all_reduce(t, async_op=True) for t in tensors]]

    def broadcast(self, tensor: Tensor) -> Work:
        return _giving(tensor, partial(dist.broadcast, tensor, 0))

    def allgather(self, tensor: Tensor) -> Work:
        result = torch.empty(len(tensor) * self.size)
        return _giving(result, partial(dist.all_gather, list(result.chunk(self.size)), tensor))

    def reducescatter(self, tensor: Tensor) -> Work:
        result = torch.empty(len(tensor) // self.size)
        return _giving(result, partial(dist.reduce_scatter, result, list(tensor.chunk(self.size))))

    def alltoall(self, tensor: Tensor) -> Work:
        result = torch.empty_like(tensor)
        return _giving(result, partial(dist.all_to_all_single, result, tensor))

    def messages(self, tensor: Tensor, peer: int) -> tuple[Work, Work]:
        result = torch.empty_like(tensor)
        return partial(dist.send, tensor, peer), _giving(result, partial(dist.recv, result, peer))


class Mpi:
    def __init__(self, peer: str) -> None:
        from mpi4py import MPI

        assert peer in ("MPI", MPI.get_vendor()[0]), f"mpi4py has loaded {MPI.get_vendor()}"
        self.mpi, self.world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size

    def allreduce(self, tensor: Tensor) -> Work:
        allreduce, in_place, array = self.world.Allreduce, self.mpi.IN_PLACE, tensor.numpy()
        return lambda: allreduce(in_place, array)

    def allreduce_async(self, tensor: Tensor) -> Work:
        start, in_place, array = self.world.Iallreduce, self.mpi.IN_PLACE, tensor.numpy()
        return lambda: start(in_place, array).Wait()

    def allreduce_all(self, tensors: list[Tensor]) -> Work:
        """One after another, which is quicker in MPI than all at once."""
        calls = list(map(self.allreduce, tensors))
        return lambda: [call() for call in calls]

    def broadcast(self, tensor: Tensor) -> Work:
        return _giving(tensor, partial(self.world.Bcast, tensor.numpy(), 0))

    def allgather(self, tensor: Tensor) -> Work:
        return self._into(len(tensor) * self.size, self.world.Allgather, tensor)

    def reducescatter(self, tensor: Tensor) -> Work:
        return self._into(len(tensor) // self.size, self.world.Reduce_scatter_block, tensor)

    def alltoall(self, tensor: Tensor) -> Work:
        return self._into(len(tensor), self.world.Alltoall, tensor)

    def messages(self, tensor: Tensor, peer: int) -> tuple[Work, Work]:
        result = torch.empty_like(tensor)
        receive = partial(self.world.Recv, result.numpy(), peer)
        return partial(self.world.Send, tensor.numpy(), peer), _giving(result, receive)

    def _into(self, length: int, collective: Work, tensor: Tensor) -> Work:
        result = torch.empty(length)
        return _giving(result, partial(collective, tensor.numpy(), result.numpy()))


def _giving(result: Tensor, call: Work) -> Work:
    return lambda: (call(), result)[1]


Peer = Union[Hvd, Gloo, Mpi]
_KINDS = {"hvdbind": Hvd, "horovod": Hvd, "Gloo": Gloo, "MPI": Mpi, "MPICH": Mpi, "Open MPI": Mpi}


def start_peers(names: list[str]) -> dict[str, Peer]:
    return {name: _KINDS[name](name) for name in names}
