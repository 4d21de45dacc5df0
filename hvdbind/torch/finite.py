"""torch's side of the check for values that are not finite. Its rules are in training/finite.py.

A finding counts only if the step then runs on such gradients. So it is no news if a loss scaler
skips that step, or if the program mends the gradients after `synchronize()`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.torch.adapter import TORCH, inspect_on_host
from hvdbind.torch.compression import FP16Compressor
from hvdbind.training.finite import WARN, Finding, Suspects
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


class _LateLook(NamedTuple):
    parameters: list[Tensor]
    are_finite: Tensor  # in pinned memory, and valid once the card has passed the event
    copied: Any
    step: int


class Sentry:
    """Each round calls `look`, and `conclude` after its status. Each step calls `skips_step`.

    For a mere warning the host does not wait for a card, and so hears from it a few steps late.
    """

    def __init__(self, ranks: Reducer, names: Mapping[Tensor, str]) -> None:
        self._ranks, self._check, self._names = ranks, ranks.finite, names
        self.limit = limit_for(ranks.rule.compression)
        self._suspects: list[Tensor] = []
        self._finding: Finding | None = None
        self._step = self._suspected_in = 0
        self._of_this_round: list[_LateLook] = []
        self._awaited: deque[_LateLook] = deque()  # of the steps that have run

    def look(self, suspects: list[Tensor], unseen: list[Tensor]) -> bool:
        """Returns whether this rank has found any. The caller has looked at all but `unseen`."""
        self._suspects, self._suspected_in, self._of_this_round = [], self._step, []
        if not self._check.is_on:
            return False
        if unseen and self._check.mode == WARN:
            self._look_late([parameter for parameter in unseen if parameter.is_cuda])
            unseen = [parameter for parameter in unseen if not parameter.is_cuda]
        found = not_finite([parameter.grad for parameter in unseen], self.limit) if unseen else ()
        self._suspects = suspects + [unseen[position] for position in found]
        self._hear_from_cards(wait=False)
        return bool(self._suspects)

    def _look_late(self, parameters: list[Tensor]) -> None:
        for group in _by_device([parameter.grad for parameter in parameters]):
            on_card = _are_within(list(group.values()), self.limit)
            are_finite = torch.empty(len(group), dtype=torch.bool, device="cpu", pin_memory=True)
            are_finite.copy_(on_card, non_blocking=True)
            event = torch.cuda.current_stream(on_card.device).record_event()
            chosen = [parameters[position] for position in group]
            self._of_this_round.append(_LateLook(chosen, are_finite, event, self._step))

    def _hear_from_cards(self, wait: bool) -> None:
        """The earliest finding takes the place of any later one."""
        while self._awaited and (wait or self._awaited[0].copied.query()):
            parameters, are_finite, copied, step = self._awaited.popleft()
            if wait:
                copied.synchronize()
            if not are_finite.all():
                self._suspects = list(compress(parameters, (~are_finite).tolist()))
                self._suspected_in = step
                self._awaited.clear()

    def conclude(self, name: str, ranks: int, are_new: bool) -> None:
        """`ranks` have found any. Gradients that are not new have been reduced before."""
        finding = None
        if ranks:
            self._hear_from_cards(wait=True)
            names = [self._names[parameter] for parameter in self._suspects]
            own = Suspects(names, self._step - self._suspected_in)
            finding = self._check.locate(own, self._ranks.adder(name))
        if finding and finding.age:
            self._check.act(finding)
        elif are_new or not self._finding:
            self._finding = finding

    def skips_step(self, is_scaled: Callable[[], bool], can_skip: bool) -> bool:
        """For a step that is about to move the weights. It may warn or raise instead."""
        finding, self._finding = self._finding, None
        if self._of_this_round and not is_scaled():
            self._awaited += self._of_this_round
        self._step, self._of_this_round = self._step + 1, []
        if not finding or is_scaled():
            return False
        # Under Adasum they are still each rank's own, so they cannot decide for all.
        is_mended = not self._ranks.rule.combines_steps and not not_finite(
            [parameter.grad for parameter in self._names]
        )
        return not is_mended and self._check.act(finding, can_skip)
