"""Sharing models and Python objects between ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from hvdbind.common.basics import rank
from hvdbind.common.collectives import Call, start, wait_for_all
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import BROADCAST
from hvdbind.torch import owners
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.mpi_ops import allgather_object as allgather_object
from hvdbind.torch.mpi_ops import broadcast_object as broadcast_object
from hvdbind.torch.optimizer_state import broadcast_optimizer_state as broadcast_optimizer_state
from hvdbind.torch.snapshots import LiveTensors


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites `params` with those of the global rank `root_rank`.

    It takes a `state_dict()`, pairs of name and tensor, or bare tensors. A module's extra state is
    set in the module and in the dict. A lazy module that has not run yet will initialise itself
    alike on all ranks. `process_set` and the errors are those of `broadcast`.
    """
    if isinstance(params, (Tensor, Module, str)) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a state_dict() or a list, not {type(params).__name__}.")
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    extras = {name: value for name, value in pairs if str(name).endswith(owners.EXTRA_STATE)}
    tensors = [(name, value) for name, value in pairs if name not in extras]
    broadcast_tensors(tensors, root_rank, process_set)
    if extras:
        roots = LiveTensors({}).share(extras, root_rank, "extra state", process_set)
        if rank() != root_rank:
            owners.set_extra_states(dict(pairs), roots)
            if isinstance(params, MutableMapping):
                params.update(roots)


def broadcast_tensors(
    named: list[tuple[Any, Tensor]], root_rank: int, process_set: ProcessSet
) -> None:
    call = Call(BROADCAST, None, process_set, root_rank=root_rank)
    wait_for_all(
        start(TORCH, call._replace(name=name), [_sendable(tensor)], in_place=True)
        for name, tensor in named
    )
    if lazy := [tensor for _, tensor in named if is_lazy(tensor)]:
        seed = broadcast_object(owners.peek_at_a_seed(), root_rank, "lazy seed", process_set)
        owners.seed_lazy_modules(lazy, seed)


def _sendable(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):  # so that a rank that has its values gets an error
        return torch.empty(0)
    if isinstance(tensor, Tensor) and not tensor.is_sparse and tensor.element_size() == 1:
        # No engine takes float8, and Horovod's takes no bool.
        is_odd = tensor.dtype == torch.bool or tensor.is_floating_point()
        return tensor.detach().view(torch.uint8) if is_odd else tensor
    return tensor
