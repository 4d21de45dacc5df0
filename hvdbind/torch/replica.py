"""A torch optimizer's side of the replica check. The rules are in training/replicas.py."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind.torch.adapter import inspect_on_host
from hvdbind.training.replicas import Checksum, Replica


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
    values = parameter.detach().to_dense()
    dtype = str(values.dtype).removeprefix("torch.")
    (value,) = inspect_on_host(values).checksums
    return Checksum(name, value, values.nbytes, dtype, partial(_read, values))


def _read(values: Tensor) -> Any:
    """In a dtype that NumPy has."""
    return values.cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)
