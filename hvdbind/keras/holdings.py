"""All the state of a model and its optimizers, for a broadcast and for an elastic commit."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdbind.common.basics import rank
from hvdbind.keras import slots
from hvdbind.keras.distribution import optimizers_of
from hvdbind.keras.layer_state import Part, parts_of
from hvdbind.keras.library import backend, keras
from hvdbind.keras.values import copy_of, write

PartKey = tuple[str, int]  # a part's name, and its number among those of that name


class OptimizerSnapshot(NamedTuple):
    trained: list[int] | None  # as `slots.trained_among` gives them
    values: list[Any]


class Snapshot(NamedTuple):
    values: list[Any]
    optimizers: list[OptimizerSnapshot]
    parts: dict[PartKey, Any]


class Holdings:
    """What `model`, its optimizers and `optimizer` hold now, but for `local` and their slots."""

    def __init__(self, model: Any, optimizer: Any = None, local: Sequence[Any] = ()) -> None:
        # On JAX, `fit` keeps the values to itself until a callback asks for the model.
        asking = keras.callbacks.Callback()
        asking.set_model(model)
        self._model = asking.model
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
        return slots.trained_among(optimizer, self._all_variables)

    def _state_of(self, optimizer: Any) -> list[Any]:
        local = [*self._local, *slots.slots_of(optimizer, self._local)]
        return _without(slots.variables_of(optimizer), local)

    def _build(self, optimizer: Any, trained: list[int]) -> None:
        if slots.ELSEWHERE not in trained:
            slots.build(optimizer, [self._all_variables[index] for index in trained])

    def _build_alike(self, optimizer: Any, each_trains: Sequence[list[int] | None]) -> bool:
        """Whether all ranks now have its slots. Often only the root has loaded a checkpoint."""
        known = [trained for trained in each_trains if trained is not None]
        most = max(known, key=len, default=[slots.ELSEWHERE])
        # With local variables, the ranks may have the same variable at different positions.
        if self._local or slots.ELSEWHERE in most:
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

    Keras 2 lists a stand-in for each vocabulary.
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
