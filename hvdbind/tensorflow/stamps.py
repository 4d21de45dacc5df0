"""Tells whether the gradient that has come back is that of the message which was sent.

TensorFlow chooses the order in which it differentiates inner functions and loops, and ranks whose
graphs differ may choose otherwise. Their gradients would then be swapped. So each travels with a
stamp, which is a checksum of the message that it belongs to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import python_op
from hvdbind.training.replicas import checksum

_DIGITS, _BASE = 4, 256  # which every float holds exactly


class Stamps(NamedTuple):
    sent: Tensor
    received: Tensor

    @classmethod
    def of(cls, sent: Tensor, received: Tensor) -> Stamps:
        """Call it in the forward pass, since XLA may round a value otherwise when it recomputes."""
        return cls(
            *tf.unstack(tf.reshape(_call(_stamp, [sent, received], 2 * _DIGITS), [2, _DIGITS]))
        )

    def attach(self, grad: Tensor) -> Tensor:
        return tf.concat([tf.reshape(grad, [-1]), tf.cast(self.received, grad.dtype)], 0)

    def detach(self, stamped: Tensor, like: Tensor, dest: int | None) -> Tensor:
        """Returns the gradient that `dest` has sent back, or raises."""
        found = tf.cast(tf.math.real(tf.stop_gradient(stamped[-_DIGITS:])), tf.float64)
        checks = [] if dest is None else [_call(_compare, [self.sent, found], 1, dest)]
        with tf.control_dependencies(checks):
            return tf.reshape(stamped[:-_DIGITS], tf.shape(like))


def _call(
    function: python_op.Function, tensors: list[Tensor], length: int, *arguments: Any
) -> Tensor:
    if tf.executing_eagerly():
        return tf.constant(function.run(list(map(_Eager, tensors)), *arguments), tf.float64)
    return tf.stop_gradient(python_op.call(function, *arguments, tensors=tensors, length=length))


class _Eager(NamedTuple):
    tensor: Tensor

    def view(self) -> Any:
        return self.tensor.numpy()


@python_op.register("stamp_messages")
def _stamp(messages: Sequence[Any]) -> Sequence[float]:
    values = (checksum("", message.view()).value for message in messages)
    return [value // _BASE**place % _BASE for value in values for place in range(_DIGITS)]


@python_op.register("compare_stamps")
def _compare(stamps: Sequence[Any], dest: int) -> Sequence[float]:
    own, found = (stamp.view().tolist() for stamp in stamps)
    if own != found:
        raise ValueError(
            f"Rank {dest} has sent back the gradient of another sendrecv, since TensorFlow "
            "differentiates the two ranks' inner functions or loops in different orders. Give the "
            "ranks the same graph, or make the calls in one function."
        )
    return [0]
