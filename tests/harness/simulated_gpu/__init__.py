"""A simulation of a CUDA card and of NCCL, on a torch that has neither.

Every kernel runs at once on the CPU. The simulation notes its stream, and reports what could go
wrong on a card: a race, memory that is reused too soon, a mix of devices, a broken capture, or
communicators that the ranks call in different orders. It also counts kernels, their bytes and
waits. It is a model of documented behaviour, and proves nothing about a real card.
"""

import atexit
import os
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from harness.simulated_gpu import futures, graphs, nccl, streams, tensors
from harness.simulated_gpu.memory import usage
from harness.simulated_gpu.streams import DEVICE, counts, hazards
from hvdbind.bootstrap import gpu_neighbours
from hvdbind.torch.adapter import TORCH, Torch

__all__ = ["DEVICE", "counts", "hazards", "install"]

PROPERTIES = SimpleNamespace(uuid="0", name="a simulated GPU", major=9, minor=0)


def install():
    vars(torch.cuda).update(
        Stream=streams.Stream,
        current_stream=streams.current,
        stream=_stream,
        synchronize=streams.synchronize,
        device=lambda device: nullcontext(),
        device_count=lambda: 1,
        is_initialized=lambda: True,
        get_device_properties=lambda device: PROPERTIES,
        is_current_stream_capturing=lambda: bool(graphs.capture_of(streams.current())),
        CUDAGraph=graphs.Graph,
        graph=_graph,
        memory_allocated=lambda: usage.now,
        max_memory_allocated=lambda: usage.peak,
        reset_peak_memory_stats=lambda: setattr(usage, "peak", usage.now),
        _sleep=streams.sleep,
    )
    torch._C._cuda_getCurrentRawStream = lambda card: id(streams.current())
    vars(torch.distributed).update(is_nccl_available=lambda: True, ProcessGroupNCCL=nccl.Group)
    torch.futures.Future = futures.Future
    gpu_neighbours.cuda_driver = graphs.Driver
    tensors.install()
    describe = Torch.describe

    def describe_with_card(adapter, tensor, in_place):
        spec = describe(adapter, tensor, in_place)
        return spec._replace(device="cuda") if tensor.is_cuda else spec

    Torch.describe = describe_with_card
    TORCH.reader = None  # which would take a tensor on the card for one on the host
    atexit.register(_fail_for_hazards)


@contextmanager
def _stream(stream):
    with streams.using(stream), tensors.watched():
        yield


@contextmanager
def _graph(graph):
    streams.synchronize()
    stream = streams.Stream()
    with _stream(stream), graphs.capturing(graph, stream):
        yield
    stream.synchronize()  # a capture runs nothing, so nothing can race with it


def _fail_for_hazards():
    if hazards:
        print(*hazards, sep="\n", file=sys.stderr, flush=True)
        os._exit(3)
