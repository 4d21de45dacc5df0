"""`backward_passes_per_step`: summing gradients locally, and reducing every so often."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.naming import has_program_order
from hvdbind.tensorflow.reducer import Reducer
from hvdbind.tensorflow.reductions import is_sparse, scaled
from hvdbind.tensorflow.replicas import Rates
from hvdbind.tensorflow.saving import SavedAsZeros
from hvdbind.training.rounds import accumulators
from hvdbind.training.rules import Options

_INITIALIZERS = "hvdbind_round_initializers"  # a collection of a TF1 graph


class Round:
    """A count of passes, and a value for each variable."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self.count = _zeros([], tf.int64)
        self.values = [_zeros(variable.shape, variable.dtype) for variable in variables]
        self._is_eager = has_program_order()
        with tf.init_scope():
            self._saved = [SavedAsZeros(v) for v in (self.count, *self.values) if self._is_eager]
        accumulators.add(self)

    def abandon_round(self) -> None:
        """A TF1 graph's needs a session: see `abandon_rounds_in`."""
        if tf.executing_eagerly() and self._is_eager:
            for variable in (self.count, *self.values):
                variable.assign(tf.zeros_like(variable))


def abandon_rounds_in(session: Any) -> None:
    session.run(session.graph.get_collection(_INITIALIZERS))


def _zeros(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        zeros = tf.zeros(shape, tf.as_dtype(dtype).base_dtype)
        if tf.executing_eagerly():
            return tf.Variable(zeros, trainable=False)
        # A global one, as many programs run no other initializer.
        variable = tf.compat.v1.Variable(zeros, trainable=False, use_resource=True)
        tf.compat.v1.add_to_collection(_INITIALIZERS, variable.initializer)
        return variable


class Accumulator:
    def __init__(self, reducer: Reducer, options: Options) -> None:
        self._reducer = reducer
        self._passes = options.passes
        self._factor = 1 / options.passes if options.average_passes else 1
        self._rounds: dict[tuple[int, ...], Round] = {}

    def add(
        self, grads: Sequence[Any], variables: Sequence[Any], rates: Rates
    ) -> tuple[list[Any], Tensor]:
        """Returns the sums so far, reduced if they are due, and whether they are."""
        if any(map(is_sparse, grads)) and not self._reducer.rule.sparse_as_dense:
            raise ValueError("With backward_passes_per_step > 1, pass sparse_as_dense=True.")
        # In eager code the passes, like the ranks, may differ in which gradients they have.
        kept = [i for i, grad in enumerate(grads) if grad is not None or tf.executing_eagerly()]
        trained = [variables[index] for index in kept]
        state = self._round_of(trained)
        count, sums = state.count, state.values
        totals = [_add_to(total, grads[index]) for total, index in zip(sums, kept)]
        due = tf.equal(count.assign_add(1) % self._passes, 0)

        def reduce() -> list[Tensor]:
            reduced = self._reducer.reduce(totals, trained, rates)
            with tf.control_dependencies([grad for grad in reduced if grad is not None]):
                cleared = [total.assign(tf.zeros_like(total)) for total in sums]
            with tf.control_dependencies(cleared):
                return [g if g is None else tf.identity(scaled(g, self._factor)) for g in reduced]

        results = dict(zip(kept, tf.nest.flatten(tf.cond(due, reduce, lambda: totals))))
        return list(map(results.get, range(len(grads)))), due

    def _round_of(self, variables: list[Any]) -> Round:
        key = tuple(map(id, variables))
        if key not in self._rounds:
            self._rounds[key] = Round(variables)
        return self._rounds[key]


def _add_to(total: Any, grad: Any) -> Tensor | None:
    """Returns the sum so far, or None if no pass has added anything to it."""
    if grad is not None:
        return tf.identity(total.assign_add(tf.convert_to_tensor(grad)))
    return tf.identity(total) if tf.reduce_any(total != 0) else None


def either(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A `tf.cond` for branches that are run for their effects."""

    def effects_of(branch: Callable[[], Any]) -> Tensor:
        returned = [value for value in tf.nest.flatten(branch()) if value is not None]
        in_tf1 = not tf.compat.v1.executing_eagerly_outside_functions()
        with tf.control_dependencies(returned if in_tf1 else []):
            return tf.constant(True)

    outcome = tf.cond(condition, lambda: effects_of(then), lambda: effects_of(otherwise))
    if tf.executing_eagerly():
        return None
    return outcome if tf.inside_function() else outcome.op  # a function cannot return an op
