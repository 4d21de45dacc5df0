"""Where each storage is meant to be, and which streams have touched those on the card."""

import traceback
import weakref
from types import SimpleNamespace

import torch

from harness.simulated_gpu import streams

HOST, PINNED = "host", "pinned"
UNDECIDED = "undecided"  # torch made it beside another tensor, whose place it cannot see

usage = SimpleNamespace(now=0, peak=0)  # in bytes


class Block:
    """Memory on the card."""

    def __init__(self, nbytes):
        self.nbytes = nbytes
        usage.now += nbytes
        usage.peak = max(usage.peak, usage.now)
        self.owner = streams.current()
        self.recorded = set()
        self.accesses = {}  # the latest tick, by stream, range of bytes and whether it wrote

    def access(self, tensor, writes, kernel):
        stream, own = streams.current(), _byte_range(tensor)
        for (other, earlier, wrote), tick in self.accesses.items():
            overlaps = max(own.start, earlier.start) < min(own.stop, earlier.stop)
            if overlaps and (writes or wrote) and not stream.follows(other, tick):
                _report(f"{kernel} races with a kernel on another stream")
        self.accesses[stream, own, writes] = stream.clock[stream]

    def free(self):
        """torch gives it straight to the next tensor on the owner's stream."""
        usage.now -= self.nbytes
        for (stream, _, _), tick in self.accesses.items():
            if stream not in self.recorded and not self.owner.follows(stream, tick):
                _report("memory was freed while another stream could still be using it")


def _report(hazard):
    streams.hazards.append(f"{hazard}, at\n{''.join(traceback.format_stack(limit=14))}")


def _byte_range(tensor):
    if tensor.is_sparse or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start, itemsize = tensor.storage_offset(), tensor.element_size()
    return range(start * itemsize, (start + last + 1) * itemsize)


def storage_of(tensor):
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def place_of(tensor):
    return getattr(storage_of(tensor), "place", HOST)


def is_on_card(tensor):
    return isinstance(place_of(tensor), Block)


def put_on_card(tensor):
    storage = storage_of(tensor)
    storage.place = block = Block(storage.nbytes())
    weakref.finalize(storage, block.free).atexit = False
