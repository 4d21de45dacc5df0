"""Finds out where a `save` that the program has written keeps its copies, for a write to disk.

That is in the attributes which it assigns, and in the lists and dicts whose items it assigns.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from types import FrameType
from typing import Any

import numpy as np

from hvdbind import _native

_DEPTH = 4  # of lists and dicts within one another

_watched: dict[int, set[str]] = {}  # by the id of an object that is saving


class Saver:
    """The base of states and of torch's handlers."""

    _own_saves: frozenset[str] = frozenset()
    _watched_saves = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if id(self) in _watched and not _is_ours(sys._getframe(1)):
            _watched[id(self)].add(name)
        super().__setattr__(name, value)


def _is_ours(frame: FrameType) -> bool:
    while frame.f_code.co_name == "__setattr__" and frame.f_back:
        frame = frame.f_back
    return _is_our_module(frame.f_globals.get("__name__"))


def _is_our_module(name: object) -> bool:
    return str(name).startswith("hvdbind.")


@contextmanager
def watching(saver: Any) -> Iterator[None]:
    """Raises TypeError if the save keeps copies where they cannot be found."""
    authors = [kind.__module__ for kind in type(saver).__mro__ if "save" in vars(kind)]
    if all(map(_is_our_module, authors)) or not isinstance(saver, Saver):
        yield
        return
    before = {name: _skeleton(value) for name, value in vars(saver).items()}
    count = saver._watched_saves = saver._watched_saves + 1
    is_thorough = not count & (count - 1)  # ever more rarely, as that reads all of the arrays
    marks = {name: _marks(value) for name, value in before.items() if is_thorough}
    assigned = _watched[id(saver)] = set(saver._own_saves)
    try:
        yield
    finally:
        del _watched[id(saver)]
    for name, value in vars(saver).items():
        was = before.get(name)
        if isinstance(was, _Skeleton) and was.holder is value and not was.is_as_before():
            assigned.add(name)
    overwritten = [name for name, known in marks.items() if known != _marks(before[name])]
    has_base = sum(map(_is_our_module, authors)) > 1  # beside the one that only declares `save`
    if overwritten or not (assigned or has_base):
        how = f"overwrites {overwritten[0]} in place" if overwritten else "assigns no attribute"
        raise TypeError(
            f"{type(saver).__name__}.save() {how}, so its copies cannot be written to disk. Have "
            "it assign new copies to attributes of self, or to the items of one."
        )
    saver._own_saves = frozenset(assigned)


class _Skeleton:
    """A list or a dict, with what it held at one moment."""

    def __init__(self, holder: Any, depth: int) -> None:
        self.holder = holder
        self.items = [(key, _skeleton(item, depth - 1)) for key, item in _items(holder)]

    def is_as_before(self) -> bool:
        now = list(_items(self.holder))
        return len(now) == len(self.items) and all(
            (was.holder is item and was.is_as_before() if type(was) is _Skeleton else was is item)
            for (_, was), (_, item) in zip(self.items, now)
        )


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _skeleton(value: Any, depth: int = _DEPTH) -> Any:
    return _Skeleton(value, depth) if depth and isinstance(value, (list, dict)) else value


def _marks(value: Any) -> Any:
    """What changes when an array, a tensor or a torch module is written to."""
    if isinstance(value, _Skeleton):
        return [_marks(item) for _, item in value.items]
    if isinstance(value, np.ndarray):
        values = np.ascontiguousarray(value)
        return _native.fingerprint(values.ctypes.data, values.nbytes)
    if hasattr(type(value), "named_buffers"):
        return [_marks(parameter) for parameter in value.parameters()]
    return getattr(value, "_version", None) if hasattr(type(value), "data_ptr") else None


def own_saves(saver: Any) -> dict[str, Any]:
    """Their lists and dicts are copies, as the next save may refill those."""
    names = sorted(getattr(saver, "_own_saves", ()))
    return {name: _detached(vars(saver)[name], _DEPTH) for name in names if name in vars(saver)}


def _detached(value: Any, depth: int) -> Any:
    if not (depth and isinstance(value, (list, dict))):
        return value
    copied = copy(value)
    for key, item in _items(value):
        copied[key] = _detached(item, depth - 1)
    return copied


def adopt_own_saves(saver: Any, saves: dict[str, Any]) -> None:
    if saves:
        vars(saver).update(saves, _own_saves=frozenset(saves))
