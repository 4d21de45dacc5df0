"""The collectives on torch tensors. Blocking forms that return new tensors are differentiable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hvdbind.common import *  # noqa: F403 (programs also reach these names through this module)
from hvdbind.common import collectives, handles, objects
from hvdbind.common.api import Collectives
from hvdbind.common.collectives import Call
from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.common.job import dispatcher
from hvdbind.common.messages import NEEDS_LIKE, Route
from hvdbind.contract.engine import Handle
from hvdbind.torch import compiled, dynamo, sparse
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.autograd import Calculus, differentiable, is_jit_tracing


class _TorchCollectives(Collectives[Tensor]):
    def _apply(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return compiled.apply(call, tensors) if compiled.is_on() else differentiable(call, tensors)

    def _overwrite(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        if compiled.is_on():
            return compiled.overwrite(call, tensors)
        return _overwrite_eagerly(call, tensors)

    @dynamo.eager_only
    def _start(self, call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> Handle:
        compiled.refuse_tracing("an async op")
        return dispatcher.start(TORCH, call, tensors, in_place, False)

    def _place_counts(self, received: Tensor, splits: object) -> Tensor:
        return received.to(splits.device) if isinstance(splits, Tensor) else received


@dynamo.eager_only
def _overwrite_eagerly(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    if is_jit_tracing():
        return compiled.overwrite(call, tensors, differentiable)
    return dispatcher.run(TORCH, call, tensors, True)


# The engine and its handles cannot be traced, so the compiler ends its graph at each of these.
dynamo.leave_alone(
    collectives.join, handles.poll, handles.synchronize, sparse.sparse_allreduce_async
)
if dynamo.IS_SUPPORTED:
    dynamo.leave_alone(
        collectives.run, collectives.start, handles.issue,
        objects.broadcast_object, objects.allgather_object,
    )  # fmt: skip
else:
    dynamo.leave_methods_alone(_TorchCollectives)

join = collectives.join
poll = handles.poll
synchronize = handles.synchronize
sparse_allreduce_async = sparse.sparse_allreduce_async

_ops = _TorchCollectives(TORCH)

allreduce = _ops.allreduce
allreduce_ = _ops.allreduce_
allreduce_async = _ops.allreduce_async
allreduce_async_ = _ops.allreduce_async_
grouped_allreduce = _ops.grouped_allreduce
grouped_allreduce_ = _ops.grouped_allreduce_
grouped_allreduce_async = _ops.grouped_allreduce_async
grouped_allreduce_async_ = _ops.grouped_allreduce_async_
allgather = _ops.allgather
allgather_async = _ops.allgather_async
grouped_allgather = _ops.grouped_allgather
grouped_allgather_async = _ops.grouped_allgather_async
broadcast = _ops.broadcast
broadcast_ = _ops.broadcast_
broadcast_async = _ops.broadcast_async
broadcast_async_ = _ops.broadcast_async_
alltoall = _ops.alltoall
alltoall_async = _ops.alltoall_async
reducescatter = _ops.reducescatter
reducescatter_async = _ops.reducescatter_async
grouped_reducescatter = _ops.grouped_reducescatter
grouped_reducescatter_async = _ops.grouped_reducescatter_async
barrier = _ops.barrier
broadcast_object = _ops.broadcast_object
allgather_object = _ops.allgather_object
local_rank_zero_first = _ops.local_rank_zero_first


# Messages, reduce, gather and scatter on torch tensors.


class _Tracked(torch.autograd.Function):
    """A result that exists already. It comes in a list, or autograd would take it for a view."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, result: list[Tensor], backward: Backward) -> Tensor:
        ctx.backward_rule = backward
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return ctx.backward_rule(Calculus(), grad), None, None


class _Message(Tensor):
    """A received tensor whose gradient is refused, until the program takes charge of it.

    A pipeline does so with `recv(...).requires_grad_()`, and later sends `grad` back by itself.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.__class__ = Tensor  # type: ignore[assignment]
        return self.detach_().requires_grad_(mode)

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)


class _TorchOps(DirectedOps[Tensor]):
    def _is_tracing(self) -> bool:
        return compiled.is_on()

    def _trace(self, route: Route, tensor: Any) -> Any:
        return compiled.message(route, tensor)

    def _refuse_unknown_shape(self) -> None:
        """Once the graph has ended, this may run as plain Python."""
        if dynamo.is_compiling():
            dynamo.end_graph(NEEDS_LIKE)
        elif dynamo.is_making_fx():
            super()._refuse_unknown_shape()

    def _take(self, tensor: Any) -> Any:
        compiled.refuse_tracing("this message, or a reduce, gather or scatter")
        return tensor

    def _give(self, result: Any, like: Any) -> Any:
        return result if like is None else result.to(like.device)

    def _exchanged(self, route: Route, result: Tensor, tensor: Any, source_wants: bool) -> Tensor:
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("In torch, sendrecv has no forward mode. Use backward().")
        return super()._exchanged(route, result, tensor, source_wants)

    def _received(self, result: Tensor, wanted: bool) -> Tensor:
        message = super()._received(result, wanted)
        if message.requires_grad:
            message.__class__ = _Message
        return message

    def _wants_gradient(self, tensor: Any) -> bool:
        return torch.is_grad_enabled() and getattr(tensor, "requires_grad", False)

    _tells_root = _wants_gradient  # since a backward pass visits all that a result depends on

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        if not (wanted and torch.is_grad_enabled()):
            return result
        source = tensor if self._wants_gradient(tensor) else torch.empty(0, requires_grad=True)
        return _Tracked.apply(source, [result], backward)  # type: ignore[no-any-return,no-untyped-call]


directed_ops = _TorchOps(TORCH)
_traced = ("send", "recv", "sendrecv") if dynamo.IS_SUPPORTED else ()
dynamo.leave_alone(
    DirectedOps._send, DirectedOps._wait, DirectedOps._recv, DirectedOps._exchange,
    *(op for name, op in vars(DirectedOps).items() if not (name[0] == "_" or name in _traced)),
)  # fmt: skip
