"""Copies of values that go on referring to the program's live objects.

A plain pickle of an object that refers to the model would bring a second model with it. Here a
live object is pickled as its name, which means the same on every rank.
"""

from __future__ import annotations

import gc
import io
import pickle
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, TypeVar

import cloudpickle

SCALARS = (type(None), bool, int, float, complex, str, bytes)

_DICTS = (dict, OrderedDict, defaultdict)
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")


class LiveObjects:
    """Saves and loads values, with a reference in place of each of the named `objects`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._names = {id(value): name for name, value in objects.items()}

    def __contains__(self, value: object) -> bool:
        return id(value) in self._names

    def save(self, value: Any) -> Any:
        return pickle_with(value, self._name_of)

    def load(self, saved: Any) -> Any:
        return unpickle_with(saved, self._find)

    def broadcast(self, value: Any, bcast_object: Callable[[Any], Any]) -> Any:
        """Returns rank 0's `value` as `save` would."""
        return bcast_object(self.save(value))

    def _name_of(self, value: object) -> str | None:
        return self._names.get(id(value))

    def _find(self, name: str) -> Any:
        if name not in self._objects:
            raise ValueError(
                f"The saved state refers to {name}, which this rank does not have. "
                "Build the state from the same objects on every rank."
            )
        return self._objects[name]


def pickle_with(value: Any, reference: Callable[[Any], Any]) -> bytes:
    """`reference` returns what stands for an object in the pickle, or None to pickle the object."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.reference = reference
    pickler.dump(value)
    return file.getvalue()


def unpickle_with(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.resolve = resolve
    return unpickler.load()


class _Pickler(cloudpickle.Pickler):
    reference: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in SCALARS else self.reference(value)

    def reducer_override(self, value: Any) -> Any:
        """cloudpickle would copy the script's classes and functions, and the globals they use."""
        in_the_script = isinstance(value, (type, FunctionType)) and value.__module__ == "__main__"
        if in_the_script and getattr(sys.modules["__main__"], value.__qualname__, None) is value:
            return NotImplemented
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.resolve(reference)


def is_plain_object(value: object) -> bool:
    """Whether its attributes are all that it holds, and all that a pickle of it would keep."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    inherited = (getattr(kind, m, None) is getattr(object, m, None) for m in _PICKLING_METHODS)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return all(inherited) and not has_slots and hasattr(value, "__dict__")


def members(value: Any) -> Iterable[tuple[str, Any]]:
    """What a container or a plain object holds, each with its step in a path such as `a.b[0]`."""
    if type(value) in SCALARS:
        return ()
    if type(value) is list or isinstance(value, tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if type(value) in _DICTS:
        return (
            (f"[{key!r}]" if type(key) in SCALARS else f"[#{index}]", item)
            for index, (key, item) in enumerate(value.items())
        )
    if is_plain_object(value):
        return ((f".{name}", item) for name, item in vars(value).items())
    return ()


def trace(values: Mapping[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted objects within `values`, and all that hold them, each under its first path."""
    found: dict[str, Any] = {}
    leads_to_one: dict[int, bool] = {}

    def visit(path: str, value: Any) -> bool:
        if type(value) in SCALARS:
            return False
        if id(value) not in leads_to_one:
            leads_to_one[id(value)] = False  # which ends a cycle
            if is_wanted(value) or sum(visit(path + step, item) for step, item in members(value)):
                leads_to_one[id(value)], found[path] = True, value
        return leads_to_one[id(value)]

    for name, value in values.items():
        visit(name, value)
    return found


def root_of(path: str) -> str:
    """The keyword that a path begins with."""
    return re.split(r"[.[]", path)[0]


def outline_of(values: Mapping[str, Any]) -> dict[str, str]:
    """The dtype and the shape of each array within them, at its path."""
    found = dict.fromkeys(values, "a value")
    for path, value in trace(values, _is_array).items():
        if _is_array(value):
            dtype = getattr(value.dtype, "name", None) or str(value.dtype).rpartition(".")[2]
            found[path] = f"{dtype}{list(value.shape)}"
    return found


def _is_array(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("shape", "dtype", "__array__"))


def contents(holder: Any) -> list[Any] | dict[Any, Any]:
    """A shallow copy of what a list, a dict or a plain object holds."""
    if isinstance(holder, list):
        return list(holder)
    return dict(holder if isinstance(holder, dict) else vars(holder))


def refill(holder: Any, held: Any) -> None:
    """Makes `holder` hold what `contents` has returned."""
    if isinstance(holder, list):
        holder[:] = held
    else:
        mapping = holder if isinstance(holder, dict) else vars(holder)
        mapping.clear()
        mapping.update(held)


# Finds the program's objects that a call concerns but was not given, such as a tensor's module.
#
# The search takes some 100 ms, so it is only for rare events: an error, a broadcast or a rollback.

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """It misses objects that were made before a call to `gc.freeze`."""
    everything = gc.get_objects()
    # By their types, since `isinstance` would run the code of proxies and lazy modules.
    kinds = {found for found in set(map(type, everything)) if issubclass(found, kind)}
    return [found for found in everything if type(found) in kinds]
