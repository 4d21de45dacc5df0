"""DistributedDataParallel in an elastic job. All that it needs of DDP's private names is here.

DDP rearranges its buckets after the first step, so a new worker's would not be the others'. After a
reset every rank therefore builds its reducer anew.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from hvdbind.common import job
from hvdbind.torch.distributed.group import Group

_torch_ddp: Any = torch.nn.parallel.distributed
_DDP: Any = torch.nn.parallel.DistributedDataParallel
_build_reducer = _DDP._ddp_init_helper


class _Making(NamedTuple):
    arguments: tuple[Any, ...]  # of the reducer. The first is its parameters.
    is_within_the_function: bool


_models: WeakKeyDictionary[Any, _Making] = WeakKeyDictionary()  # the oldest first


def follow_models() -> None:
    def build_and_note(model: Any, *arguments: Any, **options: Any) -> None:
        _build_reducer(model, *arguments, **options)
        _models[model] = _Making((*arguments, *options.values()), job.is_training)

    _DDP._ddp_init_helper = build_and_note
    for name in ("_verify_param_shape_across_processes", "_sync_module_states"):
        setattr(_torch_ddp, name, _unless_late(getattr(_torch_ddp, name)))


def _unless_late(collective: Any) -> Any:
    """For the steps of DDP's constructor that need the other ranks. `renew_all` makes up for it."""

    @functools.wraps(collective)
    def call(*arguments: Any, **options: Any) -> None:
        groups = (each for each in (*arguments, *options.values()) if isinstance(each, Group))
        if not any(group.is_late() for group in groups):
            collective(*arguments, **options)

    return call


def retire_those_of_the_function() -> None:
    for model, making in list(_models.items()):
        if making.is_within_the_function:
            model._remove_autograd_hooks()
            del _models[model]


def renew_all(group: Group) -> None:
    """Collective. The weights are sent too, since the program's state may lack this model."""
    for model, making in list(_models.items()):
        if model.process_group is group:
            _renew(model, making)
            _torch_ddp._verify_param_shape_across_processes(group, making.arguments[0])
            _torch_ddp._sync_module_states(
                model.module, group, model.broadcast_bucket_size, 0, model.parameters_to_ignore,
                model.broadcast_buffers,
            )  # fmt: skip


def _renew(model: Any, making: _Making) -> None:
    model._remove_autograd_hooks()
    frozen = [parameter for parameter in making.arguments[0] if not parameter.requires_grad]
    for parameter in frozen:  # since DDP was made
        parameter.requires_grad = True
    _build_reducer(model, *making.arguments)
    for parameter in frozen:
        parameter.requires_grad = False
    model._has_rebuilt_buckets = False
    model.require_backward_grad_sync = model.require_forward_param_sync = True
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
        if hasattr(state, "start_powerSGD_iter"):
            _restart_powersgd(state)


def _restart_powersgd(state: Any) -> None:
    """Its memory is by bucket, and its random numbers must be the same on all ranks."""
    state.iter = 0
    state.rng.seed(0)
    for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        memory.clear()
