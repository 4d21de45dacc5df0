"""What an optimizer does to its parameters' gradients on its own rank."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.contract.ops import Adasum
from hvdbind.torch.adapter import is_expanded
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.parameters import Groups, parameters_of
from hvdbind.torch.sparse import sparse_zeros

# Zero gradients for parameters that nothing used.
#
# Horovod programs expect every trainable parameter to have a gradient. An optimizer would decay a
# parameter with one, which plain torch does not, so these are marked and hidden from its step.

_MARK = "_hvdbind_placeholder"
_any_provided = False  # most programs need none, and are spared the search for marks


def provide(parameter: Tensor, sparse_dims: int) -> None:
    global _any_provided
    if parameter.grad is None and parameter.requires_grad and not is_lazy(parameter):
        zeros = sparse_zeros(parameter, sparse_dims) if sparse_dims else torch.zeros_like(parameter)
        _any_provided = True
        setattr(zeros, _MARK, True)
        parameter.grad = zeros


def unmark(*grads: Tensor) -> None:
    for grad in grads if _any_provided else ():
        vars(grad).pop(_MARK, None)


def is_blank(grad: Tensor | None) -> bool:
    return grad is None or not (grad._values() if grad.is_sparse else grad).any()


def real_gradient(parameter: Tensor) -> Tensor | None:
    grad = parameter.grad
    if _any_provided and grad is not None and _MARK in vars(grad):
        if is_blank(grad):
            return None
        unmark(grad)  # the program has written to it
    return grad


@functools.cache
def hide_from_checkpoints() -> None:
    """Lets `get_optimizer_state_dict` and its kin fill an empty state, as a load requires.

    They do so only if no parameter has a gradient, and otherwise load no state in silence.
    """
    try:
        module: Any = importlib.import_module("torch.distributed.checkpoint.state_dict")
        fill_state = module._init_optim_state
    except (ImportError, AttributeError):  # such as before torch 2.2
        return

    @functools.wraps(fill_state)
    def without_placeholders(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        hiding = Hiding()
        hiding.hide(optimizer.param_groups)
        try:
            return fill_state(optimizer, *args, **kwargs)
        finally:
            hiding.restore()

    module._init_optim_state = without_placeholders


class Hiding:
    """Takes placeholders away from their parameters, and gives them back."""

    def __init__(self) -> None:
        self._hidden: list[tuple[Tensor, Tensor]] = []

    @eager_only
    def hide(self, groups: Iterable[dict[str, Any]]) -> None:
        for parameter in parameters_of(groups) if _any_provided else ():
            if parameter.grad is not None and real_gradient(parameter) is None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    @eager_only
    def restore(self) -> None:
        while self._hidden:
            parameter, grad = self._hidden.pop()
            if parameter.grad is None:
                parameter.grad = grad


# Reading and replacing their values.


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
        unmark(grad)
        grad.copy_(result)


def store_dense(parameter: Tensor, result: Tensor) -> None:
    """A gradient that it has to make gets the parameter's own layout."""
    unmark(own_dense_gradient(parameter).copy_(result))


# Clipping by the global norm, for `clip_norm`.

_EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`


def check_clip_norm(limit: float | None, op: int) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit) or limit <= 0:
        raise ValueError(
            f"clip_norm must be a number above 0, not {limit!r}. Pass None for no clipping, or "
            "math.inf to have grad_norm without it."
        )
    if op == Adasum:
        raise ValueError(
            "Adasum combines the ranks' steps, so there are no reduced gradients for clip_norm. "
            "Call torch.nn.utils.clip_grad_norm_ before step() to clip each rank's own."
        )
    return float(limit)


@eager_only
@torch.no_grad()
def clip(groups: Groups, limit: float, scale: Tensor | None) -> Tensor:
    """Returns the norm from before. A fused optimizer has yet to divide them by `scale`."""
    values = [_values(p) for p in parameters_of(groups) if p.grad is not None]
    return clip_values(values, limit, scale)


@torch.no_grad()
def clip_values(
    values: list[Tensor], limit: float, scale: Tensor | None,
    complete: Callable[[Tensor], Tensor] = lambda norm: norm,
) -> Tensor:  # fmt: skip
    """`complete` gives the norm of all gradients from that of these, if they are only a part."""
    if not values:
        return torch.zeros((), device="cpu")
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in values:
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    norms = torch.cat([_norms(tensors).to(values[0].device) for tensors in alike.values()])
    # Sorted, since the ranks may list their parameters in different orders and must round alike.
    norm = complete(torch.linalg.vector_norm(norms.sort().values))
    if scale is not None:
        norm = norm / scale.to(norm.device).reshape(())
    if limit < math.inf:
        factor = (limit / (norm + _EPSILON)).clamp(max=1)
        for (device, _), tensors in alike.items():
            torch._foreach_mul_(tensors, factor.to(device))
    return norm


def _values(parameter: Tensor) -> Tensor:
    """In memory that can be written. A sparse gradient may list a row more than once."""
    if (grad := parameter.grad) is None or not grad.is_sparse:
        return own_dense_gradient(parameter)
    return grad.copy_(grad.coalesce())._values()


def _norms(tensors: list[Tensor]) -> Tensor:
    """Those of halves are in float32, as they could overflow."""
    if tensors[0].element_size() > 2:
        return torch.stack(torch._foreach_norm(tensors))
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors])
