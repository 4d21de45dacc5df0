"""MXNet's arrays as the engines need them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import mxnet as mx
import numpy as np

from hvdbind.common.host_arrays import horovod_adapters
from hvdbind.contract.framework import Framework, Shape, Spec, Tensor
from hvdbind.mxnet import c_api


class MXNet(Framework):
    """`stage` and `deliver` have nothing to do: dispatch.py makes copies as ops of MXNet's."""

    name = "mxnet"

    def __init__(self, outputs: Sequence[Tensor] = ()) -> None:
        """`outputs` has results that the caller was given before the op could run."""
        self._outputs = iter(outputs)

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        if not isinstance(tensor, mx.nd.NDArray):
            raise TypeError(
                f"Expected an NDArray, not {type(tensor).__name__}. "
                "Convert it with mx.nd.array, or use the collectives for objects."
            )
        if isinstance(tensor, mx.nd.sparse.BaseSparseNDArray):
            raise ValueError("Collectives take dense arrays. Convert it with tostype('default').")
        dtype = np.dtype(tensor.dtype)
        return Spec(
            dtype.names[0] if dtype.names else dtype.name, tensor.shape, tensor.ctx.device_type
        )

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        made = next(self._outputs, None)
        return empty(like, shape) if made is None else made

    def empty(self, spec: Spec) -> Tensor:
        return empty(mx.nd.empty(1, mx.cpu(), spec.dtype), spec.shape)

    def address(self, staged: Tensor) -> int:
        return c_api.address_of(staged) if prod(staged.shape) else 0

    def from_numpy(self, array: Any) -> Tensor:
        """Without an op, which the engine's thread could not wait for."""
        tensor = mx.nd.empty(array.shape, mx.cpu(), array.dtype)
        ctypes.memmove(self.address(tensor), array.ctypes.data, array.nbytes)
        return tensor

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor.asnumpy()


def empty(like: Tensor, shape: Shape) -> Tensor:
    """On the CPU, and of the same class: `mx.nd` or `mx.np`."""
    with mx.np_shape(True) if 0 in shape or not shape else nullcontext():  # else 0 means unknown
        made = mx.nd.empty(shape, mx.cpu(), like.dtype)
        return made.as_np_ndarray() if isinstance(like, mx.np.ndarray) else made


MXNET = MXNet()
horovod_adapters.append(MXNET)
