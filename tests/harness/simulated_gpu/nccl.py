"""Gloo in NCCL's place. A collective ends only when every member's stream has come to it."""

import math
import os
import time
from collections import Counter
from types import SimpleNamespace

import torch

from harness.simulated_gpu import streams, tensors

GARBAGE_AFTER_SECONDS = 20  # no test waits that long for a result, so it is one that is aborted
QUEUED = SimpleNamespace(wait=lambda: True)
DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"  # torch reads it as it makes a group

_calls = Counter()  # by whether their group is the program's own


class Group:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options, is_the_programs=False):
        self.options, self._is_the_programs = options, is_the_programs
        self._gloo = torch.distributed.ProcessGroupGloo(store, rank, size)
        self._delays = []
        self._dump_seconds = 4 * int(os.environ.get(DUMP_WAIT, 15_000)) / 1000

    def allreduce(self, both, options=None):
        if options and options.reduceOp == torch.distributed.ReduceOp.AVG:
            with (
                torch._C._DisableTorchDispatch()
            ):  # within NCCL's kernel, and in the tensor's dtype
                both[0].mul_(torch.tensor(1 / self._gloo.size(), dtype=both[0].dtype))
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
        with streams.lock:
            tensors.launch(name, [source], [target])
            _calls[self._is_the_programs] += 1
            earlier = _calls[not self._is_the_programs]
        with torch._C._DisableTorchDispatch():
            most = torch.tensor([streams.current().busy_until(), earlier], dtype=torch.float64)
            end = most[0]
            try:
                self._gloo.allreduce(most, torch.distributed.ReduceOp.MAX).wait()
                if most[1] != earlier:
                    streams.hazards.append("the ranks called two communicators in different orders")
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
        """A call that has failed puts torch's watchdog to sleep, and the group's end joins that."""
        if self._dump_seconds and any(delay.end > time.monotonic() for delay in self._delays):
            streams.hazards.append(f"an abort could wait {self._dump_seconds:g} s for a dump")
        for delay in self._delays:
            delay.end = 0
