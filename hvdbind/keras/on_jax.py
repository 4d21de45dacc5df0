"""What Keras needs of the JAX binding. on_tensorflow.py has the same names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import jax
import jax.numpy as jnp

import hvdbind.jax as hvd
from hvdbind.bootstrap import settings
from hvdbind.contract.framework import Tensor
from hvdbind.jax.accumulation import HostSums
from hvdbind.jax.hosts import HostLink
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.mpi_ops import apply_to_leaves
from hvdbind.jax.optimizer import Checker, all_finite
from hvdbind.training.buckets import reduce_in_buckets
from hvdbind.training.finite import SKIP
from hvdbind.training.replicas import distinct_names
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
        self._checker = Checker(options.rule)
        self._sums = HostSums(options.passes, options.average_passes)

    def delay_check(self, steps: int) -> None:
        self._checker.delay = steps

    def reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if not self._options.rule.is_shared():
            return list(grads)
        return self.local.reduce_others(partial(self._reduce_shared, optimizer), grads, variables)

    def _reduce_shared(self, optimizer: Any, grads: list[Any], shared: list[Any]) -> list[Any]:
        """A gradient that is None here counts as zero, since another rank may have it."""
        rule, names = self._options.rule, distinct_names([variable.path for variable in shared])
        weights = dict(zip(names, map(as_tensor, shared)))

        def reduce(number: int, bucket: list[tuple[str, Tensor]]) -> list[Tensor]:
            own_names, tensors = map(list, zip(*bucket))
            rider = self._checker.rider(own_names, {} if number else weights, _rate(optimizer))
            return list(apply_to_leaves(rule.call(None), tensors, rule.compression, rider))

        named: list[Any] = list(zip(names, map(_dense, grads, shared)))
        # Each bucket would count the step that it skips.
        groups = None if settings.check_finite() == SKIP else self._options.groups
        return reduce_in_buckets(reduce, named, shared, groups)

    def if_finite(
        self, optimizer: Any, grads: list[Any], variables: Sequence[Any], apply: Callable[[], Any]
    ) -> Any:
        return _either(all_finite(grads), apply, list, [*variables, *optimizer.variables])

    def accumulate(
        self,
        optimizer: Any,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        sums, due = self._sums.add(list(map(_dense, grads, variables)))

        def step() -> Any:
            return apply(self.reduce(optimizer, sums, variables))

        return _either(due, step, skip, [*variables, *optimizer.variables])


def when(condition: Tensor, action: Callable[[], None], state: list[Any]) -> None:
    _either(condition, action, list, state)


def _either(
    condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any], state: list[Any]
) -> Any:
    """Runs one of two actions, which may assign to the variables of `state`."""
    if not is_tracing():
        return then() if condition else otherwise()

    def outcome(action: Callable[[], Any]) -> list[Tensor]:
        """A branch of a cond may not leave its values in the variables."""
        before = list(map(as_tensor, state))
        action()
        after = list(map(as_tensor, state))
        _assign(state, before)
        return after

    branches = partial(outcome, then), partial(outcome, otherwise)
    return _assign(state, jax.lax.cond(condition, *branches))


def _rate(optimizer: Any) -> Tensor:
    rate = getattr(optimizer, "learning_rate", None)
    return () if rate is None else as_tensor(rate)


def _dense(grad: Any, variable: Any) -> Tensor:
    if grad is None:
        return jnp.zeros(variable.shape, variable.dtype)
    return grad.todense() if hasattr(grad, "todense") else as_tensor(grad)


def _assign(variables: Sequence[Any], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


def jit_obstacle(model: Any) -> str | None:
    return None


def as_tensor(value: Any) -> Tensor:
    return jnp.asarray(getattr(value, "value", value))


def evaluate(result: Tensor) -> Tensor:
    return result


def broadcast_variables(variables: Sequence[Any], root_rank: int, device: str) -> None:
    """`device` places TensorFlow's ops, and has no meaning here."""
    _assign(variables, hvd.broadcast_parameters(list(map(as_tensor, variables)), root_rank))
