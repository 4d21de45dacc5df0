"""Notices edits to gradients between the backward pass and their reduction.

It compares values, since version counters miss `unscale_` and edits through `.data`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.common import job
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.torch.adapter import TORCH, inspect_on_host
from hvdbind.training.buckets import GPU_BUCKET_BYTES, by_size
from hvdbind.training.reducer import EDITED_EARLIER

# Checksums that are made and compared on a card, with a few kernels and no wait on the host.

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


# The checksums of one bucket.


class _CardSeal(NamedTuple):
    """The gradients of a bucket that are on one card share a checksum."""

    grads: dict[int, Tensor]
    versions: list[int]
    checksum: Tensor


class Seal:
    """The checksums of a bucket's gradients, by position, from when each had its last pass."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._on_host: dict[int, int] = {}
        self._on_cards: dict[torch.device, _CardSeal] = {}
        self.not_finite: list[Tensor] = []  # the parameters, of those on the host, as of `changed`

    def add(self, grads: dict[int, Tensor], known: _native.Inspection | None = None) -> None:
        """`known` is of the whole bucket, if that has just been packed."""
        if known:
            self._on_host.update({position: known.checksums[position] for position in grads})
            return
        on_host = {position: grad for position, grad in grads.items() if not grad.is_cuda}
        self._on_host.update(zip(on_host, _inspect(list(on_host.values()))[0]))
        by_card: dict[torch.device, dict[int, Tensor]] = {}
        for position, grad in grads.items() if len(on_host) < len(grads) else ():
            if position not in on_host:
                by_card.setdefault(grad.device, {})[position] = grad
        for device, new in by_card.items():
            both = {**self._on_cards[device].grads, **new} if device in self._on_cards else new
            versions = [grad._version for grad in both.values()]
            self._on_cards[device] = _CardSeal(both, versions, checksum_on_card(both.values()))

    @property
    def has_all_on_host(self) -> bool:
        return len(self._on_host) == len(self._parameters)

    def forget(self, position: int) -> None:
        self._on_host.pop(position, None)
        self._on_cards = {
            d: each for d, each in self._on_cards.items() if position not in each.grads
        }

    def changed(self, late: list[Tensor]) -> list[Tensor]:
        """The parameters whose gradients are known to have changed.

        `late` gets the comparisons that a card has yet to make, which may tell of more.
        """
        found = self._changed_on_host() if self._on_host else []
        for grads, versions, checksum in self._on_cards.values():
            parameters = [self._parameters[position] for position in grads]
            touched = [
                parameter
                for parameter, grad, version in zip(parameters, grads.values(), versions)
                if parameter.grad is not grad or grad._version != version
            ]
            if not touched:
                late.append(checksum_on_card(grads.values()) != checksum)
            elif not _matches(checksum, [parameter.grad for parameter in parameters]):
                found += touched
        return found

    def _changed_on_host(self) -> list[Tensor]:
        parameters = [self._parameters[position] for position in self._on_host]
        now, not_finite = _inspect([parameter.grad for parameter in parameters])
        self.not_finite = [parameters[index] for index in not_finite]
        if now == (before := list(self._on_host.values())):
            return []
        return [parameter for parameter, old, new in zip(parameters, before, now) if old != new]


def _inspect(grads: Sequence[Tensor | None]) -> tuple[list[int], list[int]]:
    """The fields of an Inspection. The checksum of a gradient that is gone is -1."""
    if in_core := TORCH.bucket(grads):
        whole = in_core.inspect()
        return whole.checksums, whole.not_finite
    each = [None if grad is None else inspect_on_host(grad) for grad in grads]
    not_finite = [index for index, found in enumerate(each) if found and found.not_finite]
    return [found.checksums[0] if found else -1 for found in each], not_finite


def _matches(checksum: Tensor, grads: Sequence[Tensor | None]) -> bool:
    """It makes the host wait for the card, which a steady step never needs."""
    left = [grad for grad in grads if grad is not None and grad.device == checksum.device]
    return len(left) == len(grads) and torch.equal(checksum_on_card(left), checksum)
