"""What a gradient's hook can learn of backward passes: their count and their CUDA streams."""

from __future__ import annotations

import inspect
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pass(NamedTuple):
    """A run of autograd. One that is nested has a higher number than the one around it."""

    number: int = -1
    is_nested: bool = False


class Passes(NamedTuple):
    """Those that have reached one parameter in this round."""

    total: int
    exact: bool  # False once a clearing or a nested pass has made `total` too high
    cleared: bool  # whether the program dropped the gradient just before the last pass
    grad: Tensor
    version: int
    last: int


def count_pass(before: Passes | None, grad: Tensor, now: Pass) -> Passes:
    version = grad._version
    if before is None:  # as the record's own constructor would, at a third of the cost
        return tuple.__new__(Passes, (1, True, False, grad, version, now.number))
    # `Module.zero_grad` replaces the gradient, or writes to it, without telling the optimizer.
    cleared = grad is not before.grad or version > before.version + 1
    exact = before.exact and not (cleared or now.number <= before.last or now.is_nested)
    return Passes(before.total + 1, exact, cleared, grad, version, now.number)


def is_nested() -> bool:
    """Reentrant checkpointing runs a pass within a custom function. Only the stack shows that."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "torch.autograd.function" for frame, _ in frames)


class Streams:
    """Each gradient is made on the stream that its layer ran on, so a bucket may span several."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], Any] = {}

    def note(self, grad: Tensor) -> None:
        """Making a Stream takes longer than all the rest of a hook."""
        card = grad.get_device()
        if (key := (card, torch._C._cuda_getCurrentRawStream(card))) not in self._seen:
            self._seen[key] = torch.cuda.current_stream(grad.device)

    def follow(self) -> None:
        """Makes the current streams wait for the gradients so far."""
        for stream in self._seen.values():
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)
