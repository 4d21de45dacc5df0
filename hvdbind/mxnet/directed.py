"""send, recv, reduce, gather and scatter on MXNet's arrays. They have no gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx

from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.mxnet import names
from hvdbind.mxnet.adapter import MXNET, empty
from hvdbind.mxnet.autograd import refuse_gradient


class _MXNetOps(DirectedOps[Tensor]):
    def _take(self, tensor: Any) -> Any:
        """A finished copy on the host, as these ops run outside MXNet's engine."""
        if type(tensor) not in (mx.nd.NDArray, mx.np.ndarray):
            return tensor
        copy = empty(tensor, tensor.shape)
        if tensor.size:
            with mx.autograd.pause():
                tensor.copyto(copy).wait_to_read()
        return copy

    def _give(self, result: Any, like: Any) -> Tensor:
        context = mx.current_context() if like is None else like.ctx
        placed = result if result.ctx == context else result.copyto(context)
        return placed.as_np_ndarray() if like is None and mx.is_np_array() else placed

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        return refuse_gradient(result, tensor) if isinstance(tensor, mx.nd.NDArray) else result

    def _wait(self, handle: Handle) -> list[Any]:
        with self._errors():
            return handle.wait()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        names.free_all()
        try:
            yield
        except HorovodInternalError as error:
            raise mx.MXNetError(str(error)) from None


ops = _MXNetOps(MXNET)
