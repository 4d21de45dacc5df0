"""Sharing models and Python objects between ranks."""

from __future__ import annotations

import gc
import zlib
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from hvdbind.bootstrap.gpu_neighbours import has_nccl_group
from hvdbind.common.basics import rank
from hvdbind.common.collectives import Call, start, wait_for_all
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.snapshots import instances, pickle_with
from hvdbind.contract.ops import BROADCAST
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
    extras = {name: value for name, value in pairs if str(name).endswith(EXTRA_STATE)}
    tensors = [(name, value) for name, value in pairs if name not in extras]
    broadcast_tensors(tensors, root_rank, process_set)
    if extras:
        roots = LiveTensors({}).share(extras, root_rank, "extra state", process_set)
        if rank() != root_rank:
            set_extra_states(dict(pairs), roots)
            if isinstance(params, MutableMapping):
                params.update(roots)


def broadcast_tensors(
    named: list[tuple[Any, Tensor]], root_rank: int, process_set: ProcessSet
) -> None:
    call = Call(BROADCAST, None, process_set, root_rank=root_rank)
    blocking = has_nccl_group()  # beside which only such an op may use NCCL
    wait_for_all(
        start(TORCH, call._replace(name=name), [_sendable(tensor)], True, blocking)
        for name, tensor in named
    )
    if lazy := [tensor for _, tensor in named if is_lazy(tensor)]:
        seed = broadcast_object(peek_at_a_seed(), root_rank, "lazy seed", process_set)
        seed_lazy_modules(lazy, seed)


def _sendable(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):  # so that a rank that has its values gets an error
        return torch.empty(0)
    if isinstance(tensor, Tensor) and not tensor.is_sparse and tensor.element_size() == 1:
        # No engine takes float8, and Horovod's takes no bool.
        is_odd = tensor.dtype == torch.bool or tensor.is_floating_point()
        return tensor.detach().view(torch.uint8) if is_odd else tensor
    return tensor


# The parts of a broadcast that need the module behind a `state_dict`, and not just its tensors.

EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` adds to a state_dict


def set_extra_states(entries: Mapping[Any, Any], states: Mapping[str, Any]) -> None:
    """Gives `states` to the modules that `entries` came from, if they differ from their own."""
    changed = {key: state for key, state in states.items() if not _are_equal(state, entries[key])}
    modules = [m for m in instances(Module) if "_modules" in vars(m)] if changed else []
    for key, state in changed.items():
        found = _owners(key, entries, modules)
        if obstacle := _obstacle(found, modules):
            raise ValueError(
                f"{key!r} differs from the root's, and cannot be set in place, as {obstacle}. "
                "Call model.load_state_dict(hvd.broadcast_object(model.state_dict(), root_rank))."
            )
        for module in found:  # none, if the dict is a copy that the program has yet to load
            module.set_extra_state(state)


def _obstacle(found: list[Module], modules: list[Module]) -> str | None:
    if len(found) > 1:
        return "several modules fit it"
    if found and type(found[0]).set_extra_state is Module.set_extra_state:
        return "its module has no set_extra_state"
    if gc.get_freeze_count() and not any(map(_has_extra_state, modules)):
        return "gc.freeze() hides its module"
    return None


def _owners(key: str, entries: Mapping[Any, Any], modules: list[Module]) -> list[Module]:
    """A module is known by the memory of the tensors around it, and otherwise by its state."""
    path = key.removesuffix(EXTRA_STATE).split(".")[:-1]
    tensors = {
        name: value
        for name, value in entries.items()
        if isinstance(name, str) and not name.endswith(EXTRA_STATE) and _identity(value)
    }
    if not tensors:
        stateful = filter(_has_extra_state, modules)
        alike = [m for m in stateful if _are_equal(m.get_extra_state(), entries[key])]
        return [m for m in alike if m.get_extra_state() is entries[key]] or alike
    for depth in range(len(path) + 1):  # from the outermost, as a program may have added a prefix
        prefix = "".join(f"{step}." for step in path[:depth])
        below = {n[len(prefix) :]: t for n, t in tensors.items() if n.startswith(prefix)}
        found = []
        for ancestor in modules if below else ():
            module = _child(ancestor, path[depth:])
            if _has_extra_state(module) and module not in found and _holds(ancestor, below):
                found.append(module)
        if found:
            return found
    return []


def _has_extra_state(module: object) -> bool:
    return isinstance(module, Module) and type(module).get_extra_state is not Module.get_extra_state


def _child(module: Any, path: Sequence[str]) -> Any:
    for step in path:
        module = getattr(module, "_modules", {}).get(step)
    return module


def _holds(module: Module, tensors: Mapping[str, Tensor]) -> bool:
    """Whether those that it has by these names are these tensors. A hook may have renamed some."""
    own = dict(chain(module.named_parameters(), module.named_buffers()))
    same = [_identity(own[name]) == _identity(t) for name, t in tensors.items() if name in own]
    return bool(same) and all(same)


def _identity(value: object) -> int:
    if not isinstance(value, Tensor) or value.is_sparse:
        return 0
    return id(value) if is_lazy(value) else value.data_ptr()


def _are_equal(*states: Any) -> bool:
    """By their pickles, in which a tensor would differ even from its own copy."""

    def values(item: Any) -> Any:
        return (item.dtype, item.to_dense().tolist()) if isinstance(item, Tensor) else None

    return len({pickle_with(state, values) for state in states}) == 1


def peek_at_a_seed() -> int:
    """It follows from torch's random state, which stays as it is."""
    return zlib.crc32(bytes(torch.get_rng_state().tolist()))


def seed_lazy_modules(tensors: Sequence[Tensor], seed: int) -> None:
    """Makes the modules of these lazy tensors initialise themselves from `seed`.

    That takes no collective, so it is right even if the ranks first run them at different times.
    """
    owners: dict[int, Any] = {}
    for module in instances(LazyModuleMixin):
        held = chain(*(vars(module).get(kind, {}).values() for kind in ("_parameters", "_buffers")))
        owners.update(dict.fromkeys(map(id, held), module))
    if not all(id(tensor) in owners for tensor in tensors):
        raise ValueError(
            "Lazy parameters have no values to broadcast yet, and these are in no lazy module. "
            "Run a forward pass on every rank before the broadcast."
        )
    for number, module in enumerate(dict.fromkeys(owners[id(tensor)] for tensor in tensors)):
        module.initialize_parameters = partial(_initialize, module, seed + number)


def _initialize(module: Any, seed: int, *args: Any, **kwargs: Any) -> None:
    del module.initialize_parameters
    tensors = chain(module.parameters(), module.buffers())
    cards = {tensor.device.index for tensor in tensors if tensor.device.type == "cuda"}
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(seed)
        module.initialize_parameters(*args, **kwargs)
