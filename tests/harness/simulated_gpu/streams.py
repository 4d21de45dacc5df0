"""Streams and events. Vector clocks say which kernels are known to come before which."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from harness.simulated_gpu import graphs

DEVICE = torch.device("cpu", 1)
CYCLES_PER_SECOND = 1.5e9

counts = Counter()  # of "kernels", the "bytes" that they read and write, and "syncs"
hazards = []
lock = threading.RLock()
known_to_host = Counter()  # for each stream, how many of its kernels the host has seen end

_arrivals = []  # copies to pinned memory, which the host cannot read before it has seen them end
_thread = threading.local()


@dataclass(eq=False)
class Delay:
    """Work that takes real time."""

    end: float


class Event:
    def __init__(self, clock, delays):
        self.clock, self.delays = clock, delays

    def query(self):
        graphs.unsafe("a query of an event")
        if _pending(self.delays):
            return False
        with lock:
            known_to_host.update(self.clock - known_to_host)
            for arrival in list(_arrivals):
                stream, tick, arrive = arrival
                if known_to_host[stream] >= tick:
                    _arrivals.remove(arrival)
                    arrive()
        return True

    def synchronize(self):
        counts["syncs"] += 1
        while not self.query():
            time.sleep(0.002)


class Stream:
    device = DEVICE

    def __init__(self, device=None, priority=0):
        self.clock, self.delays = Counter(), set()
        _all.append(self)

    def launch(self, kernels=1):
        counts["kernels"] += kernels
        self.clock[self] += 1

    def follows(self, stream, tick):
        return max(self.clock[stream], known_to_host[stream]) >= tick

    def on_arrival(self, arrive):
        _arrivals.append((self, self.clock[self], arrive))

    def busy_until(self):
        return max([time.monotonic(), *(delay.end for delay in self.delays)])

    def delay(self, end):
        delay = Delay(end)
        self.delays = {delay, *_pending(self.delays)}
        return delay

    def record_event(self):
        with lock:
            return Event(self.clock.copy(), self.delays)

    def wait_event(self, event):
        with lock:
            self.clock |= event.clock
            self.delays = _pending(self.delays | event.delays)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


_all = []
_default = Stream()


def _pending(delays):
    return {delay for delay in delays if delay.end > time.monotonic()}


def current(device=None):
    return getattr(_thread, "stream", _default)


@contextmanager
def using(stream):
    before, _thread.stream = current(), stream
    try:
        yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    for stream in list(_all):
        stream.synchronize()


def sleep(cycles):
    current().delay(current().busy_until() + cycles / CYCLES_PER_SECOND)
