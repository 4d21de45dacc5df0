"""`backward_passes_per_step`: summing gradients locally, and reducing every so often."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from hvdbind.common.training import Options, gatherings
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.reducer import Reducer
from hvdbind.tensorflow.reductions import is_sparse, scaled
from hvdbind.tensorflow.tracing import as_written


def counter_and_zeros(variables: Sequence[Any]) -> tuple[Any, list[Any]]:
    """State for a count and for each variable, which is neither saved nor broadcast."""
    return _zeros([], tf.int64), [_zeros(v.shape, v.dtype) for v in variables]


def _zeros(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        zeros = tf.zeros(shape, tf.as_dtype(dtype).base_dtype)
        if tf.executing_eagerly():
            return tf.Variable(zeros, trainable=False)
        collections = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
        return tf.compat.v1.Variable(zeros, False, collections, use_resource=True)


class Accumulator:
    def __init__(self, reducer: Reducer, options: Options) -> None:
        self._reducer = reducer
        self._passes = options.passes
        self._factor = 1 / options.passes if options.average_passes else 1
        self._state: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}
        gatherings.add(self)

    def abandon_round(self) -> None:
        """In TF1 there is no session at hand, and the program must run the local initializer."""
        for variable in (
            tf.nest.flatten(list(self._state.values())) if tf.executing_eagerly() else ()
        ):
            variable.assign(tf.zeros_like(variable))

    @as_written
    def add(self, grads: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], Tensor]:
        """Returns the sums so far, reduced if they are due, and whether they are."""
        if any(map(is_sparse, grads)) and not self._reducer.rule.sparse_as_dense:
            raise ValueError("With backward_passes_per_step > 1, pass sparse_as_dense=True.")
        present = [(g, v) for g, v in zip(grads, variables) if g is not None]
        trained = [variable for _, variable in present]
        count, sums = self._state_for(trained)
        added = [total.assign_add(tf.convert_to_tensor(g)) for total, (g, _) in zip(sums, present)]
        totals = [tf.identity(total) for total in added]
        due = tf.equal(count.assign_add(1) % self._passes, 0)

        def reduce() -> list[Tensor]:
            reduced = self._reducer.reduce(totals, trained)
            with tf.control_dependencies(reduced):
                cleared = [total.assign(tf.zeros_like(total)) for total in sums]
            with tf.control_dependencies(cleared):
                return [tf.identity(scaled(grad, self._factor)) for grad in reduced]

        results = iter(tf.nest.flatten(tf.cond(due, reduce, lambda: totals)))
        return [None if grad is None else next(results) for grad in grads], due

    def _state_for(self, variables: list[Any]) -> tuple[Any, list[Any]]:
        key = tuple(map(id, variables))
        if key not in self._state:
            self._state[key] = counter_and_zeros(variables)
        return self._state[key]


@as_written
def either(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A `tf.cond` for branches that are run for their effects."""

    def effects_of(branch: Callable[[], Any]) -> Tensor:
        returned = [value for value in tf.nest.flatten(branch()) if value is not None]
        in_tf1 = not tf.compat.v1.executing_eagerly_outside_functions()
        with tf.control_dependencies(returned if in_tf1 else []):
            return tf.constant(True)

    outcome = tf.cond(condition, lambda: effects_of(then), lambda: effects_of(otherwise))
    return None if tf.executing_eagerly() else outcome.op
