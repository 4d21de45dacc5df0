"""What layers keep outside their weights: tables, generators, buffers and what `adapt` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, Callable, NamedTuple

import numpy as np

from hvdbind.keras.library import backend
from hvdbind.keras.values import copy_of, read, write


class Part(NamedTuple):
    """A piece of state. Traced steps hold the value of a constant, which training never changes."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    variable: Any = None
    is_table: bool = False
    is_constant: bool = False


def parts_of(model: Any) -> Iterator[Part]:
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else [model]
    for layer in layers:
        yield from _adapted(layer) if hasattr(layer, "adapt") else _attributes(layer)


def _variable(name: str, variable: Any) -> Part:
    return Part(name, partial(copy_of, variable), partial(write, variable), variable)


@cache
def _is_a(kind: type, package: str, *names: str) -> bool:
    """By its name, since the package need not be installed."""
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] == package
        for base in kind.__mro__
    )


def _attributes(layer: Any) -> Iterator[Part]:
    if random := vars(layer).get("_random_generator"):  # Keras 2 makes its generator on first use
        random._maybe_init()
        if random._generator is not None:
            yield _variable("generator", random._generator.state)
    if _is_a(layer.__class__, "keras", "TorchModuleWrapper"):
        for name, buffer in layer.module.named_buffers():
            yield Part(name, partial(copy_of, buffer), partial(_fill, buffer))
    for name, value in vars(layer).items():
        if _is_a(value.__class__, "tensorflow", "Generator"):
            yield _variable(name, value.state)
        elif _is_a(value.__class__, "tensorflow", "Variable") and not name.startswith("_"):
            yield _variable(name, value)
        elif _is_a(value.__class__, "tensorflow", "MutableHashTable", "DenseHashTable"):
            yield Part(name, partial(_export, value), partial(_refill, value), is_table=True)


def _fill(buffer: Any, value: Any) -> None:
    buffer.copy_(buffer.new_tensor(value.astype(float) if buffer.is_floating_point() else value))


def _export(table: Any) -> list[Any]:
    return list(map(copy_of, table.export()))


def _refill(table: Any, rows: Sequence[Any]) -> None:
    import tensorflow as tf

    keys, values = map(tf.constant, rows, (table.key_dtype, table.value_dtype))
    backend.evaluate(
        tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)
    )


def _adapted(layer: Any) -> Iterator[Part]:
    if hasattr(layer, "lookup_table"):
        accessors = partial(_vocabulary, layer), lambda value: layer.set_vocabulary(*value)
        yield Part("vocabulary", *accessors, is_table=True, is_constant=True)
    for name in ("mean", "variance", "bin_boundaries"):
        if getattr(layer, name, None) is not None:
            getter, setter = partial(_constant, layer, name), partial(_set_constant, layer, name)
            yield Part(name, getter, setter, is_constant=True)


def _vocabulary(layer: Any) -> list[Any]:
    """The arguments of `set_vocabulary`."""
    weights = getattr(layer, "idf_weights_const", None)
    return [layer.get_vocabulary(), None if weights is None else read(weights).tolist()]


def _constant(layer: Any, name: str) -> Any:
    value = getattr(layer, name)
    return np.asarray(value if isinstance(value, (list, tuple)) else read(value)).tolist()


def _set_constant(layer: Any, name: str, value: list[Any]) -> None:
    old = getattr(layer, name)
    if not isinstance(old, (list, tuple)):
        value = backend.as_tensor(np.asarray(value, read(old).dtype))
    setattr(layer, name, value)
