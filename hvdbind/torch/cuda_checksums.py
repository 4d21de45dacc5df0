"""Checksums that are made and compared on a card, with a few kernels and no wait on the host."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import job
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.training.buckets import GPU_BUCKET_BYTES, by_size
from hvdbind.training.reducer import EDITED_EARLIER

# With a power of two, the sums could all wrap around alike when each value is doubled.
COLUMNS = 1022


def checksum_on_card(tensors: Iterable[Tensor]) -> Tensor:
    """Sums of their bits, by column. It copies about a bucket of them at a time."""
    pieces: dict[torch.dtype, list[Tensor]] = {}
    with torch.no_grad():
        for tensor in tensors:
            pieces.setdefault(tensor.dtype, []).extend(_pieces(tensor))
        limits = repeat(GPU_BUCKET_BYTES)
        runs = (run for alike in pieces.values() for run in by_size(alike, _nbytes, limits))
        return torch.stack([_column_sums(run) for run in runs])


def _nbytes(tensor: Tensor) -> int:
    return tensor.nbytes


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Its values in the order of memory, which needs no copy."""
    values = tensor._values() if tensor.is_sparse else tensor
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    flat = values.reshape(-1)
    is_large = flat.nbytes > GPU_BUCKET_BYTES
    return flat.split(GPU_BUCKET_BYTES // flat.element_size()) if is_large else [flat]


def _column_sums(pieces: Sequence[Tensor]) -> Tensor:
    """They are read as int64, since torch would first widen a narrower type in a copy."""
    row = COLUMNS * torch.int64.itemsize // pieces[0].element_size()
    padding = pieces[0].new_zeros(row - sum(map(torch.numel, pieces)) % row)
    return torch.cat([*pieces, padding]).view(torch.int64).view(-1, COLUMNS).sum(0)


class _Verdict(NamedTuple):
    differs: Tensor  # in pinned memory, and valid once the card has passed the event
    copied: Any


class LateVerdicts:
    """Comparisons that a card has yet to make. A commit and the shutdown wait for them."""

    def __init__(self) -> None:
        self._awaited: deque[_Verdict] = deque()
        self._backlogs: set[Any] = set()

    def add(self, differences: Sequence[Tensor]) -> None:
        for device in dict.fromkeys(difference.device for difference in differences):
            on_card = torch.cat([each for each in differences if each.device == device]).any()
            differs = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)
            differs.copy_(on_card, non_blocking=True)
            self._awaited.append(
                _Verdict(differs, torch.cuda.current_stream(device).record_event())
            )
            self._backlogs = job.current().backlogs
            self._backlogs.add(self._wait)

    def found_an_edit(self) -> bool:
        """In the verdicts that have come. Those still awaited then go, as one report is enough."""
        found = False
        while self._awaited and (found or self._awaited[0].copied.query()):
            verdict = self._awaited.popleft()
            found = found or bool(verdict.differs)
        if not self._awaited:
            self._backlogs.discard(self._wait)
        return found

    def _wait(self) -> None:
        for verdict in self._awaited:
            verdict.copied.synchronize()
        if self.found_an_edit():
            raise HorovodInternalError(EDITED_EARLIER)
