"""Notices edits to gradients between the backward pass and their reduction.

It compares values, since version counters miss `unscale_` and edits through `.data`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.torch.adapter import TORCH, inspect_on_host
from hvdbind.training.buckets import GPU_BUCKET_BYTES, by_size

# Checksums that are made and compared on a card.

# With a power of two, the sums could all wrap around alike when each value is doubled.
COLUMNS = 1022
WORD_BYTES = 8
ROW_BYTES = COLUMNS * WORD_BYTES
LARGE_BYTES = 256 << 10  # from which a tensor is worth a kernel of its own, to spare it a copy


def checksum_on_card(tensors: Iterable[Tensor]) -> Tensor:
    """Sums of their bits, by column. Only small tensors, and the ends of large ones, are copied."""
    sums: list[Tensor] = []
    small: dict[torch.dtype, list[Tensor]] = {}
    with torch.no_grad():
        for flat in map(_in_memory_order, tensors):
            if flat.nbytes >= LARGE_BYTES:
                length = flat.nbytes // ROW_BYTES * ROW_BYTES // flat.element_size()
                sums.append(_column_sums(flat[:length]))
                flat = flat[length:]
            small.setdefault(flat.dtype, []).append(flat)
        for alike in small.values():
            runs = by_size(alike, _nbytes, repeat(GPU_BUCKET_BYTES))
            sums += (_column_sums(_in_whole_rows(run)) for run in runs)
        return torch.stack(sums)


def _nbytes(tensor: Tensor) -> int:
    return tensor.nbytes


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Its values in one dimension, which needs no copy."""
    values = tensor._values() if tensor.is_sparse else tensor
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)


def _in_whole_rows(pieces: Sequence[Tensor]) -> Tensor:
    row = ROW_BYTES // pieces[0].element_size()
    return torch.cat([*pieces, pieces[0].new_zeros(row - sum(map(torch.numel, pieces)) % row)])


def _column_sums(rows: Tensor) -> Tensor:
    """They are read as int64, since torch would first widen a narrower type in a copy."""
    is_aligned = rows.storage_offset() * rows.element_size() % WORD_BYTES == 0
    if not (is_aligned and rows.is_contiguous()) or rows.is_conj() or rows.is_neg():
        rows = rows.clone()
    return rows.view(torch.int64).view(-1, COLUMNS).sum(0)


# The checksums of one bucket.


class _CardSeal(NamedTuple):
    """The gradients of a bucket that are on one card share a checksum."""

    grads: dict[int, Tensor]
    versions: list[int]
    checksum: Tensor


class Changes(NamedTuple):
    """The parameters whose gradients differ from their seal."""

    known: list[Tensor]
    on_cards: list[tuple[list[Tensor], Tensor]]  # parameters, and whether any of them does

    def wait(self) -> list[Tensor]:
        """The host waits for the backward pass, since no later word could stop this step."""
        return self.known + [p for suspects, differ in self.on_cards if differ for p in suspects]


class Seal:
    """The checksums of a bucket's gradients, by position, from when each had its last pass."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._on_host: dict[int, int] = {}
        self._on_cards: dict[torch.device, _CardSeal] = {}
        self.not_finite: list[Tensor] = []  # the parameters, of those on the host, as of `compare`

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

    def compare(self) -> Changes:
        """It only queues a card's part."""
        changes = Changes(self._changed_on_host() if self._on_host else [], [])
        for grads, versions, checksum in self._on_cards.values():
            parameters = [self._parameters[position] for position in grads]
            touched = [
                parameter
                for parameter, grad, version in zip(parameters, grads.values(), versions)
                if parameter.grad is not grad or grad._version != version
            ]
            differ = _differ(checksum, [parameter.grad for parameter in parameters])
            if differ is None:
                changes.known.extend(touched or parameters)
            else:
                changes.on_cards.append((touched or parameters, differ))
        return changes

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


def _differ(checksum: Tensor, grads: Sequence[Tensor | None]) -> Tensor | None:
    """None if the host can tell that they do."""
    left = [grad for grad in grads if grad is not None and grad.device == checksum.device]
    if len(left) < len(grads) or (now := checksum_on_card(left)).shape != checksum.shape:
        return None
    return (now != checksum).any()
