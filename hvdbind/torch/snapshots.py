"""Copies of values that hold tensors, kept for a rollback or sent to the other ranks.

A tensor is recorded as a view of a block of bytes. So it keeps its dtype and layout, whatever they
are, and tensors that share memory, with each other or with a live one, still do afterwards.
"""

from __future__ import annotations

import random
import re
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdbind.common import objects
from hvdbind.common.basics import rank
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.snapshots import (
    SCALARS,
    LiveObjects,
    is_plain_object,
    members,
    pickle_with,
    unpickle_with,
)
from hvdbind.contract.ops import BROADCAST
from hvdbind.torch.adapter import TORCH


class Snapshot(NamedTuple):
    outline: bytes
    blocks: list[Tensor]

    def copy(self) -> Snapshot:
        return Snapshot(self.outline, [block.clone() for block in self.blocks])


class _View(NamedTuple):
    source: int | str  # the number of a block, or the name of a live tensor
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # the offset, the shape and the strides
    requires_grad: bool  # false for the result of a graph, which is not copied


class _GeneratorState(NamedTuple):
    device: str
    state: Tensor


class _Place(NamedTuple):
    """Where a block is. Ranks number their cards differently, so a live tensor tells which."""

    length: int
    device_type: str
    neighbour: str | None


class LiveTensors(LiveObjects):
    """For values whose tensors must stay on their devices, and may be views of live ones."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(objects)
        self._owners = {_memory(value): name for name, value in objects.items()}
        self._owners.pop(0, None)

    def shares_memory(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._owners

    def save(self, value: Any) -> Snapshot:
        return self._take(value).copy()

    def load(self, saved: Any) -> Any:
        """Version 0.1 saved a pickle or the value itself, and a pickled state may hold those."""
        if isinstance(saved, Snapshot):
            return self.open(saved.copy())
        return super().load(saved) if isinstance(saved, bytes) else deepcopy(saved)

    def broadcast(self, value: Any, bcast_object: Callable[[Any], Any]) -> Snapshot:
        return self.send(value, 0, "state", global_process_set).copy()

    def share(
        self,
        value: Any,
        root_rank: int = 0,
        name: str = "state",
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Returns the root's `value`, which on the root is the object itself."""
        snapshot = self.send(value, root_rank, name, process_set)
        return value if rank() == root_rank else self.open(snapshot)

    def _take(self, value: Any) -> Snapshot:
        """Its blocks are the tensors' own memory."""
        blocks: list[Tensor] = []
        numbers: dict[int, int] = {}

        def reference(item: Any) -> Any:
            if isinstance(item, torch.Generator) and item not in self:  # torch 2.1 cannot pickle it
                return _GeneratorState(item.device.type, item.get_state())
            if item in self or type(item) is not Tensor or not _memory(item):
                return self._name_of(item)
            tensor = item.resolve_conj().resolve_neg()
            memory = _memory(tensor)
            if memory not in self._owners and memory not in numbers:
                numbers[memory] = len(blocks)
                blocks.append(_empty(torch.uint8, tensor).set_(tensor.untyped_storage()))
            source = self._owners.get(memory) or numbers[memory]
            layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
            return _View(source, tensor.dtype, layout, tensor.requires_grad and tensor.is_leaf)

        return Snapshot(pickle_with(value, reference), blocks)

    def open(self, snapshot: Snapshot) -> Any:
        """Returns the value, whose tensors are views of the snapshot's blocks."""

        def resolve(reference: Any) -> Any:
            if isinstance(reference, str):
                return self._find(reference)
            if isinstance(reference, _GeneratorState):
                return torch.Generator(reference.device).set_state(reference.state)
            source, dtype, layout, requires_grad = reference
            block = self._find(source) if isinstance(source, str) else snapshot.blocks[source]
            tensor = _empty(dtype, block).set_(block.untyped_storage(), *layout)
            return tensor.requires_grad_(requires_grad)

        return unpickle_with(snapshot.outline, resolve)

    def send(self, value: Any, root_rank: int, name: str, process_set: ProcessSet) -> Snapshot:
        """Collective. Returns a snapshot of the root's `value`, which on the root is no copy."""
        is_root = rank() == root_rank
        own = self._take(value if is_root else None)
        header = own.outline, self._places(own)
        outline, places = objects.broadcast_object(TORCH, header, root_rank, name, process_set)
        blocks = [block.cpu() for block in own.blocks] or [
            torch.empty(place.length, dtype=torch.uint8, device="cpu") for place in places
        ]
        if blocks:
            call = Call(BROADCAST, f"{name}.tensors", process_set, root_rank=root_rank)
            run(TORCH, call, blocks, in_place=True)
        if is_root:
            return own
        return self.from_stored((outline, blocks, places))

    def _places(self, snapshot: Snapshot) -> list[_Place]:
        cards = {self._objects[owner].device: owner for owner in self._owners.values()}
        return [
            _Place(len(block), block.device.type, None if block.is_cpu else cards.get(block.device))
            for block in snapshot.blocks
        ]

    def to_stored(self, snapshot: Snapshot) -> tuple[Any, ...]:
        """For another process to open, whose blocks may arrive on any device."""
        return (*snapshot, list(map(tuple, self._places(snapshot))))

    def from_stored(self, stored: tuple[Any, ...]) -> Snapshot:
        outline, blocks, places = stored
        devices = (self._device(_Place(*place)) for place in places)
        return Snapshot(outline, [block.to(device) for block, device in zip(blocks, devices)])

    def _device(self, place: _Place) -> Any:
        return getattr(self._objects.get(place.neighbour or ""), "device", place.device_type)


def _memory(value: object) -> int:
    """The address of an ordinary dense tensor's storage, and 0 for anything else."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return 0
    is_ordinary = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return value.untyped_storage().data_ptr() if is_ordinary else 0


def _empty(dtype: torch.dtype, beside: Tensor) -> Tensor:
    return torch.empty(0, dtype=dtype, device=beside.device)


# Tells the data among an object's attributes from what belongs to the process or the rank.

ABOUT_THE_RANK = re.compile("(^|_)(rank|world_size|num_replicas|device)$")
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_VALUES = (*SCALARS, *GENERATORS, np.ndarray, np.generic, torch.dtype, deque, set, range)


def is_data(value: Any, live: LiveObjects, seen: set[int]) -> bool:
    """Not a function, a module, a file or a foreign parameter, and nothing that holds one."""
    if isinstance(value, _VALUES) or value in live or id(value) in seen:
        return True
    if isinstance(value, Tensor):
        return type(value) is Tensor and not (value.requires_grad and value.is_leaf)
    seen.add(id(value))
    if is_plain_object(value):
        if callable(value) or any(map(ABOUT_THE_RANK.search, vars(value))):
            return False
    elif not isinstance(value, (list, tuple, dict)):
        return False
    held = [*value, *value.values()] if isinstance(value, dict) else [v for _, v in members(value)]
    return all(is_data(item, live, seen) for item in held)
