"""The handlers of models and optimizers of which each rank has only a part, as with FSDP2 or ZeRO.

What the ranks have in common is kept like any state. The rest is `shards`, which no sync sends.
"""

from __future__ import annotations

import sys
from copy import copy, deepcopy
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from hvdbind.torch.elastic.handlers import ModelStateHandler, OptimizerStateHandler, StateHandler
from hvdbind.torch.optimizer import is_zero, steps_of
from hvdbind.torch.optimizer_state import Contents, WholeState
from hvdbind.torch.parameters import parameters_of, places_in
from hvdbind.torch.snapshots import LiveTensors
from hvdbind.torch.techniques.sharding import Sharding
from hvdbind.torch.techniques.shares import Part, all_of
from hvdbind.torch.wrappers import nested_optimizers
from hvdbind.training.sharding import Span


def is_dtensor(value: object) -> bool:
    """It takes a second to import, which a program that has one has done."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return bool(kind and isinstance(value, kind))


class Sharded(StateHandler):
    shards: dict[str, Any]  # this rank's copies at the last commit, by keys that fit any size

    def weight_for(self, key: str) -> Tensor | None:
        """The one that a shard belongs to, unless that shard is other ranks' alone."""
        raise NotImplementedError


def is_sharded_model(model: torch.nn.Module) -> bool:
    if any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()):
        raise TypeError("An elastic state cannot hold FullyShardedDataParallel. Use fully_shard.")
    return any(map(is_dtensor, model.parameters()))


class ShardedModelHandler(ModelStateHandler, Sharded):
    def _live_shards(self) -> dict[str, Any]:
        return {name: each for name, each in self.value.state_dict().items() if is_dtensor(each)}

    def weight_for(self, key: str) -> Tensor | None:
        return self.shards.get(key)

    def _read(self) -> Any:
        state = self.value.state_dict()
        for name in [name for name, each in state.items() if is_dtensor(each)]:
            del state[name]
        return state

    def _write(self, state: Any) -> None:
        whole = copy(state)  # with the versions of the modules
        whole.update(self._live_shards())
        super()._write(whole)

    def save(self) -> None:
        super().save()
        self.shards = {name: each.clone() for name, each in self._live_shards().items()}

    def restore(self) -> None:
        super().restore()
        for name, live in self._live_shards().items():
            live.copy_(self.shards[name])

    def sync(self) -> None:
        """Ranks that have the same shard take that of the first of them."""
        super().sync()
        for live in self._live_shards().values():
            for dimension, placement in enumerate(live.placements):
                if placement.is_replicate():
                    group = live.device_mesh.get_group(dimension)
                    first = torch.distributed.get_global_rank(group, 0)
                    torch.distributed.broadcast(live.to_local(), first, group)


def is_sharded_optimizer(optimizer: Any) -> bool:
    nested = nested_optimizers(optimizer)
    if not any(map(is_zero, nested)):
        if not any(map(is_dtensor, parameters_of(optimizer.param_groups))):
            return False
        is_plain = len(nested) == 1
    else:
        is_plain = is_zero(optimizer) and len(nested) == 2 and "_hvdbind" not in vars(optimizer)
    if not is_plain:
        raise TypeError(
            f"{type(optimizer).__name__} shards its state, which an elastic state can hold only "
            "for an optimizer that is not wrapped, and that does not overlap with DDP."
        )
    return True


class ShardedOptimizerHandler(Sharded):
    """A key is a parameter's index and a name within its state."""

    def __init__(self, optimizer: Any) -> None:
        self.set_value(optimizer)

    def set_value(self, value: Any) -> None:
        self._local = value.optim if is_zero(value) else value  # which has this rank's state
        super().set_value(value)

    def save(self) -> None:
        self._options = deepcopy(self._read_options())
        self._weights = parameters_of(self.value.param_groups)
        self._places = {id(p): i for i, p in enumerate(parameters_of(self._local.param_groups))}
        self.shards = {
            f"{index}.{name}": self._copy(value, weight)
            for index, weight in enumerate(self._weights)
            for name, value in self._local.state.get(weight, {}).items()
        }

    def _copy(self, value: Any, weight: Any) -> Any:
        """At another size, only the weight can say how its state is to be divided."""
        if any(map(is_dtensor, tree_flatten(value)[0])) and not is_laid_out_like(value, weight):
            raise TypeError(
                f"{type(self.value).__name__} has state that is sharded in another way than its "
                "parameter, which an elastic state cannot hold. Use another optimizer."
            )
        return _duplicate(value)

    def weight_for(self, key: str) -> Tensor | None:
        weight = self._weights[int(key.partition(".")[0])]
        return weight if id(weight) in self._places else None

    def restore(self) -> None:
        state: dict[int, dict[str, Any]] = {}
        for key, value in self.shards.items():
            place = self._places[id(self.weight_for(key))]
            state.setdefault(place, {})[key.partition(".")[2]] = _duplicate(value)
        self._local.load_state_dict({**self._local.state_dict(), "state": state})
        self._write_options(deepcopy(self._options))
        for weight in self._weights:
            weight.grad = None

    def sync(self) -> None:
        self._write_options(LiveTensors({}).share(self._read_options()))

    def _read_options(self) -> list[dict[str, Any]]:
        groups = self.value.param_groups
        return [{name: each[name] for name in each if name != "params"} for each in groups]

    def _write_options(self, options: list[dict[str, Any]]) -> None:
        if len(options) != len(self.value.param_groups):
            raise ValueError(
                f"The commit has {len(options)} groups of parameters, and the sharded optimizer "
                f"{len(self.value.param_groups)}. Give it all of them when you build it."
            )
        for group, saved in zip(self.value.param_groups, options):
            group.update(saved)

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        return {"options": self._options}

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        self._options = stored["options"]


class _Key(NamedTuple):
    """Of one value in the state of some elements of a parameter."""

    place: int
    span: Span
    is_on_host: bool
    name: str

    def __str__(self) -> str:
        place, (start, stop), is_on_host, name = self
        return f"{place}.{start}.{stop}.{'host' if is_on_host else 'card'}.{name}"

    @classmethod
    def read(cls, text: str) -> _Key:
        place, start, stop, where, name = text.split(".", 4)
        return cls(int(place), Span(int(start), int(stop)), where == "host", name)


class SharesHandler(OptimizerStateHandler, Sharded):
    """For a DistributedOptimizer with `shard_state`, or a wrapper around one."""

    @property
    def _technique(self) -> Sharding:
        return cast(Sharding, steps_of(self.value).technique)

    def _contents(self, whole: WholeState) -> Contents:
        return whole.read()._replace(added=None)

    def save(self) -> None:
        super().save()
        places, owner = places_in(self.value.param_groups), nested_optimizers(self.value)[-1]
        self.shards = {
            str(_Key(places[p], part.span, getattr(value, "is_cpu", True), name)): _duplicate(value)
            for p, part in self._technique.shares.parts(owner.state, places).items()
            for name, value in part.state.items()
        }

    def weight_for(self, key: str) -> Tensor | None:
        found, weights = _Key.read(key), parameters_of(self.value.param_groups)
        if found.place >= len(weights):
            raise ValueError(
                "The commit has state for more parameters than the optimizer has. With "
                "shard_state, give it all of its groups when you build it."
            )
        weight = weights[found.place]
        own = self._technique.spans().get(weight, all_of(weight))
        return weight if found.span.within(own).length else None

    def restore(self) -> None:
        super().restore()
        weights = parameters_of(self.value.param_groups)
        states: dict[tuple[int, Span], dict[str, Any]] = {}
        for text, saved in self.shards.items():
            key = _Key.read(text)
            value = (
                _duplicate(saved)
                if key.is_on_host
                else saved.to(weights[key.place].device, copy=True)
            )
            states.setdefault((key.place, key.span), {})[key.name] = value
        parts: dict[Tensor, list[Part]] = {}
        for (place, span), state in states.items():
            parts.setdefault(weights[place], []).append(Part(span, state))
        self._technique.take_parts(nested_optimizers(self.value)[-1], parts)


def is_laid_out_like(value: Any, weight: Any) -> bool:
    are_sharded = is_dtensor(value) and is_dtensor(weight)
    return are_sharded and (value.shape, value.placements) == (weight.shape, weight.placements)


def _duplicate(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else deepcopy(value)
