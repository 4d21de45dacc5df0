"""Wrappers for `tf.compat.v1.train.Optimizer`."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import Any

import tensorflow as tf

from hvdbind.tensorflow.accumulation import Accumulator, Round, either
from hvdbind.tensorflow.reducer import Reducer
from hvdbind.tensorflow.replicas import Checker, Rates
from hvdbind.tensorflow.tracing import as_if_called_directly, upstream
from hvdbind.training.rules import Options


class _Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: Options
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._reducer = Reducer(options, Checker.new())
        self._accumulator = Accumulator(self._reducer, options)
        self._passes = options.passes
        self.process_set = options.rule.process_set
        self.__module__ = "horovod.tensorflow"

    def __repr__(self) -> str:
        """Clients look for Horovod's name here and in `__module__`, or they wrap it again."""
        return f"<{self.__module__}.DistributedOptimizer of hvdbind, around {self._optimizer!r}>"

    def _learning_rates(self) -> Rates:
        """Not one that needs a feed, which a run of the gradients alone may lack."""
        own = vars(self._optimizer)
        rate = own.get("_learning_rate", own.get("_lr"))
        if callable(rate) and tf.executing_eagerly():
            return lambda: [rate()]
        known = (isinstance(rate, Real) or tf.is_tensor(rate)) and not upstream([rate]).has_inputs
        return lambda: [rate] * known

    def register_local_var(self, var: Any) -> None:
        """Keeps a variable's gradient on this rank."""
        self._reducer.local.add(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return as_if_called_directly(self._optimizer.compute_gradients)(*args, **kwargs)

    def _apply(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        return as_if_called_directly(self._optimizer.apply_gradients)(pairs, global_step, name)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class ReducingOptimizer(_Wrapper):
    """Reduces in `compute_gradients`, so that a program may clip what it returns."""

    _due: Any = None

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        grads, variables = zip(*super().compute_gradients(*args, **kwargs))
        rates = self._learning_rates()
        if self._passes == 1:
            return list(zip(self._reducer.reduce(grads, variables, rates), variables))
        sums, self._due = self._accumulator.add(grads, variables, rates)
        return list(zip(sums, variables))

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        if self._due is None:
            return self._apply(pairs, global_step, name)
        # A pass that is not due must still run, though the branch that it takes needs no gradient.
        with tf.control_dependencies([grad for grad, _ in pairs if grad is not None]):
            return either(
                tf.identity(self._due),
                lambda: self._apply(pairs, global_step, name),
                lambda: None if global_step is None else tf.compat.v1.assign_add(global_step, 1),
            )


class AdasumOptimizer(_Wrapper):
    """Takes `passes` local steps, then combines the ranks' changes to the weights."""

    _round: Round | None = None

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        weights = [variable for grad, variable in pairs if grad is not None]
        self._round = self._round or Round(weights)
        count, starts, rates = self._round.count, self._round.values, self._learning_rates()

        def remember() -> Any:
            return [start.assign(weight) for start, weight in zip(starts, weights)]

        def combine() -> Any:
            changes = [w.read_value() - start for w, start in zip(weights, starts)]
            combined = self._reducer.reduce(changes, weights, rates, starts)
            return [w.assign(start + change) for w, start, change in zip(weights, starts, combined)]

        taken = tf.identity(count.assign_add(1))
        with tf.control_dependencies(
            [either(tf.equal((taken - 1) % self._passes, 0), remember, list)]
        ):
            step = self._apply(pairs, global_step, name)
        with tf.control_dependencies([step]):
            return either(tf.equal(taken % self._passes, 0), combine, list)
