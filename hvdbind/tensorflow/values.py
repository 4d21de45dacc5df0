"""Finding variables, and reading and writing them as arrays, in eager code or in a session."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def has_state(value: Any) -> bool:
    """Whether it is a variable or a generator, or lists variables as a module does."""
    return isinstance(value, tf.__internal__.tracking.Trackable) and (
        isinstance(value, tf.random.Generator)
        or any(hasattr(type(value), name) for name in ("assign", "variables"))
    )


def variables_in(owner: Any) -> list[Any]:
    """Also those of its generators, which a module does not list."""
    if hasattr(owner, "assign") and hasattr(owner, "shape"):  # an optimizer has the first too
        return [owner]
    if isinstance(owner, tf.random.Generator):
        return [owner.state]
    if not _is_built(getattr(owner, "inner_optimizer", owner)):
        raise ValueError(
            f"This {type(owner).__name__} has yet to make its variables, so a new worker could not "
            "take their values. Call its build() before making the state."
        )
    listed = owner.variables() if callable(owner.variables) else owner.variables
    parts = tf.train.TrackableView(owner).descendants()
    generators = [part for part in parts if isinstance(part, tf.random.Generator)]
    return [*listed, *(generator.state for generator in generators)]


def _is_built(owner: Any) -> bool:
    """Keras 2's optimizers have no flag for it."""
    if hasattr(owner, "_build_index_dict"):
        return hasattr(owner, "_index_dict")
    return bool(getattr(owner, "built", True))


def read(variables: Sequence[Any], session: Any) -> list[Any]:
    """Copies of the values. NumPy's own strings would lose the zeros at their end."""
    values = (
        session.run(list(variables)) if session and variables else [v.numpy() for v in variables]
    )
    return [np.array(value, object if isinstance(value, bytes) else None) for value in values]


def write(variables: Sequence[Any], values: Sequence[Any], session: Any) -> None:
    for variable, value in zip(variables, values):
        own = value.copy()  # a variable may take over the array's memory
        if session is None:
            variable.assign(own)
        else:  # by feeding its initializer, since the graph may be finalized
            session.run(variable.initializer, {variable.initializer.inputs[1]: own})
