"""Gloo in NCCL's place. A collective ends only when every member's stream has come to it."""

import math
import time
from types import SimpleNamespace

import torch

from harness.simulated_gpu import streams, tensors

GARBAGE_AFTER_SECONDS = 20  # no test waits that long for a result, so it is one that is aborted
QUEUED = SimpleNamespace(wait=lambda: True)


class Group:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = torch.distributed.ProcessGroupGloo(store, rank, size)
        self._delays = []

    def allreduce(self, both):
        return self._queue("allreduce", both[0], both[0], both)

    def reduce(self, both, options):
        return self._queue("reduce", both[0], both[0], both, options)

    def broadcast(self, both, options):
        return self._queue("broadcast", both[0], both[0], both, options)

    def _allgather_base(self, target, source):
        return self._queue("_allgather_base", target, source, target, source)

    def _reduce_scatter_base(self, target, source):
        return self._queue("_reduce_scatter_base", target, source, target, source)

    def alltoall_base(self, target, source, *counts_and_options):
        return self._queue("alltoall_base", target, source, target, source, *counts_and_options)

    def _queue(self, name, target, source, *arguments):
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in (target, source)):
            raise RuntimeError("Tensors must be CUDA, dense and contiguous.")
        tensors.launch(name, [source], [target])
        with torch._C._DisableTorchDispatch():
            end = torch.tensor(streams.current().busy_until(), dtype=torch.float64)
            try:
                self._gloo.allreduce(end, torch.distributed.ReduceOp.MAX).wait()
                getattr(self._gloo, name)(*arguments).wait()
            except RuntimeError:  # a peer has gone, which NCCL would not notice
                end.fill_(math.inf)
            if end.item() > time.monotonic() + GARBAGE_AFTER_SECONDS:
                target.view(-1).view(torch.uint8).fill_(tensors.GARBAGE)
            self._delays.append(streams.current().delay(end.item()))
        return QUEUED

    def shutdown(self):
        if any(delay.end > time.monotonic() for delay in self._delays):
            streams.hazards.append("a communicator was shut down with work queued")

    def abort(self):
        for delay in self._delays:
            delay.end = 0
