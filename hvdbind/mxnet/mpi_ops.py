"""The collectives on MXNet's arrays.

An allreduce or broadcast returns at once, like any MXNet op, and raises MXNetError when its output
is read if it failed. The others wait, since the shapes of their results depend on the other ranks.
Of the ops that are ready, MXNet starts those with a higher `priority` first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mxnet as mx

from hvdbind.common import *  # noqa: F403 (programs also reach these names through this module)
from hvdbind.common.api import Collectives
from hvdbind.common.collectives import Call
from hvdbind.common.collectives import join as join
from hvdbind.common.compression import compressed
from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.common.handles import poll as poll
from hvdbind.common.handles import synchronize as synchronize
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.validation import is_empty
from hvdbind.contract.engine import Handle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER, Average
from hvdbind.mxnet import dispatch
from hvdbind.mxnet.adapter import MXNET, empty
from hvdbind.mxnet.compression import Compression
from hvdbind.mxnet.dispatch import Pending, enqueue, freeing, refuse_gradient


class _MXNetCollectives(Collectives[Tensor]):
    def _start(self, call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> Handle:
        return Pending(call, tensors, in_place)


_ops = _MXNetCollectives(MXNET)

allreduce_async = _ops.allreduce_async
allreduce_async_ = _ops.allreduce_async_
grouped_allreduce_async = _ops.grouped_allreduce_async
grouped_allreduce_async_ = _ops.grouped_allreduce_async_
allgather_async = _ops.allgather_async
grouped_allgather_async = _ops.grouped_allgather_async
broadcast_async = _ops.broadcast_async
broadcast_async_ = _ops.broadcast_async_
alltoall_async = _ops.alltoall_async
reducescatter_async = _ops.reducescatter_async
grouped_reducescatter_async = _ops.grouped_reducescatter_async
barrier = freeing(_ops.barrier)
broadcast_object = freeing(_ops.broadcast_object)
allgather_object = freeing(_ops.allgather_object)
local_rank_zero_first = _ops.local_rank_zero_first


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Tensor:
    """Returns a new array that combines the ranks' arrays element by element.

    `op` is Average, which is the default, Sum, Min, Max, Product or Adasum. `average` is an older
    way to choose between the first two. The inputs are multiplied by `prescale_factor` and the
    result by `postscale_factor`. `compression` shrinks the tensor while it travels. Every member of
    `process_set` must make the call. Ops pair up by `name`, and unnamed ones by their order. MXNet
    starts ops with a higher `priority` first.

    Raises MXNetError for a bad argument. If the ranks' arguments differ or a member has left the
    job, reading the result raises it.
    """
    return grouped_allreduce(
        [tensor],
        average,
        name,
        priority,
        prescale_factor,
        postscale_factor,
        process_set,
        op,
        compression,
    )[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Tensor:
    """As `allreduce`, but writes the result into `tensor` and returns that."""
    return grouped_allreduce_(
        [tensor], average, name, priority, prescale_factor, postscale_factor, process_set, op
    )[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
    compression: Any = Compression.none,
) -> list[Tensor]:
    """As `allreduce`, but takes a list of `tensors` as one op and returns a list."""
    call = Call(
        ALLREDUCE,
        name,
        process_set,
        op,
        average,
        prescale_factor,
        postscale_factor,
        hints={"priority": priority},
    )
    return [] if is_empty(tensors) else compressed(compression, partial(enqueue, call), tensors)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Tensor]:
    """As `grouped_allreduce`, but writes the results into `tensors` and returns those."""
    call = Call(
        ALLREDUCE,
        name,
        process_set,
        op,
        average,
        prescale_factor,
        postscale_factor,
        hints={"priority": priority},
    )
    return [] if is_empty(tensors) else enqueue(call, tensors, in_place=True)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the ranks' tensors joined along the first dimension, which may differ.

    The other arguments and the errors are those of `allreduce`.
    """
    return grouped_allgather([tensor], name, priority, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """As `allgather`, but takes a list of `tensors` as one op and returns a list."""
    return enqueue(Call(ALLGATHER, name, process_set, hints={"priority": priority}), tensors)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the values that `tensor` has on the global rank `root_rank`.

    The other arguments and the errors are those of `allreduce`.
    """
    call = Call(BROADCAST, name, process_set, root_rank=root_rank, hints={"priority": priority})
    return enqueue(call, [tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """As `broadcast`, but writes the result into `tensor` and returns that."""
    call = Call(BROADCAST, name, process_set, root_rank=root_rank, hints={"priority": priority})
    return enqueue(call, [tensor], in_place=True)[0]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` rows of `tensor` to member i, and returns the rows that arrive here.

    Given `splits`, it also returns how many came from each member. Without it every member gets an
    equal part. The other arguments and the errors are those of `allreduce`.
    """
    call = Call(ALLTOALL, name, process_set, splits=splits, hints={"priority": priority})
    output, received = enqueue(call, [tensor])
    return output if splits is None else (output, received)


def reducescatter(
    tensor: Tensor,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces like `allreduce`, and returns only this rank's share of the rows.

    The lowest ranks get any extra rows, and `op` cannot be Adasum.
    """
    return grouped_reducescatter(
        [tensor], op, name, priority, process_set, prescale_factor, postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """As `reducescatter`, but takes a list of `tensors` as one op and returns a list."""
    call = Call(
        REDUCESCATTER,
        name,
        process_set,
        op,
        None,
        prescale_factor,
        postscale_factor,
        hints={"priority": priority},
    )
    return enqueue(call, tensors)


# Messages, reduce, gather and scatter on MXNet's arrays. They have no gradients.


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
        is_numpy = mx.is_np_array() if like is None else isinstance(like, mx.np.ndarray)
        return placed.as_np_ndarray() if is_numpy else placed

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        return refuse_gradient(result, tensor) if isinstance(tensor, mx.nd.NDArray) else result

    def _wait(self, handle: Handle) -> list[Any]:
        with self._errors():
            return handle.wait()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        dispatch.free_all()
        try:
            yield
        except HorovodInternalError as error:
            raise mx.MXNetError(str(error)) from None


directed_ops = _MXNetOps(MXNET)
