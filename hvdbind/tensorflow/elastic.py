"""Elastic training for TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable, TypeVar

import tensorflow as tf

from hvdbind.common import elastic
from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState, State, abandon_rounds
from hvdbind.common.snapshots import trace
from hvdbind.tensorflow.functions import broadcast_object, has_state, read, variables_in, write

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822

T = TypeVar("T")

_COLLECTIVE = re.compile(
    "Hvdbind(Collective|Call)|Horovod(All|Broadcast|Grouped|Reducescatter|Join)"
)


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change."""
    return elastic.run(func, _translating)


@contextmanager
def _translating() -> Iterator[None]:
    """A graph raises only TensorFlow's own types, so its text must say what happened."""
    try:
        yield
    except (tf.errors.FailedPreconditionError, tf.errors.UnknownError) as error:
        if _COLLECTIVE.search(error.message):
            elastic.raise_if_recoverable(error, error.message)
        raise


class TensorFlowState(ObjectState):
    """The elastic state of `variables`, which default to a TF1 graph's global ones.

    `session` defaults to that graph's default one. Each other keyword becomes an attribute, as in
    ObjectState. Variables, generators, modules, layers and optimizers may be among `variables` or
    within a keyword, and their variables are restored in place. Raises ValueError if one of them is
    not built.
    """

    def __init__(self, variables: Any = None, session: Any = None, **kwargs: Any) -> None:
        self.session = session or tf.compat.v1.get_default_session()
        listed = variables if isinstance(variables, list) else list(variables or ())
        self._graph = None if listed or tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.variables = listed
        self._owners = {
            path: value for path, value in trace(kwargs, has_state).items() if has_state(value)
        }
        super().__init__(broadcast_object, rank, **kwargs)
        self._save_variables()

    def _variables(self) -> list[Any]:
        if self._graph:
            self.variables = self._graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        owners = [*self.variables, *self._owners.values()]
        return list({id(each): each for owner in owners for each in variables_in(owner)}.values())

    def _live_objects(self) -> dict[str, Any]:
        listed = {f"variables[{index}]": each for index, each in enumerate(self.variables)}
        return {**listed, **self._owners}

    def _save_variables(self) -> None:
        self._values = read(self._variables(), self.session)

    def _restore_variables(self) -> None:
        if len(variables := self._variables()) != len(self._values):
            raise ValueError(
                f"There are {len(variables)} variables, but the state has {len(self._values)}. "
                "Build the model and its optimizer fully before making the state."
            )
        write(variables, self._values, self.session)

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        self._restore_variables()
        abandon_rounds()
        super().restore()

    def sync(self) -> None:
        self._save_variables()
        self._graph = (
            None  # a new worker's state would lack the variables that are made from now on
        )
        self._values = self._bcast_object(self._values)
        self._restore_variables()
        super().sync()

    def reset(self) -> None:
        abandon_rounds()


def __getattr__(name: str) -> Any:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hvdbind.tensorflow.keras.elastic import TensorFlowKerasState  # which imports this package

    return TensorFlowKerasState
