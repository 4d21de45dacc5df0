"""What Keras needs of the TensorFlow binding. on_torch.py has the same names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

import hvdbind.tensorflow as hvd
from hvdbind.common.training import Options
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.accumulation import Accumulator, either
from hvdbind.tensorflow.reducer import Reducer, are_reduced

__all__ = ["Steps", "as_tensor", "broadcast_variables", "evaluate", "hvd"]


class Steps:
    def __init__(self, options: Options) -> None:
        self._reducer = Reducer(options)
        self._accumulator = Accumulator(self._reducer, options)
        self.local = self._reducer.local

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return list(grads) if are_reduced(grads) else self._reducer.reduce(grads, variables)

    def accumulate(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        sums, due = self._accumulator.add(grads, variables)
        return either(due, lambda: apply(sums), skip)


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
