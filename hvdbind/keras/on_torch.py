"""What Keras needs of the torch binding. on_tensorflow.py has the same names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

import hvdbind.torch as hvd
from hvdbind.common.collectives import run
from hvdbind.common.compression import compressed
from hvdbind.common.recovery import accumulators
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.finite import limit_for, not_finite
from hvdbind.torch.parameters import checksum
from hvdbind.torch.techniques.hosts import HostLink
from hvdbind.training.buckets import reduce_in_buckets
from hvdbind.training.finite import Suspects
from hvdbind.training.reducer import ABSENT, DENSE, Reducer
from hvdbind.training.replicas import Replica, distinct_names
from hvdbind.training.rules import LocalVariables, Options

__all__ = [
    "OPTIMIZER_METHODS",
    "HostLink",
    "Steps",
    "as_tensor",
    "broadcast_variables",
    "evaluate",
    "hvd",
    "jit_obstacle",
    "when",
    "wrap_method",
]

OPTIMIZER_METHODS: dict[str, Callable[..., Any]] = {}


def wrap_method(wrapping: Callable[[Any], Any], own: Callable[..., Any]) -> Any:
    return wrapping(own)


class Steps:
    def __init__(self, options: Options) -> None:
        self.local = LocalVariables(options)
        self._options = options
        self._reducers: dict[tuple[int, ...], Reducer] = {}  # for each list of variables
        self._delay = 0
        self.abandon_round()
        accumulators.add(self)

    def abandon_round(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._passes_seen = 0

    def delay_check(self, steps: int) -> None:
        self._delay = steps

    def reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if not self._options.rule.is_shared():
            return list(grads)
        return self.local.reduce_others(partial(self._reduce_shared, optimizer), grads, variables)

    def _reduce_shared(self, optimizer: Any, grads: list[Any], shared: list[Any]) -> list[Any]:
        """A gradient that only some ranks have counts as zero on the others."""
        rule = self._options.rule

        def reduce(_: int, bucket: list[Tensor]) -> list[Tensor]:
            return compressed(rule.compression, partial(run, TORCH, rule.call(None)), bucket)

        if (key := tuple(map(id, shared))) not in self._reducers:
            self._reducers[key] = Reducer(rule, TORCH, self._delay)
        own = [ABSENT if grad is None else DENSE for grad in grads]
        reducer = self._reducers[key]
        found = not_finite(grads, limit_for(rule.compression)) if reducer.finite.is_on else ()
        suspects = Suspects([shared[position].path for position in found])
        forms = reducer.agree(None, own, partial(_measure, optimizer, shared), suspects)
        dense = [
            _dense(g, v) if form == DENSE else None for g, v, form in zip(grads, shared, forms)
        ]
        return reduce_in_buckets(reduce, dense, shared, self._options.groups)

    def if_finite(
        self, optimizer: Any, grads: list[Any], variables: Sequence[Any], apply: Callable[[], Any]
    ) -> Any:
        return None if not_finite(grads) else apply()

    def accumulate(
        self,
        optimizer: Any,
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
        sums = [self._sums.pop(id(variable), None) for variable in variables]
        return apply(self.reduce(optimizer, sums, variables))


def when(condition: Tensor, action: Callable[[], None], state: list[Any]) -> None:
    if condition:
        with torch.no_grad():
            action()


def _measure(optimizer: Any, variables: list[Any]) -> Replica:
    names = distinct_names([variable.path for variable in variables])
    rate = getattr(optimizer, "learning_rate", None)
    rates = [] if rate is None else as_tensor(rate).detach().flatten().tolist()
    return Replica([checksum(name, v.value) for name, v in zip(names, variables)], rates)


def _dense(grad: Tensor | None, variable: Any) -> Tensor:
    return torch.zeros_like(variable.value) if grad is None else grad.to_dense()


def jit_obstacle(model: Any) -> str | None:
    return "on the torch backend, a compiled step of Keras cannot reduce its gradients"


def as_tensor(value: Any) -> Tensor:
    return torch.as_tensor(getattr(value, "value", value))


def evaluate(result: Tensor) -> Tensor:
    return result


def broadcast_variables(variables: Sequence[Any], root_rank: int, device: str) -> None:
    """`device` places TensorFlow's ops, and has no meaning here."""
    hvd.broadcast_parameters([variable.value for variable in variables], root_rank)
