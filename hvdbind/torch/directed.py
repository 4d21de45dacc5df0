"""send, recv, reduce, gather and scatter on torch tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.torch import compiled, dynamo
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.autograd import Calculus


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
    def _take(self, tensor: Any) -> Any:
        compiled.refuse_tracing("send, recv, reduce, gather or scatter")
        return tensor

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


ops = _TorchOps(TORCH)
dynamo.leave_alone(*(op for name, op in vars(DirectedOps).items() if not name.startswith("_")))
