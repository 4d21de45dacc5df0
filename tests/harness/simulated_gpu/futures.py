"""torch's futures for values on a card, which order their users' streams."""

from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves

from harness.simulated_gpu import streams, tensors

T = TypeVar("T")
_Plain = torch.futures.Future


class Future(_Plain[T]):
    def __init__(self, *, devices=None):
        super().__init__()
        self._is_for_a_card, self._set = bool(devices), None

    def set_result(self, result):
        if self._is_for_a_card:
            self._set = streams.current().record_event()
        super().set_result(result)

    def wait(self):
        value = super().wait()
        if self._set:
            streams.current().wait_event(self._set)
            for leaf in tree_leaves(value):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(streams.current())
        return value

    def add_done_callback(self, callback):
        if not self._is_for_a_card:
            return super().add_done_callback(callback)

        def on_a_new_stream(done):
            with streams.using(streams.Stream()), tensors.watched():
                if self._set:
                    self.wait()
                callback(self)

        return super().add_done_callback(on_a_new_stream)

    def then(self, callback):
        if not self._is_for_a_card:
            return super().then(callback)
        child = Future(devices=[streams.DEVICE])

        def complete(done):
            try:
                child.set_result(callback(done))
            except Exception as error:
                child.set_exception(error)

        self.add_done_callback(complete)
        if torch._C._current_graph_task_id() >= 0:  # DDP waits then too, unseen in its C++
            torch.autograd.Variable._execution_engine.queue_callback(child.wait)
        return child
