"""A worker that joins a running elastic job goes through the start of its program alone.

The others have passed those lines long ago, and wait within the function that `run` has wrapped.
"""

from __future__ import annotations

from functools import cached_property

import torch

from hvdbind.common import job
from hvdbind.common.collectives import Call, start
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import ALLREDUCE, Max
from hvdbind.torch.adapter import TORCH


class Arrival:
    """Every rank makes one as its default group enters a job."""

    def __init__(self) -> None:
        self._has_trained = job.is_training
        own = torch.tensor([job.is_training], device="cpu")
        self._handle = start(TORCH, Call(ALLREDUCE, "is any rank training", op=Max), [own])

    @cached_property
    def _was_any_training(self) -> bool:
        """If a rank is lost meanwhile, the way to go on leads through that function too."""
        try:
            return bool(self._handle.wait()[0])
        except HorovodInternalError:
            return True

    def note_training(self) -> None:
        self._has_trained = True

    def is_late(self) -> bool:
        return not self._has_trained and self._was_any_training
