"""A worker that joins a running elastic job goes through the start of its program alone.

The others have passed those lines long ago, and wait within the function that `run` has wrapped.
"""

from __future__ import annotations

from functools import cached_property

import torch

from hvdbind.common.collectives import Call, start
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import ALLREDUCE, Max
from hvdbind.torch.adapter import TORCH

is_training = False  # whether this process is within that function, or about to return to it


class Arrival:
    """Every rank makes one as its default group enters a job."""

    def __init__(self) -> None:
        self._has_trained = is_training
        own = torch.tensor([is_training], device="cpu")
        self._handle = start(TORCH, Call(ALLREDUCE, "is any rank training", op=Max), [own])

    @cached_property
    def was_any_training(self) -> bool:
        """If a rank is lost meanwhile, the way to go on leads through that function too."""
        try:
            return bool(self._handle.wait()[0])
        except HorovodInternalError:
            return True

    def note_training(self) -> None:
        self._has_trained = True

    def is_late(self) -> bool:
        return not self._has_trained and self.was_any_training

    def check_in_step(self) -> None:
        if self.is_late():
            raise RuntimeError(
                "This worker has joined a running job, whose other workers will not make this call "
                "again. Move it into the function that hvd.elastic.run wraps."
            )
