"""Blocking collectives as nodes of torch's graph. The rules are in common/gradients.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hvdbind.common import collectives, gradients
from hvdbind.common.collectives import Call
from hvdbind.common.job import dispatcher
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.dynamo import eager_only

_core: Any = torch._C
is_jit_tracing: Callable[[], bool] = _core._is_tracing


@eager_only
def differentiable(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(tensors, (list, tuple)) and _are_recorded(tensors):
        return list(_Collective.apply(call, *tensors))  # type: ignore[no-untyped-call]
    return dispatcher.run(TORCH, call, tensors, False)


def _are_recorded(tensors: Sequence[object]) -> bool:
    """By autograd, `torch.jit.trace` or forward mode, to which a plain result is a constant."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return bool(tensors) and (is_jit_tracing() or forward_ad._current_level >= 0)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        trace = _core._get_tracing_state()
        _core._set_tracing_state(None)  # under `torch.jit.trace`, sizes would be tensors
        try:
            results = collectives.run(TORCH, call, tensors)
            ctx.call, ctx.rows = call, rows_of(tensors)
            ctx.received = results[-1].tolist() if len(results) > len(tensors) else None
        finally:
            _core._set_tracing_state(trace)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = grads[: len(ctx.rows)]  # an alltoall's splits have none
        results = backward(ctx.call, grads, ctx.rows, ctx.received)
        needed = ctx.needs_input_grad[1:]
        return None, *(grad if wanted else None for grad, wanted in zip(results, needed))


def rows_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[0] if tensor.dim() else 0 for tensor in tensors]


def backward(call: Call, grads: Sequence[Tensor], rows: list[int], received: Any) -> list[Tensor]:
    return gradients.backward(Calculus(), call, grads, rows, received)


class Calculus(gradients.Calculus):
    apply = staticmethod(differentiable)

    def vector(self, counts: Sequence[int]) -> Tensor:
        return torch.tensor([counts], device="cpu")

    def offsets(self, counts: Tensor, member: int) -> list[int]:
        return counts[:member].sum(0).tolist()

    def take_rows(self, tensor: Tensor, start: int, rows: int) -> Tensor:
        return tensor[start : start + rows]

    def pad_rows(self, tensor: Tensor, rows: int) -> Tensor:
        missing = rows - len(tensor)
        return (
            torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
        )

    def zero_unless(self, condition: bool, tensor: Tensor) -> Tensor:
        return tensor if condition else tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
