"""Looks for gradients that are not finite, as an op of MXNet's engine that comes before theirs."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from hvdbind.contract.framework import Tensor
from hvdbind.mxnet import c_api
from hvdbind.mxnet.adapter import MXNET
from hvdbind.mxnet.compression import FP16Compressor
from hvdbind.training.finite import positions_not_finite


class Look:
    """`names` has what it has found, once an op that reduces any of the gradients has run."""

    def __init__(
        self, grads: Mapping[str, Tensor], compression: Any, status: Tensor = None, index: int = 0
    ) -> None:
        """If it finds any, it sets the number at `index` of the float64 array `status`."""
        self.names: list[str] = []
        arrays = {name: _on_host(grad, compression) for name, grad in grads.items()}

        def look(complete: c_api.Completion) -> None:
            found = positions_not_finite(
                (np.dtype(array.dtype).name, MXNET.address(array), array.size)
                for array in arrays.values()
            )
            self.names = [name for position, name in enumerate(arrays) if position in found]
            if found and status is not None:
                (ctypes.c_double * (index + 1)).from_address(MXNET.address(status))[index] = 1
            complete(None)

        writes = [] if status is None else [status]
        c_api.push(list(arrays.values()), writes, 0, look, lambda: None)


def _on_host(grad: Tensor, compression: Any) -> Tensor:
    """The gradient as it is sent, or from a GPU only its sum."""
    MXNET.describe(grad, False)
    sent = compression.compress(grad)[0] if compression is FP16Compressor else grad
    if sent.ctx.device_type != "gpu":
        return sent
    return sent.astype("float32", copy=False).sum().copyto(mx.cpu())
