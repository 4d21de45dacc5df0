"""Orders the results of an op on a GPU against the streams of the program that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdbind.bootstrap.gpu_neighbours import beside_captures

HIGH_PRIORITY = -1

_cards: set[torch.device] = set()  # that any op has used


def wait_for_cards() -> None:
    """As NCCL's barrier does, after which every stream may read the results of earlier ops."""
    for card in list(_cards):
        torch.cuda.synchronize(card)


class _Lane(NamedTuple):
    """One card's part in a delivery."""

    stream: Any  # one for each op, so that a wait for this op is no wait for a later one
    started: Any  # the event before which the program may have used the outputs


class Delivery:
    """Brings one op's results into its outputs, without holding up the program's streams."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """For the thread that starts the op. `tensors` are its outputs, or else its inputs."""
        self._tensors = [tensor for tensor in tensors if tensor.is_cuda]
        self._lanes = {
            card: _Lane(
                torch.cuda.Stream(card, priority=HIGH_PRIORITY),
                torch.cuda.current_stream(card).record_event(),
            )
            for card in {tensor.device for tensor in self._tensors}
        }
        _cards.update(self._lanes)

    def new_future(self) -> Any:
        return torch.futures.Future(devices=list(self._lanes))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Around the wait for the handle, the filling of the outputs and a future's completion."""
        with ExitStack() as stack:
            for card, (stream, started) in self._lanes.items():
                stack.enter_context(torch.cuda.device(card))  # or a new thread would use card 0
                stream.wait_event(started)
                stack.enter_context(beside_captures())
                stack.enter_context(torch.cuda.stream(stream))
            for tensor in self._tensors:  # which the program may drop without waiting
                tensor.record_stream(self._lanes[tensor.device].stream)
            yield

    def has_arrived(self) -> bool:
        """Whether the cards have done all that has been queued aside."""
        with self.aside():
            return all(lane.stream.query() for lane in self._lanes.values())

    def rejoin(self) -> None:
        """Makes the current streams follow what has been queued aside."""
        for card, lane in self._lanes.items():
            torch.cuda.current_stream(card).wait_stream(lane.stream)
