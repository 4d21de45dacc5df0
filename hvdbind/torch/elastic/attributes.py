"""The attributes of a model's modules, with the buffers that are not persistent.

They may belong to one rank, as a hidden state does, so each rank returns to its own commit. A rank
that lacks the root's commit takes from the root what training has changed. It keeps the rest,
which its program has built for it, perhaps from its rank. DDP's own attributes are left out, since
they describe its reducer, which a reset builds anew.
"""

from __future__ import annotations

import pickle
import random
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from hvdbind.common.basics import rank
from hvdbind.common.snapshots import SCALARS, contents, is_plain_object, members, refill
from hvdbind.torch.adapter import is_expanded
from hvdbind.torch.mpi_ops import allgather_object
from hvdbind.torch.snapshots import ABOUT_THE_RANK, GENERATORS, LiveTensors, is_data

_ROOT = "<model>"  # the start of each path


class _Copy(NamedTuple):
    path: str
    part: Any
    held: Any


class _Report(NamedTuple):
    """What each rank tells the others at a sync."""

    saves: int
    paths: set[str]
    changed: dict[str, set[str]]
    is_first: bool  # of its syncs


class _Change(NamedTuple):
    held: Any  # of a part that holds things by name, only those that have changed
    names: set[str]  # empty for any other part


class Attributes:
    def __init__(self, model: Module) -> None:
        self._model = model
        self._copies: list[_Copy] = []
        self._saves = 0  # the same on ranks that have the same commit
        self._has_synced = False
        # The parts from before training, whose paths mean the same on every rank.
        self._first: dict[str, Any] = {}
        self._changed: dict[str, set[str]] = {}  # by those paths, with the names within the part
        self._start_from_here()

    def __getstate__(self) -> dict[str, Any]:
        """A module may keep out of its own pickle what cannot be pickled, as an RNN does."""
        live = self._live()
        copies = [copy for copy in self._copies if is_data(copy.held, live, set())]
        first = {path: part for path, part in self._first.items() if is_data(part, live, set())}
        return {**vars(self), "_copies": copies, "_first": first}

    def save(self) -> None:
        self.note_changes()
        self._saves += 1

    def restore(self) -> None:
        for _, part, held in self._copies:
            write(part, held)

    def note_changes(self) -> None:
        """Takes new copies, and counts whatever differs from the old ones as training's work."""
        before = {id(copy.part): copy.held for copy in self._copies}
        self._copies = self._read()
        paths = {id(part): path for path, part in self._first.items()}
        for _, part, held in self._copies:
            if id(part) in paths and (old := before.get(id(part), held)) is not held:
                self._changed.setdefault(paths[id(part)], set()).update(_differences(old, held))

    def sync(self) -> bool:
        """Collective. Returns whether this rank lacked the root's commit."""
        is_first, self._has_synced = not self._has_synced, True
        if is_first and not self._changed:
            self._start_from_here()
        report = _Report(self._saves, set(self._first), self._changed, is_first)
        reports: list[_Report] = allgather_object(report)
        for report in reports:
            for path, names in report.changed.items():
                self._changed[path] = self._changed.get(path, set()) | names
        is_behind, self._saves = self._saves != reports[0].saves, reports[0].saves
        common = set.intersection(*(report.paths for report in reports))
        live = self._live({path: self._first[path] for path in common})
        has_takers = any(report.saves != self._saves for report in reports)
        own = self._changes(common, live) if has_takers and rank() == 0 else {}
        # Copies, since a view of a live buffer would stand for each rank's own.
        is_sender = rank() == 0 and (has_takers or any(report.is_first for report in reports))
        sent = {path: read(self._first[path]) for path in self._buffers(common) if is_sender}
        buffers, changes = live.share((sent, own))
        for path, values in buffers.items() if is_first or is_behind else ():
            if self._first[path].shape == values.shape:  # or it is a cache of another length
                write(self._first[path], values)
        for path, change in changes.items() if is_behind else ():
            _apply(self._first[path], change)
        self._copies = self._read()  # so that what a reset callback has set counts as no change
        return is_behind

    def export(self) -> dict[str, Any]:
        """What a new worker would take from this rank, just after a save."""
        paths = set(self._first)
        live = self._live(self._first) if self._changed else LiveTensors({})
        held = {id(copy.part): copy.held for copy in self._copies}
        return {
            "buffers": {path: held.get(id(self._first[path])) for path in self._buffers(paths)},
            "changed": {path: set(names) for path, names in self._changed.items()},
            "changes": live.to_stored(live.save(self._changes(paths, live))),
        }

    def take(self, exported: dict[str, Any]) -> None:
        """Makes that the last commit."""
        if not (self._has_synced or self._changed):
            self._start_from_here()
        for path, values in exported["buffers"].items():
            part = self._first.get(path)
            if part is not None and values is not None and part.shape == values.shape:
                write(part, values.to(part.device))
        live = self._live(self._first)
        for path, change in live.open(live.from_stored(exported["changes"])).items():
            if path in self._first:
                _apply(self._first[path], change)
        self._changed = {p: names for p, names in exported["changed"].items() if p in self._first}
        self._copies = self._read()

    def _start_from_here(self) -> None:
        self._copies = self._read()
        self._first = {copy.path: copy.part for copy in self._copies}
        self._first.update(self._model.named_modules(prefix=_ROOT))  # lazy ones have no copy yet

    def _live(self, others: dict[str, Any] | None = None) -> LiveTensors:
        """The modules, and the tensors that their `state_dict` carries."""
        live: dict[str, Any] = dict(self._model.named_parameters())
        for path, module in self._model.named_modules():
            unlisted = getattr(module, "_non_persistent_buffers_set", ())
            buffers = module.named_buffers(recurse=False)
            live.update({f"{path}.{name}": each for name, each in buffers if name not in unlisted})
            live[path] = module
        return LiveTensors({**live, **(others or {})})

    def _read(self) -> list[_Copy]:
        before = {id(copy.part): copy.held for copy in self._copies}
        live, copies = self._live(), {}

        def take(path: str, part: Any) -> None:
            held = read(part, before.get(id(part)))
            copies[id(part)] = _Copy(path, part, held)
            visit_members(path, held)

        def visit_members(path: str, holder: Any) -> None:
            for step, value in members(holder) if isinstance(holder, (list, tuple, dict)) else ():
                if type(value) in SCALARS or value in live or id(value) in copies:
                    continue
                if isinstance(value, tuple):
                    visit_members(path + step, value)
                elif _is_part(value, live):
                    take(path + step, value)

        for path, module in self._model.named_modules(prefix=_ROOT):
            if not (_is_lazy(module) or isinstance(module, DistributedDataParallel)):
                take(path, module)
        return list(copies.values())

    def _buffers(self, paths: set[str]) -> list[str]:
        """Those that training has left as they were. Like all buffers, they start as the root's."""
        buffers = set(map(id, self._model.buffers()))
        return [p for p in sorted(paths - self._changed.keys()) if id(self._first[p]) in buffers]

    def _changes(self, paths: set[str], live: LiveTensors) -> dict[str, _Change]:
        changes = {}
        for path in sorted(paths & self._changed.keys()):
            held, names = read(self._first[path]), self._changed[path]
            if isinstance(self._first[path], Module) or (names and isinstance(held, dict)):
                changes[path] = _change_by_name(held, names, live)
            elif is_data(held, live, set()):
                changes[path] = _Change(held, set())
        return changes


def _is_lazy(module: Any) -> bool:
    """Its first run sets attributes too, and cannot be undone."""
    return issubclass(type(module), LazyModuleMixin) and bool(module.has_uninitialized_params())


def _is_part(value: Any, live: LiveTensors) -> bool:
    if has_own_values(value):
        return not live.shares_memory(value)
    if isinstance(value, (list, dict, deque, set)):
        return True
    return is_plain_object(value) and is_data(value, live, set())


def _differences(old: Any, new: Any) -> set[Any]:
    """The names whose values differ, or none for a part that does not hold things by name."""
    if not (isinstance(new, dict) and all(type(name) is str for name in (*old, *new))):
        return set()
    kept = {name for name in old.keys() & new.keys() if is_same(old[name], new[name])}
    return {*old, *new} - kept


def _change_by_name(held: dict[str, Any], names: set[str], live: LiveTensors) -> _Change:
    names = {name for name in names if not ABOUT_THE_RANK.search(name)}
    values = {name: value for name, value in held.items() if name in names}
    data = {name: value for name, value in values.items() if is_data(value, live, set())}
    if len(data) < len(values) and all(type(value) in SCALARS for value in data.values()):
        return _Change(None, set())  # the numbers may describe an object that cannot be sent
    names -= values.keys() - data.keys()
    return _Change(data if names else None, names)


def _apply(part: Any, change: _Change) -> None:
    if change.names:
        own = read(part)
        kept = {name: value for name, value in own.items() if name not in change.names}
        write(part, {**kept, **change.held})
    elif isinstance(part, np.ndarray) and part.shape != change.held.shape:
        return  # an array does not grow in place, so the program has sized it for this rank
    elif change.held is not None:
        write(part, change.held)


# Copies what one mutable object holds, and puts that back into the same object.
#
# A container's copy is shallow, since each object within it is a part with a copy of its own. So
# whatever was an alias or a view at a commit is one again after a rollback.

BUFFER = "buffer "  # before the name of one that is not persistent, among a module's attributes

_OF_EVERY_MODULE = frozenset(vars(Module()))


def has_own_values(value: Any) -> bool:
    """Whether it is a tensor, an array or a generator, of a kind that can be written in place."""
    if type(value) is Tensor:
        is_odd = value.is_quantized or value.is_nested or value.is_meta
        return value.layout in (torch.strided, torch.sparse_coo) and not is_odd
    if type(value) is np.ndarray:
        return value.flags.writeable and not value.dtype.hasobject
    return type(value) in GENERATORS


def read(part: Any, before: Any = None) -> Any:
    """Returns the copy from `before` if that is still true, so a constant is copied only once."""
    if isinstance(part, (Tensor, np.ndarray)):
        if before is not None and _has_values(part, before):
            return before
        return part.detach().clone() if isinstance(part, Tensor) else part.copy()
    now = _held_by(part)
    return before if before is not None and _are_same(now, before) else now


def write(part: Any, held: Any) -> None:
    if isinstance(part, (Tensor, np.ndarray)):
        if not _has_values(part, held):
            _write_values(part, held)
    elif _are_same(_held_by(part), held):
        return
    elif isinstance(part, Module):
        _write_attributes(part, held)
    elif isinstance(part, GENERATORS):
        _write_generator(part, pickle.loads(held))
    elif isinstance(part, (deque, set)):
        part.clear()
        part.extend(held) if isinstance(part, deque) else part.update(held)
    else:
        refill(part, held)


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def _are_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return _are_same([*one, *one.values()], [*other, *other.values()])
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return is_same(one, other)


def _held_by(part: Any) -> Any:
    if isinstance(part, Module):
        return _attributes(part)
    if isinstance(part, GENERATORS):
        return pickle.dumps(_generator_state(part))
    return list(part) if isinstance(part, (deque, set)) else contents(part)


def _attributes(module: Module) -> dict[str, Any]:
    """A rollback leaves hooks in place, and so their handles too."""
    found = {
        name: value
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE and not isinstance(value, RemovableHandle)
    }
    for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
        if name in module._buffers:
            found[BUFFER + name] = module._buffers[name]
    return found


def _write_attributes(module: Module, held: dict[str, Any]) -> None:
    for name in _attributes(module).keys() - held.keys():
        if name.startswith(BUFFER):
            delattr(module, name.removeprefix(BUFFER))
        else:
            del vars(module)[name]
    for name, value in held.items():
        if name.startswith(BUFFER):
            module.register_buffer(name.removeprefix(BUFFER), value, persistent=False)
        elif not isinstance(vars(module).get(name), RemovableHandle):
            vars(module)[name] = value


def _has_values(part: Any, values: Any) -> bool:
    """It compares them all, since version counters miss edits through `.data` and NumPy."""
    if (part.shape, part.dtype) != (values.shape, values.dtype):
        return False
    if isinstance(part, np.ndarray):
        return np.array_equal(part, values)
    if part.device != values.device:
        return False
    if part.is_sparse:
        same_places = torch.equal(part._indices(), values._indices())
        return same_places and torch.equal(part._values(), values._values())
    return torch.equal(part, values)


def _write_values(part: Any, values: Any) -> None:
    if isinstance(part, np.ndarray):
        if part.shape != values.shape:
            part.resize(values.shape, refcheck=False)
        part[...] = values
        return
    with torch.inference_mode(part.is_inference()):
        fits = (part.shape, part.dtype) == (values.shape, values.dtype)
        if fits and not part.is_sparse and not is_expanded(part):
            part.detach().copy_(values)
        else:
            part.data = values.clone()


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _write_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
