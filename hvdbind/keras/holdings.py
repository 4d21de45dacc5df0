"""All the state of a model and its optimizers, for a broadcast and for an elastic commit."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, Callable, NamedTuple

import numpy as np

from hvdbind.common.basics import rank
from hvdbind.keras.distribution import optimizers_of
from hvdbind.keras.library import attached, backend, keras
from hvdbind.keras.variables import (
    ELSEWHERE,
    build,
    copy_of,
    read,
    slots_of,
    trained_among,
    variables_of,
    write,
)

# What layers keep outside their weights: tables, generators, buffers and what `adapt` found.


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


# The whole state.

PartKey = tuple[str, int]  # a part's name, and its number among those of that name


class OptimizerSnapshot(NamedTuple):
    trained: list[int] | None  # as `trained_among` gives them
    values: list[Any]


class Snapshot(NamedTuple):
    values: list[Any]
    optimizers: list[OptimizerSnapshot]
    parts: dict[PartKey, Any]


class Holdings:
    """What `model`, its optimizers and `optimizer` hold now, but for `local` and their slots."""

    def __init__(self, model: Any, optimizer: Any = None, local: Sequence[Any] = ()) -> None:
        self._model = attached(keras, model)
        self._local = local
        self._all_variables = _variables_of(model)
        self._variables = _without(self._all_variables, local)
        given = [] if optimizer is None else [optimizer]
        self._optimizers = given + _without(optimizers_of(model), given)

    def capture(self, with_constants: bool = False) -> Snapshot:
        """Copies the state. The constants are needed only by another rank."""
        optimizers = [
            OptimizerSnapshot(self._trained_by(each), list(map(copy_of, self._state_of(each))))
            for each in self._optimizers
        ]
        return Snapshot(
            list(map(copy_of, self._variables)), optimizers, self._read_parts(with_constants)
        )

    def constants(self) -> dict[PartKey, Any]:
        return {key: part.read() for key, part in self._parts().items() if part.is_constant}

    def install(self, snapshot: Snapshot) -> None:
        _write_all(self._variables, snapshot.values)
        for optimizer, (trained, values) in zip(self._optimizers, snapshot.optimizers):
            if trained is not None:
                self._build(optimizer, trained)
            elif (own := self._trained_by(optimizer)) is not None:
                values = self._initial_values(optimizer, own)
            _write_all(self._state_of(optimizer), values)
        self._write_parts(snapshot.parts)

    def broadcast(self, root_rank: int, device: str) -> None:
        """Gives every rank the root's state. The bulk of it goes without a copy."""
        variables = list(self._variables)
        everyone = backend.hvd.allgather_object(list(map(self._trained_by, self._optimizers)))
        for optimizer, *each_trains in zip(self._optimizers, *everyone):
            if self._build_alike(optimizer, each_trains):
                variables += self._state_of(optimizer)
        bulk = list(filter(_is_bulk, variables))
        backend.broadcast_variables(bulk, root_rank, device)
        rest, is_root = _without(variables, bulk), rank() == root_rank
        own = (list(map(copy_of, rest)), self._read_parts(True)) if is_root else None
        values, parts = backend.hvd.broadcast_object(own, root_rank)
        if not is_root:
            _write_all(rest, values)
            self._write_parts(parts)

    def _trained_by(self, optimizer: Any) -> list[int] | None:
        return trained_among(optimizer, self._all_variables)

    def _state_of(self, optimizer: Any) -> list[Any]:
        local = [*self._local, *slots_of(optimizer, self._local)]
        return _without(variables_of(optimizer), local)

    def _build(self, optimizer: Any, trained: list[int]) -> None:
        if ELSEWHERE not in trained:
            build(optimizer, [self._all_variables[index] for index in trained])

    def _build_alike(self, optimizer: Any, each_trains: Sequence[list[int] | None]) -> bool:
        """Whether all ranks now have its slots. Often only the root has loaded a checkpoint."""
        known = [trained for trained in each_trains if trained is not None]
        most = max(known, key=len, default=[ELSEWHERE])
        # With local variables, the ranks may have the same variable at different positions.
        if self._local or ELSEWHERE in most:
            return len(known) == len(each_trains)
        self._build(optimizer, most)
        return True

    def _initial_values(self, optimizer: Any, trained: list[int]) -> list[Any]:
        """For an optimizer that has made its slots since the snapshot."""
        fresh = type(optimizer).from_config(optimizer.get_config())
        self._build(fresh, trained)
        return list(map(copy_of, self._state_of(fresh)))

    def _parts(self) -> dict[PartKey, Part]:
        """A model with local variables is divided among the ranks, and so may its tables be."""
        listed = set(map(id, (*self._all_variables, *self._local)))
        parts, numbers = {}, Counter[str]()
        for part in parts_of(self._model):
            if id(part.variable) not in listed and not (part.is_table and self._local):
                numbers[part.name] += 1
                parts[part.name, numbers[part.name]] = part
        return parts

    def _read_parts(self, with_constants: bool) -> dict[PartKey, Any]:
        parts = self._parts().items()
        return {key: part.read() for key, part in parts if with_constants or not part.is_constant}

    def _write_parts(self, values: dict[PartKey, Any]) -> None:
        traces_are_stale = False
        for key, part in self._parts().items():
            if key in values and not (part.is_constant and part.read() == values[key]):
                part.write(copy.deepcopy(values[key]))
                traces_are_stale |= part.is_constant
        if traces_are_stale:
            _forget_traces(self._model)


def _variables_of(model: Any) -> list[Any]:
    """Keras 3 lists seeds apart from the weights, and may count metrics, which it makes late.

    Keras 2 lists a placeholder for each vocabulary.
    """
    listed = {id(each): each for each in (*getattr(model, "weights", ()), *model.variables)}
    variables = [each for each in listed.values() if hasattr(each, "assign")]
    return _without(variables, getattr(model, "metrics_variables", ()))


def _without(values: Sequence[Any], unwanted: Sequence[Any]) -> list[Any]:
    identities = set(map(id, unwanted))
    return [value for value in values if id(value) not in identities]


def _is_bulk(variable: Any) -> bool:
    """Whether every engine can broadcast it, and its shape is the same on all ranks."""
    has_fixed_shape = getattr(variable.shape, "is_fully_defined", lambda: True)()
    return has_fixed_shape and getattr(variable.dtype, "name", variable.dtype).startswith("float")


def _write_all(variables: Sequence[Any], values: Sequence[Any]) -> None:
    if len(variables) != len(values):
        raise ValueError(
            f"There are {len(variables)} variables, but the state has {len(values)}. "
            "Build the model and its optimizer fully, and alike on all ranks."
        )
    for variable, value in zip(variables, values):
        write(variable, value.copy())  # a variable may take over the array's memory


def _forget_traces(model: Any) -> None:
    """A `fit` that is running does not make its function again by itself."""
    may_be_fitting = getattr(model, "train_function", None) is not None
    model.train_function = model.test_function = model.predict_function = None
    if may_be_fitting:
        model.make_train_function()
