"""Reading and replacing the values of a parameter's gradient."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.torch import placeholders
from hvdbind.torch.adapter import is_expanded


def dense_gradient(parameter: Tensor) -> Tensor:
    grad = parameter.grad
    if grad is None:
        if is_lazy(parameter):
            raise ValueError(
                "Another rank has a gradient for a lazy parameter that this rank has not "
                "initialised. Run every lazy module once on every rank before training."
            )
        return torch.zeros_like(parameter)
    return grad.to_dense() if grad.is_sparse else grad


def own_dense_gradient(parameter: Tensor) -> Tensor:
    """Gives the parameter one if it has none, as it is about to receive the other ranks'."""
    grad = parameter.grad
    if grad is None or grad.is_sparse:
        parameter.grad = grad = dense_gradient(parameter)
    elif not _is_writable(grad):
        parameter.grad = grad = torch.empty_like(parameter).copy_(grad)
    return grad


def _is_writable(grad: Tensor) -> bool:
    """Autograd may give a lazily conjugated gradient, or one that repeats a single value."""
    return not (grad.is_conj() or grad.is_neg()) and (grad.is_contiguous() or not is_expanded(grad))


def store(parameter: Tensor, result: Tensor) -> None:
    """Keeps the gradient object and, if it is dense, its memory, so that views stay valid."""
    grad = parameter.grad
    if grad is None or grad.layout != result.layout or not (grad.is_sparse or _is_writable(grad)):
        parameter.grad = result
    else:
        placeholders.unmark(grad)
        grad.copy_(result)
