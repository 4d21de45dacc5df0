"""CUDA graphs, and the calls that no thread may make while one is being captured."""

import threading
from contextlib import contextmanager

GLOBAL = 0  # the mode that every thread begins in

_capturing = []
_thread = threading.local()


class Driver:
    @staticmethod
    def cuThreadExchangeStreamCaptureMode(mode):
        _thread.mode, mode.contents.value = mode.contents.value, getattr(_thread, "mode", GLOBAL)
        return 0


class Graph:
    def __init__(self):
        self.kernels = []
        self.stream = self.broken_by = None

    def replay(self):
        for kernel in self.kernels:
            kernel()


@contextmanager
def capturing(graph, stream):
    graph.stream = stream
    _capturing.append(graph)
    try:
        yield
    finally:
        _capturing.remove(graph)
    if graph.broken_by:
        raise RuntimeError(f"The capture has failed, due to {graph.broken_by}.")


def capture_of(stream):
    return next((graph for graph in _capturing if graph.stream is stream), None)


def unsafe(call):
    """Such a call fails, and so does the capture."""
    for graph in _capturing if getattr(_thread, "mode", GLOBAL) == GLOBAL else ():
        graph.broken_by = f"{call} in {threading.current_thread().name}"
        raise RuntimeError(f"CUDA does not permit {call} while a stream is capturing.")
