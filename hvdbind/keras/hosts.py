"""`sync_hosts_every` for Keras 3, on every backend.

The outer state is an optimizer of its own, in the attribute `outer_optimizer`. Its variables count
among the wrapped optimizer's, so that a step on JAX, a broadcast and a commit carry them. A file
keeps them apart, and so still loads into a plain optimizer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable

import numpy as np

from hvdbind.keras.distribution import is_keras_3, outer_of
from hvdbind.keras.library import package_of, support_for
from hvdbind.training.hosts import ONLY_KERAS_3, HostRule
from hvdbind.training.replicas import distinct_names
from hvdbind.training.rules import Options


def check_optimizer(optimizer: Any) -> None:
    """Raises ValueError for an optimizer that cannot take the argument."""
    if not is_keras_3(optimizer):
        raise ValueError(ONLY_KERAS_3)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    for each in [inner, *getattr(inner, "optimizers", ())]:
        if each.use_ema:
            raise ValueError(
                "sync_hosts_every cannot go with use_ema, since each host would end with a moving "
                "average of its own."
            )
        if getattr(each, "gradient_accumulation_steps", None):
            raise ValueError(
                "sync_hosts_every cannot go with gradient_accumulation_steps. "
                "Use backward_passes_per_step."
            )


def without_outer(own: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a method that must see only the variables that a plain optimizer has."""
    if not (outer := outer_of(optimizer)):
        return own(optimizer, *args, **kwargs)
    with outer.hidden():
        return own(optimizer, *args, **kwargs)


def members_for(base: Any) -> dict[str, Any]:
    """What a subclass of `base` adds in order to carry an outer optimizer."""

    def variables(self: Any) -> list[Any]:
        own, outer = without_outer(base.variables.fget, self), outer_of(self)
        return [*own, *(outer.variables if outer and outer.shows else ())]

    @functools.wraps(base.build)
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        base.build(self, *args, **kwargs)
        if outer := outer_of(self):
            outer.build(self._trainable_variables)

    return {
        "variables": property(variables),
        "build": build,
        "save_own_variables": functools.partialmethod(_plain_method, base.save_own_variables),
        "load_own_variables": functools.partialmethod(_plain_method, base.load_own_variables),
    }


def _plain_method(optimizer: Any, own: Callable[..., Any], store: Any) -> None:
    without_outer(own, optimizer, store)


def attach_outer(optimizer: Any, options: Options) -> None:
    """It has one place in a file, whether a LossScaleOptimizer is wrapped or goes around ours."""
    holder = getattr(optimizer, "inner_optimizer", optimizer)
    if options.hosts:
        outer_class = _outer_class(package_of(optimizer))
        holder.outer_optimizer = outer_class(options.hosts, options.rule.compression)
        if optimizer.built:
            holder.outer_optimizer.build(optimizer._trainable_variables)
    elif outer_of(optimizer):  # it was made from one that had the argument
        del holder.outer_optimizer


@functools.cache
def _outer_class(keras: Any) -> type:
    members = {"_support": support_for(keras)}
    return type("OuterOptimizer", (_Rounds, keras.optimizers.Optimizer), members)


class _Rounds:
    """Goes with Keras's Optimizer, whose `iterations` here count the steps of the round."""

    _support: Any
    built: bool
    iterations: Any
    variables: list[Any]
    add_variable_from_reference: Callable[..., Any]

    def __init__(self, rule: HostRule, compression: Any) -> None:
        super().__init__(learning_rate=lambda: rule.lr, name="outer")  # type: ignore[call-arg]
        self.shows = True  # among the wrapped optimizer's variables
        self._round = _Round(rule, self._support.HostLink(rule, compression))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        before, self.shows = self.shows, False
        try:
            yield
        finally:
            self.shows = before

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        own, add = self._round, self.add_variable_from_reference
        # Those that a gradient overwrites, such as the scales of float8, are a host's statistics.
        own.weights = [v for v in variables if not getattr(v, "overwrite_with_gradient", False)]
        own.anchors = [add(weight, name="anchor") for weight in own.weights]
        own.momenta = [add(weight, name="momentum") for weight in own.weights if own.rule.momentum]
        self.built = True

    def load_own_variables(self, store: Any) -> None:
        fits = len(store.keys()) == len(self.variables)
        self.load([store[str(index)] for index in range(len(self.variables))] if fits else [])

    def load(self, values: Sequence[Any]) -> None:
        """Other state than its own, as a plain optimizer's file has, begins a new round at rest."""
        fits = len(values) == len(self.variables)
        for index, variable in enumerate(self.variables):
            variable.assign(values[index] if fits else np.zeros(variable.shape))

    def step(self, inner_step: Callable[[Any], Any], grads: Any) -> Any:
        self._begin_round()
        with self.hidden():
            result = inner_step(grads)
        self.iterations.assign_add(1)
        self._when(self._steps() >= self._round.rule.every, self._meet)
        return result

    def sync_hosts(self) -> None:
        self._begin_round()
        self._meet()

    def _begin_round(self) -> None:
        def take_anchors() -> None:
            for anchor, weight in zip(self._round.anchors, self._read(self._round.weights)):
                anchor.assign(1 * weight)  # a copy, as a step on JAX consumes both

        self._support.when(self._steps() == 0, take_anchors, self._round.anchors)

    def _meet(self) -> None:
        own = self._round
        names = distinct_names([getattr(v, "path", None) or v.name for v in own.weights])
        steps = own.link.agree(self._steps(), dict(zip(names, self._read(own.anchors))))
        if own.weights:
            self._when(steps > 0, self._exchange)

    def _exchange(self) -> None:
        own = self._round
        values = map(self._read, (own.weights, own.anchors, own.momenta))
        weights, momenta = own.rule.exchange(own.link.average, *values)
        for variable, value in zip([*own.weights, *own.momenta], [*weights, *momenta]):
            constraint = getattr(variable, "constraint", None)
            variable.assign(constraint(value) if constraint else value)
        self.iterations.assign(0)

    def _when(self, condition: Any, action: Callable[[], None]) -> None:
        own = self._round
        self._support.when(condition, action, [self.iterations, *own.weights, *own.momenta])

    def _steps(self) -> Any:
        return self._support.as_tensor(self.iterations)

    def _read(self, variables: Sequence[Any]) -> list[Any]:
        return list(map(self._support.as_tensor, variables))


class _Round:
    """Holds what Keras and TensorFlow should not track as the attributes of an optimizer."""

    def __init__(self, rule: HostRule, link: Any) -> None:
        self.rule = rule
        self.link = link
        self.weights: list[Any] = []
        self.anchors: list[Any] = []
        self.momenta: list[Any] = []
