"""What Keras needs of the torch binding. on_tensorflow.py has the same names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

import hvdbind.torch as hvd
from hvdbind.common.buckets import deal
from hvdbind.common.collectives import run
from hvdbind.common.compression import compressed
from hvdbind.common.training import LocalVariables, Options, gatherings
from hvdbind.torch.adapter import TORCH

__all__ = ["Steps", "as_tensor", "broadcast_variables", "evaluate", "hvd"]


class Steps:
    def __init__(self, options: Options) -> None:
        self.local = LocalVariables(options)
        self._options = options
        self.abandon_round()
        gatherings.add(self)

    def abandon_round(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._passes_seen = 0

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """A gradient that only some ranks have counts as zero on the others."""
        rule, own = self._options.rule, dict(zip(map(id, variables), grads))
        if not rule.is_shared():
            return list(grads)
        shared = [variable for variable in variables if variable not in self.local]
        counts = rule.add_up(TORCH, None, [own[id(variable)] is not None for variable in shared])
        used = [variable for variable, ranks in zip(shared, counts) if ranks]
        kept = (id(v) for v in variables if v in self.local and own[id(v)] is not None)
        results = {key: own[key] * self.local.factor() for key in kept}
        for bucket in deal(used, self._options.groups, lambda _: 0):
            tensors = [_dense(own[id(variable)], variable) for variable in bucket]
            reduced = compressed(rule.compression, partial(run, TORCH, rule.call(None)), tensors)
            results.update(zip(map(id, bucket), reduced))
        return [results.get(id(variable)) for variable in variables]

    def accumulate(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        passes = self._options.passes
        weight = 1 / passes if self._options.average_passes else 1
        for grad, key in zip(grads, map(id, variables)):
            if grad is not None:
                self._sums[key] = grad.detach() * weight + self._sums.get(key, 0)
        self._passes_seen += 1
        if self._passes_seen % passes:
            return skip()
        return apply(self.reduce([self._sums.pop(id(v), None) for v in variables], variables))


def _dense(grad: Tensor | None, variable: Any) -> Tensor:
    return torch.zeros_like(variable.value) if grad is None else grad.to_dense()


def as_tensor(value: Any) -> Tensor:
    return torch.as_tensor(getattr(value, "value", value))


def evaluate(result: Tensor) -> Tensor:
    return result


def broadcast_variables(variables: Sequence[Any], root_rank: int, device: str) -> None:
    """`device` places TensorFlow's ops, and has no meaning here."""
    hvd.broadcast_parameters([variable.value for variable in variables], root_rank)
