"""Reading and writing variables in Keras 2, under TF1 too, and in Keras 3."""

from __future__ import annotations

from typing import Any

import numpy as np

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
