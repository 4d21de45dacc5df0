"""`sync_hosts_every` for torch's optimizer. Its rule is in training/hosts.py."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import repeat, starmap
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.common import job
from hvdbind.common.collectives import run
from hvdbind.common.compression import compressed
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.parameters import Groups, checksum_of_values, parameters_of
from hvdbind.torch.scalers import scaled_step
from hvdbind.torch.techniques.plain import State, Technique
from hvdbind.training.buckets import GPU_BUCKET_BYTES, by_size
from hvdbind.training.hosts import AVERAGE_CHANGES, HostCheck, HostRule
from hvdbind.training.replicas import distinct_names
from hvdbind.training.rules import GradientRule

_STEPS = "steps in round"


class HostLink:
    """The two ops of an exchange. Outside a job there is nobody to make them with."""

    def __init__(self, rule: HostRule, compression: Any) -> None:
        self._check = HostCheck(rule, TORCH)
        self._compression = compression

    def agree(self, steps: Any, anchors: Mapping[str, Tensor]) -> Any:
        if job.running:
            self._check.agree(int(steps), lambda: [*starmap(checksum_of_values, anchors.items())])
        return steps

    def average(self, changes: list[Tensor]) -> list[Tensor]:
        if not job.running:
            return changes
        average = partial(run, TORCH, AVERAGE_CHANGES, in_place=True)
        return compressed(self._compression, average, changes)


class LocalSteps(Technique):
    def __init__(self, rule: GradientRule, hosts: HostRule, names: Mapping[Tensor, str]) -> None:
        super().__init__(rule)
        self._hosts, self._names, self._link = hosts, names, HostLink(hosts, rule.compression)
        self._steps = 0  # in this round
        self._anchors: dict[Tensor, Tensor] = {}
        self._momenta: dict[Tensor, Tensor] = {}
        self._last_skipped: object = None

    def _trained(self, groups: Groups) -> dict[Tensor, str]:
        """With their names, in an order that is the same on every rank."""
        added = (parameter for parameter in parameters_of(groups) if parameter not in self._names)
        names = {**self._names, **{p: f"added.{index}" for index, p in enumerate(added)}}
        return {
            p: name
            for p, name in names.items()
            if p in self._anchors or (p.requires_grad and not is_lazy(p))
        }

    @eager_only
    def begin_step(self, groups: Groups) -> None:
        for parameter in self._trained(groups):
            if parameter not in self._anchors:
                self._anchors[parameter] = parameter.detach().clone()

    @eager_only
    def end_step(self, groups: Groups) -> None:
        self._steps += 1
        if self._steps >= self._hosts.every:
            self.sync_hosts(groups)

    def before_scaled_step(self, groups: Groups, is_fused: bool) -> None:
        """A scaler skips `step` on the host that has overflowed, while the others count theirs."""
        step = None if is_fused else scaled_step()
        if step and step.findings is not self._last_skipped and step.is_skipped():
            self._last_skipped = step.findings  # since a scaler may ask twice
            self.begin_step(groups)
            self.end_step(groups)

    @eager_only
    @torch.no_grad()
    def sync_hosts(self, groups: Groups) -> None:
        names = self._trained(groups)
        anchors = {parameter: self._anchors.get(parameter, parameter) for parameter in names}
        self._link.agree(
            self._steps, dict(zip(distinct_names([*names.values()]), anchors.values()))
        )
        # A few at a time, since the arithmetic makes several copies of each.
        batches = by_size(names, attrgetter("nbytes"), repeat(GPU_BUCKET_BYTES))
        for weights in batches if self._steps else ():
            momenta = [self._momentum_of(p) for p in weights if self._hosts.momentum]
            starts = [anchors[parameter] for parameter in weights]
            new, momenta = self._hosts.exchange(self._link.average, weights, starts, momenta)
            torch._foreach_copy_(weights, new)
            self._momenta.update(zip(weights, momenta))
        self._steps, self._anchors = 0, {}

    def _momentum_of(self, parameter: Tensor) -> Tensor:
        known = self._momenta.get(parameter)
        return torch.zeros_like(parameter) if known is None else known

    def added_state(self) -> State:
        state: State = {_STEPS: self._steps}
        for name, values in [("anchor", self._anchors), ("outer_momentum", self._momenta)]:
            for parameter, value in values.items():
                state.setdefault(parameter, {})[name] = value
        return state

    def take_added_state(self, state: State) -> None:
        def copies(name: str) -> dict[Tensor, Tensor]:
            saved = {p: each for p, each in state.items() if isinstance(p, Tensor) and name in each}
            return {p: torch.empty_like(p).copy_(each[name]) for p, each in saved.items()}

        self._anchors, self._momenta = copies("anchor"), copies("outer_momentum")
        self._steps = state.get(_STEPS, 0)
