"""Reduces a Keras optimizer's gradients exactly once, before anything else looks at them."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable

from hvdbind.training.finite import FiniteCheck
from hvdbind.training.hosts import within_host
from hvdbind.training.rules import Options


class Distribution:
    def __init__(self, steps_class: Any, options: Options) -> None:
        self.step_rule = within_host(options.rule) if options.hosts else options.rule
        self.steps = steps_class(options._replace(rule=self.step_rule))
        self.options = options
        self.local_variables: list[Any] = []
        self.lost_local_variables = False  # in a copy that could not find its own
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # whose training step reduces
        self.minimizing = False
        self._finite = FiniteCheck(options.rule.process_set)
        self._applying = False  # an outer optimizer has reduced, and is calling the inner one

    def __deepcopy__(self, memo: dict[int, Any]) -> Distribution:
        """For Keras 2, which copies an optimizer's attributes. The process set stays the same."""
        groups = copy.deepcopy(self.options.groups, memo)
        copied = Distribution(type(self.steps), self.options._replace(groups=groups))
        for variable in self.local_variables:
            copied.add_local(variable)
            copied.add_local(copy.deepcopy(variable, memo))
        return copied

    def add_local(self, variable: Any) -> None:
        if self.options.hosts:
            raise ValueError(
                "sync_hosts_every cannot go with local variables, since the hosts average all of "
                "their weights."
            )
        self.lost_local_variables = False
        self.local_variables.append(variable)
        self.steps.local.add(variable)

    def _note_local(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if _holds_own_rows(variable.__class__) and variable not in self.steps.local:
                self.add_local(variable)

    def apply(
        self,
        optimizer: Any,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[..., Any],
    ) -> Any:
        """`apply` is the optimizer's own way to take a list of gradients."""
        if self._applying:
            return apply(grads)
        if self.lost_local_variables:
            raise ValueError(
                "This optimizer is a copy of one with local variables, and does not know its own. "
                "Pass each of them to its register_local_var()."
            )
        self._note_local(variables)
        is_scaler = hasattr(optimizer, "inner_optimizer")
        if not is_scaler and self._finite.skips and self.options.rule.may_be_shared():
            apply = functools.partial(self._apply_if_finite, optimizer, variables, apply)
        if outer := outer_of(optimizer):
            outer.build(variables)
            apply = functools.partial(outer.step, apply)
        with self.flag("_applying"):
            if self.options.passes > 1:
                return self.steps.accumulate(
                    optimizer, grads, variables, apply, lambda: _count_pass(optimizer)
                )
            return apply(self.steps.reduce(optimizer, grads, variables))

    def _apply_if_finite(
        self, optimizer: Any, variables: Sequence[Any], apply: Callable[..., Any], grads: Any
    ) -> Any:
        """The gradients of local variables differ between the ranks, so they have no say."""
        shared = [grad for grad, each in zip(grads, variables) if each not in self.steps.local]
        return self.steps.if_finite(optimizer, shared, variables, lambda: apply(grads))

    def computed(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Keras 2 lets a program ask the optimizer for gradients, and Horovod reduces those."""
        if self.minimizing or self.options.passes > 1:
            return grads
        self._note_local(variables)
        return self.steps.reduce_early(optimizer, grads, variables)

    @contextmanager
    def flag(self, name: str) -> Iterator[None]:
        setattr(self, name, True)
        try:
            yield
        finally:
            setattr(self, name, False)


@functools.cache
def _holds_own_rows(variable_class: type) -> bool:
    """TF Recommenders Addons keeps the rows that this rank has looked up in such a variable.

    It registers those as local by itself, but only with Keras 2's legacy optimizers.
    """
    return any(base.__name__ == "TrainableWrapper" for base in variable_class.__mro__)


def _count_pass(optimizer: Any) -> Any:
    """Horovod counts a pass that only accumulates, and Keras 2 programs have schedules to match.

    Keras 3 has no such programs, and its optimizers take `iterations` for the number of updates.
    """
    return None if is_keras_3(optimizer) else optimizer.iterations.assign_add(1)


def distribution_of(optimizer: Any) -> Distribution | None:
    """Also looks inside a LossScaleOptimizer."""
    found = getattr(optimizer, "_hvdbind", None)
    return found or getattr(getattr(optimizer, "inner_optimizer", None), "_hvdbind", None)


def outer_of(optimizer: Any) -> Any:
    """The outer optimizer of `sync_hosts_every`, if any. Also looks inside a LossScaleOptimizer."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "outer_optimizer", None)


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer, and then any others that a model keeps, as a GAN does."""
    held = [getattr(model, "optimizer", None)]
    for _, value in sorted(getattr(model, "__dict__", {}).items()):
        held += value if isinstance(value, (list, tuple)) else [value]
    return list(
        {id(each): each for each in held if hasattr(type(each), "apply_gradients")}.values()
    )


def distributions_of(model: Any) -> list[Distribution]:
    return list(filter(None, map(distribution_of, optimizers_of(model))))


def is_keras_3(optimizer: Any) -> bool:
    """Takes an optimizer or its class."""
    return hasattr(optimizer, "stateless_apply")
