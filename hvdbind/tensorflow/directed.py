"""send, recv, reduce, gather and scatter on eager tensors."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdbind.common.directed import NO_GRADIENT_OF_A_MESSAGE, Backward, DirectedOps
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.adapter import TENSORFLOW, to_tensor
from hvdbind.tensorflow.errors import as_tensorflow_errors
from hvdbind.tensorflow.gradients import Calculus, as_tensors, is_on_a_tape, with_gradient


class _TensorFlowOps(DirectedOps[Tensor]):
    _errors = staticmethod(as_tensorflow_errors)
    _last_sent: Tensor = None  # a scalar that a tape takes for a function of that message

    def _take(self, tensor: Any) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "send, recv, reduce, gather and scatter are for eager code. Call them outside the "
                "graph, or use allreduce, allgather, broadcast or alltoall in it."
            )
        return None if tensor is None else as_tensors([tensor])[0]

    def _wait(self, handle: Handle) -> list[Any]:
        with as_tensorflow_errors():
            return handle.wait()

    def _give(self, result: Any, like: Any) -> Tensor:
        return to_tensor(result)

    def _wants_gradient(self, tensor: Any) -> bool:
        return tf.is_tensor(tensor) and is_on_a_tape(as_tensors([tensor]))

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        """A tape knows by itself whether it wants a gradient."""
        if not (tf.is_tensor(tensor) and (result.dtype.is_floating or result.dtype.is_complex)):
            return result

        def gradient(grad: Tensor) -> Any:
            return backward(Calculus(), tf.convert_to_tensor(grad))

        return with_gradient(result, as_tensors([tensor]), gradient)

    def _sending(self, tensor: Any) -> None:
        if self._wants_gradient(tensor):
            self._last_sent = self._track(tf.zeros([]), tensor, True, NO_GRADIENT_OF_A_MESSAGE)

    def _received(self, result: Tensor, wanted: bool) -> Tensor:
        """A tape only follows paths to its own sources, and a message that left is such a path."""
        source = self._last_sent if wanted else None
        return self._track(result, source, wanted, NO_GRADIENT_OF_A_MESSAGE)


ops = _TensorFlowOps(TENSORFLOW)
