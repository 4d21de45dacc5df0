"""The state of a torch job, with a handler for each kind of object in it."""

from __future__ import annotations

import io
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState
from hvdbind.common.resuming import Gathering
from hvdbind.common.snapshots import instances, trace
from hvdbind.common.state_folder import Files
from hvdbind.contract.errors import HostsUpdatedInterrupt
from hvdbind.contract.ops import Sum
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.elastic import sharded
from hvdbind.torch.elastic.handlers import GeneratorHandler, LoaderHandler, ParameterHandler
from hvdbind.torch.elastic.handlers import ModelStateHandler as ModelStateHandler
from hvdbind.torch.elastic.handlers import OptimizerStateHandler as OptimizerStateHandler
from hvdbind.torch.elastic.handlers import SamplerStateHandler as SamplerStateHandler
from hvdbind.torch.elastic.handlers import StateDictHandler as StateDictHandler
from hvdbind.torch.elastic.handlers import StateHandler as StateHandler
from hvdbind.torch.elastic.sampler import ElasticSampler
from hvdbind.torch.mpi_ops import allgather_object, allreduce, broadcast_object
from hvdbind.torch.optimizer import steps_of
from hvdbind.torch.parameters import parameters_of, shape_of
from hvdbind.torch.scalers import SCALER
from hvdbind.torch.snapshots import LiveTensors
from hvdbind.torch.wrappers import is_optimizer, nested_optimizers

_registry: list[tuple[type, Any]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, Any]]:
    """Pairs of a type and its handler's class. The first that fits an object is used."""
    return _registry


def set_handler_registry(registry: list[tuple[type, Any]]) -> None:
    """Replaces the list that `get_handler_registry` returns, for states that are made later."""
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


def _new_handler(value: Any) -> StateHandler:
    kind = _handler_for(value)
    if kind is ModelStateHandler and sharded.is_sharded_model(value):
        kind = sharded.ShardedModelHandler
    elif kind is OptimizerStateHandler and steps_of(value).technique.shards_state:
        kind = sharded.SharesHandler
    elif kind is OptimizerStateHandler and sharded.is_sharded_optimizer(value):
        kind = sharded.ShardedOptimizerHandler
    return cast(StateHandler, kind(value))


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
    return {path: _new_handler(found[path]) for path in paths}


def _parts(value: Any) -> dict[str, Any]:
    """The objects within `value` that its handler restores too."""
    if isinstance(value, torch.nn.Module):
        named = chain(value.named_modules(), value.named_parameters(), value.named_buffers())
        return {name: part for name, part in named if name}
    inner = nested_optimizers(value)[1:] if is_optimizer(value) else ()
    return {f"optimizer {index}": part for index, part in enumerate(inner)}


def _weights(value: Any) -> set[int]:
    """The ids of a model's tensors, or of one parameter."""
    if isinstance(value, torch.nn.Module):
        return set(map(id, chain(value.parameters(), value.buffers())))
    return {id(value)} if isinstance(value, torch.nn.Parameter) else set()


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


def _once_copied(files: Files) -> Files:
    """A GPU may still be making the commit's copies when another thread comes to write them."""
    if not TORCH.is_using_cuda():
        return files
    copied = torch.cuda.current_stream().record_event()

    def write_later(write: Any, file: Any) -> None:
        copied.synchronize()
        write(file)

    return {name: partial(write_later, write) for name, write in files.items()}


class TorchState(ObjectState):
    """The elastic state of a `model` and an `optimizer`.

    Each other keyword becomes an attribute. Models, optimizers, parameters, samplers, loaders,
    generators and objects with a `state_dict` are restored in place, also from within a list, a
    dict or a plain object. Any other picklable value is saved by value. A reset replaces such a
    value, so read it through the state; its references to the model or a parameter stay live.
    Every rank must give the same kinds of objects.

    Beside its `state_dict`, a model keeps `requires_grad`, each module's training flag, its buffers
    that are not persistent, and its modules' plain attributes, such as numbers and tensors. The
    last two may belong to one rank, as a hidden state does, so each rank keeps its own at a sync,
    though the buffers start as those of rank 0. A new worker, or one that has missed the last
    commit, takes from rank 0 those that training has changed, unless the last word of the name is
    `rank`, `world_size`, `num_replicas` or `device`. After a commit in evaluation mode a rollback
    leaves the mode as it is, and a new worker takes that of rank 0.

    An optimizer keeps its attributes that hold data, the optimizers that it wraps, added groups,
    and parameters that are in no model. A commit between a backward pass and its step keeps the
    gradients of a `DistributedOptimizer`, at the cost of one reduction, and drops those of a plain
    one. A rollback also ends the step of a GradScaler that failed before its `update`.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers = _make_handlers(given)
        vars(self).update({name: given[name] for name in given if name in self._handlers})
        plain = {name: value for name, value in given.items() if name not in self._handlers}
        super().__init__(broadcast_object, rank, **plain)
        self._link_handlers()

    def _link_handlers(self) -> None:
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
        self._average_over_ranks()  # first, since a failure must leave the last commit whole
        super().commit()

    def check_host_updates(self) -> None:
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt:
            self._average_over_ranks()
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
        for handler in [*self._part(local=False).values(), *self._part(local=True).values()]:
            handler.restore()
        super().restore()

    def sync(self) -> None:
        shared = self._part(local=False)
        everyone = [set(paths) for paths in allgather_object(list(shared))]
        if missing := sorted(set.union(*everyone) - set.intersection(*everyone)):
            raise ValueError(
                f"Only some ranks have {', '.join(missing)} in their state. Build the state from "
                "the same kinds of objects on every rank, as any of them may become rank 0."
            )
        within = self._local_weights_within(shared)
        for handler in within:
            handler.save()
        for path in broadcast_object(list(shared)):
            shared[path].sync()
        for handler in within:
            handler.restore()
        super().sync()
        TorchState.save(self)

    def _part(self, local: bool) -> dict[str, StateHandler]:
        return {
            path: each for path, each in self._handlers.items() if self._is_local(path) == local
        }

    def _markable(self) -> list[str]:
        return [*(path for path in self._handlers if path in vars(self)), *super()._markable()]

    def _divide(self) -> None:
        """What a model holds has had no handler of its own so far."""
        local = {name: getattr(self, name) for name in sorted(self._local_names)}
        for path, value in trace(local, lambda value: bool(_handler_for(value))).items():
            if path not in self._handlers and _handler_for(value):
                self._handlers[path] = _new_handler(value)
        self._link_handlers()
        super()._divide()

    def _local_weights_within(self, shared: dict[str, StateHandler]) -> list[StateHandler]:
        """The handlers whose values a sync of the shared ones would overwrite."""
        local = {each: _weights(each.value) for each in self._part(local=True).values()}
        if not (own := set().union(*local.values())):
            return []
        for path, handler in shared.items():
            groups = handler.value.param_groups if is_optimizer(handler.value) else ()
            if not own.isdisjoint(map(id, parameters_of(groups))):
                raise ValueError(
                    f"The state's {path} trains parameters that are local, so its own state "
                    "differs by rank too. Mark it as local, or give those another optimizer."
                )
        common = set().union(*(_weights(handler.value) for handler in shared.values()))
        return [handler for handler, weights in local.items() if weights & common]

    def _savers(self) -> dict[str, Any]:
        return {**super()._savers(), **self._handlers}

    def _sharded(self) -> dict[str, sharded.Sharded]:
        handlers = self._handlers.items()
        return {path: each for path, each in handlers if isinstance(each, sharded.Sharded)}

    def _is_sharded(self) -> bool:
        return bool(self._sharded())

    def _has_local_part(self) -> bool:
        return super()._has_local_part() or self._is_sharded()

    def _export(self, local: bool) -> Files:
        if not (local and self._is_sharded()):
            return super()._export(local)
        from hvdbind.torch.elastic import checkpoint  # which is slow to import

        marked = super()._export(local) if self._local_names else {}
        return {**marked, **_once_copied(checkpoint.files_of(self._sharded()))}

    def _gather_shards(self) -> Gathering:
        from hvdbind.torch.elastic import checkpoint

        return checkpoint.Gathering(self._sharded())

    def _outline(self, local: bool) -> dict[str, str]:
        """Buffers are left out, since one may have a length of its own on each rank."""
        found = super()._outline(local)
        for path, handler in self._part(local).items():
            found[path] = type(value := handler.value).__name__
            found[path] += " with shard_state" * isinstance(handler, sharded.SharesHandler)
            named = value.named_parameters(path) if isinstance(value, torch.nn.Module) else ()
            for name, each in [(path, value)] if isinstance(value, torch.nn.Parameter) else named:
                shape, dtype = shape_of(each), str(each.dtype).removeprefix("torch.")
                found[name] = "lazy" if shape is None else f"{dtype}{list(shape)}"
        return found

    def _saved_parts(self, local: bool) -> dict[str, Any]:
        links = self._links()
        if strangers := [each for each in self._handlers.values() if not hasattr(each, "_export")]:
            raise TypeError(
                f"The copies of a {type(strangers[0]).__name__} cannot be written to disk. Derive "
                "it from hvdbind.torch.elastic.state.StateHandler."
            )
        return {
            "values": links.to_stored(self._saved_local if local else self._saved),
            "handlers": {path: each._export(links) for path, each in self._part(local).items()},
        }

    def _take_parts(self, parts: dict[str, Any], local: bool) -> None:
        links = self._links()
        for path, handler in self._part(local).items():
            handler._import(parts["handlers"][path], links)
        super()._take_parts({"values": links.from_stored(parts["values"])}, local)

    def _encode(self, parts: dict[str, Any]) -> Files:
        """The weights have a file of their own, which torch opens without hvdbind."""
        handlers = parts["handlers"].items()
        weights = {path: stored.pop("weights") for path, stored in handlers if "weights" in stored}
        files = {
            "weights.pt": partial(torch.save, weights, pickle_protocol=2),
            "state.pt": partial(torch.save, parts, pickle_protocol=4),
        }
        return _once_copied(files)

    def _decode(self, files: Mapping[str, bytes]) -> Any:
        parts, weights = (
            torch.load(io.BytesIO(files[name]), map_location="cpu", weights_only=False)
            for name in ("state.pt", "weights.pt")
        )
        for path, values in weights.items():
            parts["handlers"][path]["weights"] = values
        return parts

    def _average_over_ranks(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler):
                handler.average_over_ranks()

    def _end_scaled_steps(self) -> None:
        """Until `update`, a GradScaler remembers that it has unscaled, even outside the state."""
        held = [h.value for h in self._handlers.values() if isinstance(h.value, SCALER)]
        for scaler in (*held, *instances(SCALER)):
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
