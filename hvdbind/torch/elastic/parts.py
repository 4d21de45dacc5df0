"""Copies what one mutable object holds, and puts that back into the same object.

A container's copy is shallow, since each object within it is a part with a copy of its own. So
whatever was an alias or a view at a commit is one again after a rollback.
"""

from __future__ import annotations

import pickle
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from hvdbind.torch.adapter import is_expanded
from hvdbind.torch.plain_data import GENERATORS
from hvdbind.training.snapshots import SCALARS, contents, refill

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
