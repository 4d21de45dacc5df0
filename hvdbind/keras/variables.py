"""Reads, writes and finds variables in Keras 3, and in Keras 2 under TF1 too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdbind.keras.distribution import is_keras_3
from hvdbind.keras.library import keras

_IS_KERAS_2 = hasattr(keras.backend, "set_value")


def read(variable: Any) -> Any:
    return (
        keras.backend.get_value(variable) if _IS_KERAS_2 else keras.ops.convert_to_numpy(variable)
    )


def copy_of(variable: Any) -> Any:
    """What `read` gives may share the variable's memory."""
    value = read(variable)
    return np.array(value, object if isinstance(value, bytes) else None)


def write(variable: Any, value: Any) -> None:
    if _IS_KERAS_2:
        keras.backend.set_value(variable, value)
    else:
        variable.assign(value)


def steps_per_execution(model: Any) -> int:
    """Keras 2 holds it in a variable."""
    steps = getattr(model, "_steps_per_execution", None)
    if steps is None:
        steps = getattr(model, "steps_per_execution", None) or 1
    return int(steps.numpy() if hasattr(steps, "numpy") else steps)


# Finds an optimizer's state, which each of Keras's three kinds of optimizer keeps in its own way.
#
# The kinds are Keras 3's, Keras 2's, and the legacy ones of Keras 2, which resemble TF1's.

ELSEWHERE = -1  # the position of a variable that is not in the list


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(_inner(optimizer), "get_slot_names")


def _is_built(optimizer: Any) -> bool:
    inner = _inner(optimizer)
    if _is_legacy(optimizer):
        return getattr(inner, "_iterations", True) is not None
    return bool(optimizer.built if is_keras_3(optimizer) else hasattr(inner, "_index_dict"))


def _listed(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def variables_of(optimizer: Any) -> list[Any]:
    """All of its variables. Keras 2 lists neither the learning rate nor the loss scale."""
    if is_keras_3(optimizer):
        return _listed(optimizer)
    inner, scale = _inner(optimizer), getattr(optimizer, "_loss_scale", None)
    unlisted = [getattr(scale, name, None) for name in ("current_loss_scale", "counter")]
    if _is_legacy(optimizer):
        if not _is_built(optimizer):  # it makes each variable when that is first read
            return []
        unlisted += [value for _, value in sorted(getattr(inner, "_hyper", {}).items())]
    else:
        unlisted.append(getattr(inner, "_learning_rate", None))
    return [*_listed(optimizer), *(value for value in unlisted if hasattr(value, "assign"))]


def build(optimizer: Any, variables: list[Any]) -> None:
    """Makes the slots, unless they exist."""
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(variables)
    elif hasattr(optimizer, "build") and not _is_built(optimizer):
        optimizer.build(variables)


def trained_among(optimizer: Any, weights: Sequence[Any]) -> list[int] | None:
    """The positions of the variables that it was built for, in its order. None if it is unbuilt."""
    if not _is_built(optimizer):
        return None
    inner = _inner(optimizer)
    if _is_legacy(optimizer):
        return [index for index, weight in enumerate(weights) if slots_of(inner, [weight])]
    if is_keras_3(optimizer):
        key, keys = id, list(map(id, inner._trainable_variables))
    else:
        key, keys = inner._var_key, list(inner._index_dict)
    positions = {key(weight): index for index, weight in enumerate(weights)}
    return [positions.get(each, ELSEWHERE) for each in keys]


def slots_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """What it keeps for each of these variables, such as their momentum."""
    inner = _inner(optimizer)
    if _is_legacy(optimizer):
        return [slot for variable in variables for slot in _legacy_slots(inner, variable)]
    if parts := getattr(inner, "optimizers", None):
        return [slot for part in parts for slot in slots_of(part, variables)]
    trained = trained_among(inner, variables) or []
    # Each kind of slot is a list, with an entry for each variable.
    kinds = [
        value
        for name, value in vars(inner).items()
        if isinstance(value, list) and len(value) == len(trained) and name != "_variables"
    ]
    return [slot for kind in kinds for slot, index in zip(kind, trained) if index != ELSEWHERE]


def _legacy_slots(optimizer: Any, variable: Any) -> list[Any]:
    try:
        slots = [optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()]
    except KeyError:
        return []
    return [slot for slot in slots if slot is not None]


def velocities_of(optimizer: Any) -> list[Any]:
    """The momentum buffers of SGD or RMSprop."""
    inner = _inner(optimizer)
    if _is_legacy(inner):
        return [v for v in _listed(inner) if v.name.endswith("/momentum:0")]
    buffers = getattr(inner, "momentums", None) or getattr(inner, "_momentums", ())
    return list(buffers) if getattr(inner, "momentum", 0) else []
