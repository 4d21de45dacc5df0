"""All the state of an optimizer, for a broadcast or a rollback.

That is more than its `state_dict`, which leaves out its attributes and the optimizers that it
wraps. `load_state_dict` would also cast every value to the dtype of its parameter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import objects
from hvdbind.common.basics import rank
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.snapshots import is_plain_object, refill
from hvdbind.torch import gradients
from hvdbind.torch.adapter import TORCH, is_expanded
from hvdbind.torch.optimizer import ADDED_ATTRIBUTES, is_zero, own_class, steps_of
from hvdbind.torch.parameters import parameters_of, shape_of
from hvdbind.torch.snapshots import ABOUT_THE_RANK, LiveTensors, is_data
from hvdbind.torch.wrappers import nested_optimizers

_CORE = ("param_groups", "state")
_SET_BY_SCHEDULERS = ("_step_count", "_opt_called")


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives `optimizer` the state that it has on `root_rank`. It takes no step.

    That includes the options of its groups, its attributes that hold data, and the state of any
    optimizer that it wraps. An attribute stays as it is if the last word of its name is `rank`,
    `world_size`, `num_replicas` or `device`. One that is sharded by rank keeps its own shard. With
    `shard_state`, each rank takes its share of a state that the root has just loaded.

    After an empty state, trainable parameters have zero gradients, as in Horovod. `model` tells
    which of those are sparse. The call hides them from `torch.distributed.checkpoint.state_dict`,
    which would otherwise load no state. `process_set` and the errors are those of `broadcast`.
    """
    if not getattr(optimizer, "state", None):
        _provide_gradients(optimizer, model)
    whole = WholeState(optimizer)
    layout = [list(map(shape_of, group["params"])) for group in optimizer.param_groups]
    own = rank(), layout, whole.ranks()
    everyone = objects.allgather_object(TORCH, own, "optimizer.layout", process_set)
    is_sharded = any(noted != whole.ranks() for _, _, noted in everyone)
    live, state = whole.live(), whole.read(is_sharded) if rank() == root_rank else None
    snapshot = live.send(state, root_rank, "optimizer", process_set)
    roots = next(layout for sender, layout, _ in everyone if sender == root_rank)
    if roots != layout:
        raise ValueError(
            f"The optimizer's parameters have the shapes {layout} here, but {roots} on "
            f"rank {root_rank}. Build it the same way on every rank."
        )
    if rank() != root_rank:
        whole.write(live.open(snapshot))
    elif state and steps_of(optimizer).technique.shards_state:
        whole.write(state)  # since its share may be that of an earlier job


class Contents(NamedTuple):
    attributes: list[dict[str, Any]]  # for the optimizer, and then for each that it wraps
    state_dict: Any  # only from a class that makes its own
    added: Any = None  # by the technique of a DistributedOptimizer


class WholeState:
    """Reads and writes the state of an optimizer whose parameters are those that it has now."""

    def __init__(self, optimizer: Any, parameters: list[Tensor] | None = None) -> None:
        """`parameters` are those that it had when a state was read, if that was elsewhere."""
        self._optimizer = optimizer
        self._nested = nested_optimizers(optimizer)
        self.parameters = parameters or parameters_of(optimizer.param_groups)
        self._names = [{*vars(each), *_SET_BY_SCHEDULERS} for each in self._nested]

    def live(self) -> LiveTensors:
        """What the state refers to, and does not hold."""
        optimizers = {f"optimizer {index}": each for index, each in enumerate(self._nested)}
        parameters = {f"parameter {index}": each for index, each in enumerate(self.parameters)}
        return LiveTensors({**optimizers, **parameters})

    def ranks(self) -> list[int]:
        """An optimizer that notes its rank, as ZeRO does, has a part of the work to itself."""
        attributes = (item for each in self._nested for item in sorted(vars(each).items()))
        return [value for name, value in attributes if name.endswith("rank") and type(value) is int]

    def read(self, is_sharded: bool = False) -> Contents:
        """Not a copy. Of a sharded optimizer, only what all its ranks have in common."""
        if is_sharded:
            return Contents([_core(self._optimizer)], None)
        live = self.live()
        attributes = [{**_data(each, live), **_core(each)} for each in self._nested]
        technique, optimizer = steps_of(self._optimizer).technique, self._optimizer
        added = technique.read(self._nested[-1])
        if technique.shards_state:
            for each in attributes:
                each.pop("state", None)
            return Contents(attributes, None, added)
        own = getattr(own_class(optimizer), "state_dict", torch.optim.Optimizer.state_dict)
        makes_its_own = own is not torch.optim.Optimizer.state_dict
        is_at_hand = makes_its_own and not any(map(is_zero, self._nested))
        return Contents(attributes, optimizer.state_dict() if is_at_hand else None, added)

    def write(self, contents: Contents) -> None:
        """In place, as wrappers and schedulers share an optimizer's lists, dicts and tensors."""
        live = self.live()
        before = [{**_data(each, live), **_core(each)} for each in self._nested]
        if contents.state_dict is not None:
            self._optimizer.load_state_dict(contents.state_dict)
        steps_of(self._optimizer).technique.write(self._nested[-1], contents.added)
        overwriter = _Overwriter(live)
        for optimizer, own, attributes in zip(self._nested, before, contents.attributes):
            for name, value in attributes.items():
                if name in own or name not in vars(optimizer):
                    value = overwriter.overwrite(own.get(name), value)
                    if name in vars(optimizer) or name not in _CORE:  # or it is a property
                        vars(optimizer)[name] = value

    def roll_back(self, contents: Contents) -> None:
        """Also removes new attributes, such as those of a GradScaler's step that failed."""
        live = self.live()
        for optimizer, names in zip(self._nested, self._names):
            for name in _data(optimizer, live).keys() - names:
                del vars(optimizer)[name]
        self.write(contents)


def _core(optimizer: Any) -> dict[str, Any]:
    return {name: getattr(optimizer, name) for name in _CORE if hasattr(optimizer, name)}


def _data(optimizer: Any, live: LiveTensors) -> dict[str, Any]:
    """The attributes that mean the same on every rank."""
    skipped = (*_CORE, *ADDED_ATTRIBUTES)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in skipped and not ABOUT_THE_RANK.search(name) and is_data(value, live, set())
    }


class _Overwriter:
    """Puts new values into the old objects, wherever those can hold them."""

    def __init__(self, live: LiveTensors) -> None:
        self._live = live
        self._sources: dict[int, int] = {}  # what each old object or address has been filled from

    def overwrite(self, old: Any, new: Any) -> Any:
        """Returns whichever of the two now holds the new value."""
        if old is new or old in self._live or new in self._live or type(old) is not type(new):
            return new
        if type(old) is Tensor:
            return self._overwrite_tensor(old, new)
        if not (isinstance(old, (list, dict)) or is_plain_object(old)):
            return new
        if id(old) in self._sources:
            return old if self._sources[id(old)] == id(new) else new
        self._sources[id(old)] = id(new)
        if isinstance(old, list):
            refill(old, [*map(self.overwrite, old, new), *new[len(old) :]])
        else:
            olds, news = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
            refill(old, {key: self.overwrite(olds.get(key), item) for key, item in news.items()})
        return old

    def _overwrite_tensor(self, old: Tensor, new: Tensor) -> Tensor:
        if any(t.layout is not torch.strided or self._live.shares_memory(t) for t in (old, new)):
            return new
        old_form, new_form = ((t.shape, t.stride(), t.dtype, t.device) for t in (old, new))
        if old_form != new_form or is_expanded(old) or old.is_inference():
            return new
        if self._sources.setdefault(old.data_ptr(), new.data_ptr()) != new.data_ptr():
            return new
        old.detach().copy_(new.detach())
        return old


def _provide_gradients(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {module.weight for module in modules if isinstance(module, tables) and module.sparse}
    all_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for parameter in parameters_of(optimizer.param_groups):
        gradients.provide(parameter, sparse_dims=int(all_sparse or parameter in sparse))
    gradients.hide_from_checkpoints()
