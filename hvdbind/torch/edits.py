"""Notices edits to gradients between the backward pass and their reduction.

It compares values, since version counters miss `unscale_` and edits through `.data`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.torch.adapter import TORCH, inspect_on_host
from hvdbind.torch.cuda_checksums import checksum_on_card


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

    def add(self, grads: dict[int, Tensor], known: _native.Inspection | None = None) -> None:
        """`known` is of the whole bucket, if that has just been packed."""
        if known:
            self._on_host.update({position: known.checksums[position] for position in grads})
            return
        on_host = {position: grad for position, grad in grads.items() if not grad.is_cuda}
        self._on_host.update(zip(on_host, _checksums(list(on_host.values()))))
        by_card: dict[torch.device, dict[int, Tensor]] = {}
        for position, grad in grads.items() if len(on_host) < len(grads) else ():
            if position not in on_host:
                by_card.setdefault(grad.device, {})[position] = grad
        for device, new in by_card.items():
            both = {**self._on_cards[device].grads, **new} if device in self._on_cards else new
            versions = [grad._version for grad in both.values()]
            self._on_cards[device] = _CardSeal(both, versions, checksum_on_card(both.values()))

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
        before, now = list(self._on_host.values()), _checksums([p.grad for p in parameters])
        if now == before:
            return []
        return [parameter for parameter, old, new in zip(parameters, before, now) if old != new]


def _checksums(grads: Sequence[Tensor | None]) -> list[int]:
    """-1 for a gradient that is gone."""
    if in_core := TORCH.bucket(grads):
        return in_core.inspect().checksums
    return [-1 if grad is None else inspect_on_host(grad).checksums[0] for grad in grads]


def _matches(checksum: Tensor, grads: Sequence[Tensor | None]) -> bool:
    """It makes the host wait for the card, which a steady step never needs."""
    left = [grad for grad in grads if grad is not None and grad.device == checksum.device]
    return len(left) == len(grads) and torch.equal(checksum_on_card(left), checksum)
