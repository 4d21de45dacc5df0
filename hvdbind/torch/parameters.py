"""An optimizer's parameters: their names, their order and their checksums, alike on every rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.torch.adapter import inspect_on_host
from hvdbind.training.buckets import natural_order
from hvdbind.training.replicas import Checksum, Replica

Groups = list[dict[str, Any]]  # an optimizer's `param_groups`


def parameters_of(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def places_in(groups: Groups) -> dict[Any, int]:
    """The index of each parameter, by which a `state_dict` knows it."""
    return {parameter: index for index, parameter in enumerate(parameters_of(groups))}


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


# Their side of the replica check. Its rules are in training/replicas.py.


def measure(names: Mapping[Tensor, str], groups: Iterable[dict[str, Any]] = ()) -> Replica:
    """The learning rates go by parameter, as ranks may order their groups differently."""
    rates = {p: float(group.get("lr") or 0) for group in groups for p in group["params"]}
    return Replica(
        [checksum(name, parameter) for parameter, name in names.items()],
        [rates.get(parameter, 0) for parameter in names],
    )


def checksum(name: str, parameter: Tensor) -> Checksum:
    if is_lazy(parameter) or not parameter.requires_grad:  # so nothing is reduced for it
        return Checksum(name, 0, 0)
    return checksum_of_values(name, parameter)


def checksum_of_values(name: str, tensor: Tensor) -> Checksum:
    values = tensor.detach().to_dense()
    dtype = str(values.dtype).removeprefix("torch.")
    (value,) = inspect_on_host(values).checksums
    return Checksum(name, value, values.nbytes, dtype, partial(_read, values))


def _read(values: Tensor) -> Any:
    """In a dtype that NumPy has."""
    return values.cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)
