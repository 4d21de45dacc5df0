"""Orders the results of an op on a GPU against the streams of the program that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Delivery:
    """Brings one op's results into its outputs, without holding up the program's streams."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._cards = list({tensor.device for tensor in outputs if tensor.is_cuda})

    def new_future(self) -> Any:
        return torch.futures.Future(devices=self._cards)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Around the wait for the handle, the filling of the outputs and a future's completion."""
        yield

    def rejoin(self) -> None:
        """Makes the current streams follow what has been queued aside."""
