"""torch's side of the check for values that are not finite. Its rules are in training/finite.py.

A finding counts only if the step then runs on such gradients. So it is no news if a loss scaler
skips that step, or if the program mends the gradients after `synchronize()`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Callable

import torch
from torch import Tensor

from hvdbind.torch.adapter import TORCH, inspect_on_host
from hvdbind.torch.compression import FP16Compressor
from hvdbind.training.finite import Finding, Suspects
from hvdbind.training.reducer import Reducer

# What a fused optimizer, or the wrapper of accelerate, apex or their kin, has during a scaled step.
_SIGNS_OF_SCALING = ("found_inf", "scaler", "grad_scaler", "loss_scaler", "_amp_stash")


def is_scaled(holdings: Mapping[str, Any]) -> bool:
    """Takes an optimizer's attributes, with the keywords of its step."""
    signs = (holdings.get(name) for name in _SIGNS_OF_SCALING)
    return any(sign is not None and getattr(sign, "is_enabled", lambda: True)() for sign in signs)


def _values(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def _are_within(grads: Sequence[Tensor], limit: float) -> Tensor:
    """For gradients on one device, which does not make the host wait."""
    largest = torch._foreach_norm([_values(grad).detach() for grad in grads], math.inf)
    return torch.stack(largest).double() < limit


def _by_device(grads: Sequence[Tensor | None]) -> Iterable[dict[int, Tensor]]:
    groups: dict[torch.device, dict[int, Tensor]] = {}
    for position, grad in enumerate(grads):
        is_inexact = grad is not None and (grad.is_floating_point() or grad.is_complex())
        if grad is not None and is_inexact and _values(grad).numel():
            groups.setdefault(grad.device, {})[position] = grad
    return groups.values()


def limit_for(compression: Any) -> float:
    """From there on, a value is an infinity when it is sent."""
    return 65520.0 if compression is FP16Compressor else math.inf


def not_finite(grads: Sequence[Tensor | None], limit: float = math.inf) -> list[int]:
    """The positions of such gradients. It waits for a GPU."""
    if limit == math.inf and (in_core := TORCH.bucket(grads)):
        return in_core.inspect().not_finite
    found: list[int] = []
    for group in _by_device(grads):
        tensors = list(group.values())
        if limit == math.inf and tensors[0].is_cpu:
            found += compress(group, (inspect_on_host(grad).not_finite for grad in tensors))
        else:
            found += compress(group, (~_are_within(tensors, limit)).tolist())
    return sorted(found)


class Sentry:
    """Each round calls `look`, and `conclude` after its status. Each step calls `skips_step`."""

    def __init__(self, ranks: Reducer, names: Mapping[Tensor, str]) -> None:
        self._ranks, self._check, self._names = ranks, ranks.finite, names
        self.limit = limit_for(ranks.rule.compression)
        self._suspects: list[Tensor] = []
        self._finding: Finding | None = None

    def look(self, suspects: list[Tensor], unseen: list[Tensor]) -> bool:
        """Returns whether this rank has found any. The caller has looked at all but `unseen`."""
        self._suspects = []
        if not self._check.is_on:
            return False
        found = not_finite([parameter.grad for parameter in unseen], self.limit) if unseen else ()
        self._suspects = suspects + [unseen[position] for position in found]
        return bool(self._suspects)

    def conclude(self, name: str, ranks: int, are_new: bool) -> None:
        """`ranks` have found any. Gradients that are not new have been reduced before."""
        finding = None
        if ranks:
            own = Suspects([self._names[parameter] for parameter in self._suspects])
            finding = self._check.locate(own, self._ranks.adder(name))
        if are_new or not self._finding:
            self._finding = finding

    @property
    def has_finding(self) -> bool:
        return self._finding is not None

    def skips_step(self, is_scaled: Callable[[], bool], can_skip: bool) -> bool:
        """For a step that is about to move the weights. It may warn or raise instead."""
        finding, self._finding = self._finding, None
        if not finding or is_scaled():
            return False
        # Under Adasum they are still each rank's own, so they cannot decide for all.
        is_mended = not self._ranks.rule.combines_steps and not not_finite(
            [parameter.grad for parameter in self._names]
        )
        return not is_mended and self._check.act(finding, can_skip)
