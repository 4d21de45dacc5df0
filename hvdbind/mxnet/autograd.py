"""Makes a backward pass through a collective an error, where it would lose a gradient in silence.

A result that is only looked at, such as an averaged loss, is never differentiated and so is fine.
"""

from __future__ import annotations

import mxnet as mx
import numpy as np

from hvdbind.contract.framework import Tensor
from hvdbind.mxnet import c_api

_NO_GRADIENT = (
    "hvdbind: A backward pass has reached the result of a collective, which has no gradient in "
    "MXNet. To treat the result as a constant, as Horovod does, call detach() on it or make the "
    "call under mx.autograd.pause()."
)


class _Refusal(mx.autograd.Function):
    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = result

    def forward(self, source: Tensor) -> Tensor:
        self._shape, self._context, self._dtype = source.shape, source.ctx, source.dtype
        return self._result.detach()

    def backward(self, grad: Tensor) -> Tensor:
        """Gives a failed array, since MXNet would drop the text of an exception."""
        failed = mx.nd.empty(self._shape, self._context, self._dtype)
        c_api.push([], [failed], 0, lambda complete: complete(_NO_GRADIENT), lambda: None)
        return failed


def refuse_gradient(result: Tensor, source: Tensor) -> Tensor:
    """Returns the values of `result`. Reading a gradient that needs to pass through them raises."""
    if not (mx.autograd.is_recording() and np.dtype(source.dtype).kind == "f" and source.size):
        return result
    # MXNet drops what a Function gives straight to a parameter whose `grad_req` is "add".
    return _Refusal(result)(source.reshape(-1))
