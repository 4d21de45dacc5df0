"""A model's flags and the shapes of its tensors, which `load_state_dict` does not set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy


class Flags(NamedTuple):
    """By the names of the modules and parameters."""

    training: dict[str, bool]
    requires_grad: dict[str, bool]


def read_flags(model: Module) -> Flags:
    return Flags(
        {name: module.training for name, module in model.named_modules()},
        {name: parameter.requires_grad for name, parameter in model.named_parameters()},
    )


def write_flags(model: Module, flags: Flags, even_evaluation: bool = False) -> None:
    # After a commit during evaluation, the program's own `train()` would be skipped on its return.
    for name, module in model.named_modules() if flags.training[""] or even_evaluation else ():
        module.training = flags.training.get(name, module.training)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = flags.requires_grad.get(name, parameter.requires_grad)


def fit_shapes(model: Module, shapes: Mapping[str, Any]) -> None:
    """Materialises lazy tensors, and resizes buffers such as a queue, ahead of a load."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (shape := shapes.get(name)) is None:
            continue
        if is_lazy(tensor):
            tensor.materialize(shape)
        elif tensor.shape != shape and not isinstance(tensor, torch.nn.Parameter):
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, tensor.new_empty(shape))
