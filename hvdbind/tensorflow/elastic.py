"""Elastic training for TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable, TypeVar

import tensorflow as tf

from hvdbind.common import elastic
from hvdbind.common.basics import rank
from hvdbind.common.elastic import ObjectState, State
from hvdbind.common.recovery import abandon_rounds, raise_if_recoverable
from hvdbind.common.snapshots import outline_of, trace
from hvdbind.tensorflow.functions import broadcast_object, has_state, read, variables_in, write

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822

T = TypeVar("T")

_COLLECTIVE = re.compile(
    "Hvdbind(Collective|Call)|Horovod(All|Broadcast|Grouped|Reducescatter|Join)"
)


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change.

    It is `hvdbind.common.elastic.run` for errors that come from a graph too.
    """
    return elastic.run(func, _translating)


@contextmanager
def _translating() -> Iterator[None]:
    """A graph raises only TensorFlow's own types, so its text must say what happened."""
    try:
        yield
    except (tf.errors.FailedPreconditionError, tf.errors.UnknownError) as error:
        if _COLLECTIVE.search(error.message):
            raise_if_recoverable(error, error.message)
        raise


class TensorFlowState(ObjectState):
    """The elastic state of `variables`, which default to a TF1 graph's global ones.

    Those are the ones that exist when training starts, and `session` defaults to the graph's
    default one. Each other keyword becomes an attribute, as in ObjectState.

    Variables, generators, modules, layers and optimizers may be among `variables` or within a
    keyword. Their variables are restored in place, and nothing else of them is. A list of an
    optimizer's variables lacks any that it makes later, so give the optimizer itself. Raises
    ValueError if one of these objects is not built.
    """

    _local_values: Sequence[Any] = ()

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

    def _variables(self, local: bool) -> list[Any]:
        if self._graph:
            self.variables = self._graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        owners = self._live_objects()
        own = _variables_of(each for path, each in owners.items() if self._is_local(path))
        if local:
            return list(own.values())
        return [each for key, each in _variables_of(owners.values()).items() if key not in own]

    def _live_objects(self) -> dict[str, Any]:
        listed = {f"variables[{index}]": each for index, each in enumerate(self.variables)}
        return {**listed, **self._owners}

    def _save_variables(self) -> None:
        self._values = read(self._variables(local=False), self.session)
        self._local_values = read(self._variables(local=True), self.session)

    def _restore_variables(self) -> None:
        for local, values in [(False, self._values), (True, self._local_values)]:
            if len(variables := self._variables(local)) != len(values):
                raise ValueError(
                    f"There are {len(variables)} variables, but the state has {len(values)}. "
                    "Build the model and its optimizer fully before making the state."
                )
            write(variables, values, self.session)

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

    def _markable(self) -> list[str]:
        return ["variables", *super()._markable()]

    def _outline(self, local: bool) -> dict[str, str]:
        values = read(self._variables(local), self.session)
        return {**super()._outline(local), **outline_of({"all variables": values})}

    def _saved_parts(self, local: bool) -> dict[str, Any]:
        values = self._local_values if local else self._values
        return {**super()._saved_parts(local), "variables": values}

    def _take_parts(self, parts: dict[str, Any], local: bool) -> None:
        super()._take_parts(parts, local)
        setattr(self, "_local_values" if local else "_values", parts["variables"])


def _variables_of(owners: Iterable[Any]) -> dict[int, Any]:
    return {id(each): each for owner in owners for each in variables_in(owner)}


def __getattr__(name: str) -> Any:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hvdbind.tensorflow.keras.elastic import TensorFlowKerasState  # which imports this package

    return TensorFlowKerasState
