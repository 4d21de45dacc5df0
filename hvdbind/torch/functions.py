"""Sharing models and Python objects between ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from hvdbind.common.collectives import Call, start, wait_for_all
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import BROADCAST
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.mpi_ops import allgather_object as allgather_object
from hvdbind.torch.mpi_ops import broadcast_object as broadcast_object
from hvdbind.torch.optimizer_state import broadcast_optimizer_state as broadcast_optimizer_state


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites a `state_dict()`, (name, tensor) pairs or bare tensors with the root's."""
    if isinstance(params, (Tensor, Module, str)) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a state_dict() or a list, not {type(params).__name__}.")
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = (entry if isinstance(entry, tuple) else (None, entry) for entry in entries)
    wait_for_all(
        start(TORCH, Call(BROADCAST, name, process_set, root_rank=root_rank), [tensor], True)
        for name, tensor in pairs
    )
