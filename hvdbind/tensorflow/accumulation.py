"""`backward_passes_per_step`: summing gradients locally, and reducing every so often."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common.recovery import accumulators
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import python_op
from hvdbind.tensorflow.naming import has_program_order
from hvdbind.tensorflow.reducer import Reduce, Reducer
from hvdbind.tensorflow.reductions import is_sparse, scaled
from hvdbind.tensorflow.tracing import SavedAsZeros
from hvdbind.training.rules import Options

LOCAL_SUMS = "hvdbind_local_sums"  # a TF1 collection, with the names of what no broadcast takes


class _Resets:
    """Tells a graph of a reset, as we can reach neither a session's variables nor loaded ones."""

    def __init__(self) -> None:
        self._count = 0
        self._known_to: dict[str, int] = {}  # the count that each round knows, by its key
        accumulators.add(self)

    def abandon_round(self) -> None:
        self._count += 1

    def is_news_to(self, key: str) -> bool:
        """A worker that has just come into an elastic job may have been sent another's sums."""
        known = self._known_to.get(key, None if settings.is_elastic() else self._count)
        self._known_to[key] = self._count
        return known != self._count


_resets = _Resets()


@python_op.register("round.is_abandoned")
def _is_abandoned(inputs: list[Any], key: str) -> list[int]:
    return [_resets.is_news_to(key)]


class Round:
    """A count of passes, and a value for each variable. A reset sets all of them to zero."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._count = _zeros([], tf.int64)
        self.values = [_zeros(variable.shape, variable.dtype) for variable in variables]
        self._key = uuid.uuid4().hex
        self._is_eager = has_program_order()
        if self._is_eager:
            with tf.init_scope():
                self._saved = list(map(SavedAsZeros, (self._count, *self.values)))
            _resets.is_news_to(self._key)
            accumulators.add(self)

    def abandon_round(self) -> None:
        """The variables are eager ones, though the caller may be inside a TF1 graph."""
        with tf.__internal__.eager_context.eager_mode():
            self._clear()

    def _clear(self) -> list[Any]:
        return [
            variable.assign(tf.zeros_like(variable)) for variable in (self._count, *self.values)
        ]

    def begin_pass(self) -> Tensor:
        """Returns the pass's number, from 1. Whatever uses the values must wait for it."""
        cleared = []
        if not self._is_eager or settings.is_elastic():
            if tf.executing_eagerly():
                is_abandoned = _resets.is_news_to(self._key)
            else:
                is_abandoned = python_op.call(_is_abandoned, self._key)[0] > 0
            cleared.append(either(is_abandoned, self._clear, list))
        with tf.control_dependencies(cleared):
            return tf.identity(self._count.assign_add(1))


def _zeros(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        zeros = tf.zeros(shape, tf.as_dtype(dtype).base_dtype)
        if tf.executing_eagerly():
            return tf.Variable(zeros, trainable=False)
        # A global one, as many programs run no other initializer.
        return tf.compat.v1.Variable(zeros, trainable=False, use_resource=True)


class Rounds:
    """An optimizer has a round for each list of variables that it trains."""

    def __init__(self, are_sums: bool) -> None:
        self._are_sums = are_sums
        self._rounds: dict[tuple[int, ...], Round] = {}

    def of(self, variables: Sequence[Any]) -> Round:
        key = tuple(map(id, variables))
        if key not in self._rounds:
            self._rounds[key] = Round(variables)
            if self._are_sums and not has_program_order():
                for total in self._rounds[key].values:
                    total.graph.add_to_collection(LOCAL_SUMS, total.name)
        return self._rounds[key]


class Accumulator:
    def __init__(self, reducer: Reducer, options: Options) -> None:
        self._reducer = reducer
        self._passes = options.passes
        self._factor = 1 / options.passes if options.average_passes else 1
        self._rounds = Rounds(are_sums=True)

    def add(
        self, grads: Sequence[Any], variables: Sequence[Any], reduce: Reduce
    ) -> tuple[list[Any], Tensor]:
        """Returns the sums so far, reduced if they are due, and whether they are."""
        if any(map(is_sparse, grads)) and not self._reducer.rule.sparse_as_dense:
            raise ValueError("With backward_passes_per_step > 1, pass sparse_as_dense=True.")
        # In eager code the passes, like the ranks, may differ in which gradients they have.
        kept = [i for i, grad in enumerate(grads) if grad is not None or tf.executing_eagerly()]
        trained = [variables[index] for index in kept]
        state = self._rounds.of(trained)
        number, sums = state.begin_pass(), state.values
        with tf.control_dependencies([number]):
            totals = [_add_to(total, grads[index]) for total, index in zip(sums, kept)]
        due = tf.equal(number % self._passes, 0)

        def conclude() -> list[Tensor]:
            reduced = reduce(totals, trained)
            with tf.control_dependencies([grad for grad in reduced if grad is not None]):
                cleared = [total.assign(tf.zeros_like(total)) for total in sums]
            with tf.control_dependencies(cleared):
                return [g if g is None else tf.identity(scaled(g, self._factor)) for g in reduced]

        results = dict(zip(kept, tf.nest.flatten(tf.cond(due, conclude, lambda: totals))))
        return list(map(results.get, range(len(grads)))), due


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
