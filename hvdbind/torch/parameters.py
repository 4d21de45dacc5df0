"""An optimizer's parameters, with names and an order that are the same on every rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.training.buckets import natural_order

Groups = list[dict[str, Any]]  # an optimizer's `param_groups`


def parameters_of(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def shape_of(parameter: Tensor) -> tuple[int, ...] | None:
    """None until a lazy module has made it."""
    return None if is_lazy(parameter) else tuple(parameter.shape)


def name_parameters(optimizer: torch.optim.Optimizer, named: Any) -> dict[Tensor, str]:
    """The optimizer's parameters in order of name, as ranks may list them in different orders."""
    parameters = parameters_of(optimizer.param_groups)
    if named is None:
        return {parameter: f"noname.{index}" for index, parameter in enumerate(parameters)}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter), "
            "such as model.named_parameters()."
        )
    if repeated := [str(name) for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Repeated: {', '.join(repeated)}."
        )
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [shape_of(parameter) for parameter in parameters if parameter not in names]:
        raise ValueError(
            "named_parameters was specified, but one or more model parameters were not named. "
            f"Name them too, or pass None. Their shapes: {unnamed}."
        )
    return {p: names[p] for p in sorted(parameters, key=lambda p: natural_order(names[p]))}
