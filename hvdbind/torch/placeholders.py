"""Zero gradients for parameters that nothing used.

Horovod programs expect every trainable parameter to have a gradient. An optimizer would decay a
parameter with one, which plain torch does not, so these are marked and hidden from its step.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from hvdbind.torch.sparse import sparse_zeros

_MARK = "_hvdbind_placeholder"


def provide(parameter: Tensor, sparse_dims: int) -> None:
    if parameter.grad is None and parameter.requires_grad:
        zeros = sparse_zeros(parameter, sparse_dims) if sparse_dims else torch.zeros_like(parameter)
        setattr(zeros, _MARK, True)
        parameter.grad = zeros


def unmark(grad: Tensor) -> None:
    vars(grad).pop(_MARK, None)


def real_gradient(parameter: Tensor) -> Tensor | None:
    grad = parameter.grad
    if grad is not None and _MARK in vars(grad):
        if not (grad._values() if grad.is_sparse else grad).any():
            return None
        unmark(grad)  # the program has written to it
    return grad


class Hiding:
    """Takes placeholders away from their parameters, and gives them back."""

    def __init__(self) -> None:
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def hide(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and real_gradient(parameter) is None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def restore(self) -> None:
        while self._hidden:
            parameter, grad = self._hidden.pop()
            if parameter.grad is None:
                parameter.grad = grad
