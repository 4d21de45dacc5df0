"""What Keras needs of the TensorFlow binding. on_torch.py and on_jax.py have the same names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

import hvdbind.tensorflow as hvd
from hvdbind.contract.framework import Tensor
from hvdbind.keras.distribution import is_keras_3
from hvdbind.keras.early import EarlyReductions
from hvdbind.tensorflow import xla
from hvdbind.tensorflow.accumulation import Accumulator, either
from hvdbind.tensorflow.naming import has_program_order
from hvdbind.tensorflow.reducer import Reducer, are_reduced
from hvdbind.tensorflow.replicas import Checker, Rates
from hvdbind.tensorflow.tracing import as_if_called_directly, as_written
from hvdbind.training.rules import Options

__all__ = [
    "OPTIMIZER_METHODS",
    "Steps",
    "as_tensor",
    "broadcast_variables",
    "evaluate",
    "hvd",
    "jit_obstacle",
    "wrap_method",
]

Method = Callable[..., Any]

OPTIMIZER_METHODS: dict[str, Method] = {}


def wrap_method(wrapping: Callable[[Method], Method], own: Method) -> Method:
    """AutoGraph must leave our wrapper alone, and still convert a method that the program wrote."""
    return as_written(wrapping(as_if_called_directly(own)))


class Steps:
    def __init__(self, options: Options) -> None:
        self._reducer = Reducer(options, Checker.new())
        self._accumulator = Accumulator(self._reducer, options)
        self._early = EarlyReductions(self._reducer)
        self.local = self._reducer.local

    def delay_check(self, steps: int) -> None:
        self._reducer.checker = self._reducer.checker._replace(delay=steps)

    def reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        may_be_reduced = self._early.take(variables)
        if are_reduced(grads):
            return list(grads)
        reduce = self._early.reduce_unless_done if may_be_reduced else self._reducer.reduce
        return reduce(grads, variables, _rates(optimizer))

    def reduce_early(
        self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]
    ) -> list[Any]:
        self._early.note(variables)
        if are_reduced(grads):
            return list(grads)
        return self._reducer.reduce(grads, variables, _rates(optimizer))

    def accumulate(
        self,
        optimizer: Any,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        sums, due = self._accumulator.add(grads, variables, _rates(optimizer))
        return either(due, lambda: apply(sums), skip)


def _rates(optimizer: Any) -> Rates:
    """A graph reads them at once, as the reducer asks from within a branch."""
    if tf.executing_eagerly():
        return lambda: _read_rates(optimizer)
    rates = _read_rates(optimizer)
    return lambda: rates


def _read_rates(optimizer: Any) -> list[Any]:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_keras_3(optimizer):
        rate = getattr(optimizer, "learning_rate", None)
    elif not hasattr(optimizer, "_hyper"):
        rate = getattr(optimizer, "_learning_rate", None)
    elif has_program_order():
        # Keras 2's older optimizers make their variables in the first step, under this scope.
        with tf.init_scope(), tf.name_scope(optimizer._name):
            _ = optimizer.iterations
            optimizer._create_hypers()
        rate = optimizer._hyper.get("learning_rate")
    else:  # in TF1, making them early would change their names in checkpoints
        rate = None
    if callable(rate):
        is_schedule = hasattr(rate, "get_config")
        return [as_if_called_directly(rate.__call__)(optimizer.iterations)] if is_schedule else []
    return [] if rate is None else [rate]


def jit_obstacle(model: Any) -> str | None:
    """Why none of this model's steps can stay compiled, whatever it holds."""
    if not hasattr(model, "_make_function"):
        return xla.obstacle() or "this Keras is too old to compile a step that has collectives"
    return xla.obstacle()


def as_tensor(value: Any) -> Tensor:
    return tf.convert_to_tensor(value)


def evaluate(result: Tensor) -> Any:
    """In TF1, Keras's functions give values and not nodes."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def broadcast_variables(variables: Sequence[Any], root_rank: int, device: str) -> None:
    with tf.device(device):
        evaluate(hvd.broadcast_variables(variables, root_rank))
