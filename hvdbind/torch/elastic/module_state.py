"""What a model holds outside its `state_dict`, for a rollback or a new worker."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from hvdbind.training.snapshots import SCALARS

_OF_EVERY_MODULE = frozenset(vars(Module()))


class Unlisted(NamedTuple):
    """By the names of the modules, parameters and buffers."""

    training: dict[str, bool]
    requires_grad: dict[str, bool]
    buffers: dict[str, Tensor]  # those that are not persistent
    scalars: dict[str, dict[str, Any]]  # the attributes that are numbers, flags or strings


def read(model: Module) -> Unlisted:
    modules = dict(model.named_modules())
    return Unlisted(
        {name: module.training for name, module in modules.items()},
        {name: parameter.requires_grad for name, parameter in model.named_parameters()},
        {name: buffer.detach().clone() for name, buffer in _unlisted_buffers(model)},
        {name: _attributes(module, scalar=True) for name, module in modules.items()},
    )


def write(model: Module, unlisted: Unlisted) -> None:
    # After a commit during evaluation, the program's own `train()` would be skipped on its return.
    sets_modes = unlisted.training[""]
    for name, module in model.named_modules():
        if sets_modes:
            module.training = unlisted.training.get(name, module.training)
        for attribute, value in unlisted.scalars.get(name, {}).items():
            if vars(module).get(attribute) is not value:
                setattr(module, attribute, value)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = unlisted.requires_grad.get(name, parameter.requires_grad)
    for name, buffer in _unlisted_buffers(model):
        saved = unlisted.buffers.get(name)
        if saved is None or saved.shape != buffer.shape or buffer.is_inference():
            continue  # a cache that has been rebuilt, which its module keeps right by itself
        if buffer.is_sparse or not torch.equal(buffer, saved):  # a constant may not be writable
            buffer.detach().copy_(saved)


def caches(model: Module) -> dict[str, Any]:
    """For each module, what changes when it rebuilds a cache. Its scalars may describe that."""
    return {
        name: (
            {key: id(value) for key, value in _attributes(module, scalar=False).items()},
            [buffer.shape for _, buffer in _unlisted_buffers(module, recurse=False)],
        )
        for name, module in model.named_modules()
    }


def _attributes(module: Module, scalar: bool) -> dict[str, Any]:
    own = vars(module)
    return {n: own[n] for n in own.keys() - _OF_EVERY_MODULE if (type(own[n]) in SCALARS) == scalar}


def _unlisted_buffers(model: Module, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules() if recurse else [("", model)]:
        for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
            if (buffer := module._buffers.get(name)) is not None and not is_lazy(buffer):
                yield f"{path}.{name}", buffer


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
