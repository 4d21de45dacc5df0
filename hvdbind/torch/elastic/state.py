"""The state of a torch job, with a handler for each kind of object in it."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState
from hvdbind.common.snapshots import instances, trace
from hvdbind.contract.errors import HostsUpdatedInterrupt
from hvdbind.contract.ops import Sum
from hvdbind.torch.elastic.handlers import GeneratorHandler, LoaderHandler, ParameterHandler
from hvdbind.torch.elastic.handlers import ModelStateHandler as ModelStateHandler
from hvdbind.torch.elastic.handlers import OptimizerStateHandler as OptimizerStateHandler
from hvdbind.torch.elastic.handlers import SamplerStateHandler as SamplerStateHandler
from hvdbind.torch.elastic.handlers import StateDictHandler as StateDictHandler
from hvdbind.torch.elastic.handlers import StateHandler as StateHandler
from hvdbind.torch.elastic.sampler import ElasticSampler
from hvdbind.torch.mpi_ops import allgather_object, allreduce, broadcast_object
from hvdbind.torch.optimizer import is_optimizer, nested_optimizers
from hvdbind.torch.parameters import parameters_of
from hvdbind.torch.snapshots import LiveTensors

_SCALER: type = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)

_registry: list[tuple[type, Any]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, Any]]:
    """Pairs of a type and its handler's class. The first that fits an object is used."""
    return _registry


def set_handler_registry(registry: list[tuple[type, Any]]) -> None:
    global _registry
    _registry = registry


def _handler_for(value: Any) -> Any:
    """The class of its handler, or None for an object that is saved by value."""
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler
    if isinstance(value, (type, dict)):
        return None
    if is_optimizer(value):
        return OptimizerStateHandler
    if all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
        return StateDictHandler
    if isinstance(value, torch.Generator):
        return GeneratorHandler
    if isinstance(value, torch.nn.Parameter) and not is_lazy(value):
        return ParameterHandler
    return LoaderHandler if isinstance(value, DataLoader) else None


def _make_handlers(given: dict[str, Any]) -> dict[str, StateHandler]:
    """For the objects that need one, at any depth, under their paths. Weights come first."""
    found = {name: value for name, value in given.items() if _handler_for(value)}
    traced = trace(given, lambda value: bool(_handler_for(value)))
    within = {path: value for path, value in traced.items() if _handler_for(value)}
    covered = {id(part) for value in within.values() for part in _parts(value).values()}
    covered.update(map(id, found.values()))
    for path, value in list(within.items()):
        within.update({f"{path}.{name}": each for name, each in _dependents(value).items()})
    for path, value in within.items():
        if id(value) not in covered and _handler_for(value):
            found[path] = value
            covered.add(id(value))
    weights = (torch.nn.Module, torch.nn.Parameter)
    paths = sorted(found, key=lambda path: not isinstance(found[path], weights))
    return {path: _handler_for(found[path])(found[path]) for path in paths}


def _parts(value: Any) -> dict[str, Any]:
    """The objects within `value` that its handler restores too."""
    if isinstance(value, torch.nn.Module):
        named = chain(value.named_modules(), value.named_parameters(), value.named_buffers())
        return {name: part for name, part in named if name}
    inner = nested_optimizers(value)[1:] if is_optimizer(value) else ()
    return {f"optimizer {index}": part for index, part in enumerate(inner)}


def _dependents(value: Any) -> dict[str, Any]:
    """The objects that `value` works on, and that its handler leaves to others."""
    if is_optimizer(value):
        return {f"params[{i}]": each for i, each in enumerate(parameters_of(value.param_groups))}
    if isinstance(value, DataLoader):
        samplers = value.sampler, value.batch_sampler
        samplers += tuple(getattr(sampler, "sampler", None) for sampler in samplers)
        return {
            f"samplers[{i}]": s for i, s in enumerate(samplers) if isinstance(s, ElasticSampler)
        }
    return {}


class TorchState(ObjectState):
    """The elastic state of a `model` and an `optimizer`.

    Each other keyword becomes an attribute. Models, optimizers, parameters, samplers, loaders,
    generators and objects with a `state_dict` are restored in place, also from within a list, a
    dict or a plain object. Any other picklable value is saved by value.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers = _make_handlers(given)
        vars(self).update({name: given[name] for name in given if name in self._handlers})
        plain = {name: value for name, value in given.items() if name not in self._handlers}
        super().__init__(broadcast_object, rank, **plain)
        for handler in self._handlers.values():
            if isinstance(handler, StateDictHandler):
                handler.links = self._links
            if type(handler) is StateDictHandler:  # its first copy was made without them
                handler.save()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def commit(self) -> None:
        self._average_half_steps()  # first, since a failure must leave the last commit whole
        super().commit()

    def check_host_updates(self) -> None:
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt:
            self._average_half_steps()
            self._end_scaled_steps()
            raise

    def on_reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, ModelStateHandler):
                handler.note_changes()  # since an interrupt may come without a commit
        super().on_reset()

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        self._end_scaled_steps()
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        everyone = [set(paths) for paths in allgather_object(list(self._handlers))]
        if missing := sorted(set.union(*everyone) - set.intersection(*everyone)):
            raise ValueError(
                f"Only some ranks have {', '.join(missing)} in their state. Build the state from "
                "the same kinds of objects on every rank, as any of them may become rank 0."
            )
        for path in broadcast_object(list(self._handlers)):
            self._handlers[path].sync()
        super().sync()
        TorchState.save(self)

    def _average_half_steps(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler):
                handler.average_half_step()

    def _end_scaled_steps(self) -> None:
        """Until `update`, a GradScaler remembers that it has unscaled, even outside the state."""
        held = [h.value for h in self._handlers.values() if isinstance(h.value, _SCALER)]
        for scaler in (*held, *instances(_SCALER)):
            vars(scaler).get("_per_optimizer_states", {}).clear()

    def _live_objects(self) -> dict[str, Any]:
        live = {}
        for path, handler in self._handlers.items():
            live.update({f"{path}.{name}": part for name, part in _parts(handler.value).items()})
        return {**live, **{path: handler.value for path, handler in self._handlers.items()}}

    def _links(self) -> LiveTensors:
        return LiveTensors({**self._live_objects(), **self._holders})

    def _agree(self, interrupt: bool) -> bool:
        """An allreduce, which works while some ranks have joined."""
        votes = torch.tensor([int(interrupt)], device="cpu")
        return bool(allreduce(votes, name="hosts updated", op=Sum))
