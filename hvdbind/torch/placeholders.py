"""Zero gradients for parameters that nothing used.

Horovod programs expect every trainable parameter to have a gradient. An optimizer would decay a
parameter with one, which plain torch does not, so these are marked and hidden from its step.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.parameters import parameters_of
from hvdbind.torch.sparse import sparse_zeros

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
