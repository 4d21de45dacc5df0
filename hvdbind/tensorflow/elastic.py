"""Elastic training for TensorFlow."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, TypeVar

import tensorflow as tf

from hvdbind.common import elastic
from hvdbind.common.elastic import ObjectState, State
from hvdbind.common.variable_state import ModelState, VariableState
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.tensorflow.functions import broadcast_object

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]

T = TypeVar("T")

_COLLECTIVE = re.compile("HvdbindCollective|Horovod(All|Broadcast|Grouped|Reducescatter|Join)")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` start again from the last commit whenever the members change."""

    @functools.wraps(func)
    def translating(*args: Any, **kwargs: Any) -> T:
        try:
            return func(*args, **kwargs)
        except (tf.errors.FailedPreconditionError, tf.errors.UnknownError) as error:
            if _COLLECTIVE.search(error.message):  # a graph raises only TensorFlow's own types
                raise HorovodInternalError(error.message) from error
            raise

    return elastic.run(translating)


class _InSession(VariableState):
    session: Any = None  # none in eager code

    def _read(self, variable: Any) -> Any:
        return variable.numpy() if self.session is None else self.session.run(variable)

    def _write(self, variable: Any, value: Any) -> None:
        if self.session is None:
            variable.assign(value)
        else:  # by feeding its initializer, since the graph may be finalized
            self.session.run(variable.initializer, {variable.initializer.inputs[1]: value})


class TensorFlowState(_InSession):
    """`variables` defaults to a TF1 graph's global ones, and `session` to its default one."""

    def __init__(self, variables: Any = None, session: Any = None, **kwargs: Any) -> None:
        self.variables = list(variables or tf.compat.v1.global_variables())
        self.session = session or tf.compat.v1.get_default_session()
        super().__init__(broadcast_object, **kwargs)

    def _variables(self) -> list[Any]:
        return self.variables


class TensorFlowKerasState(_InSession, ModelState):
    """`backend` gives the session of a TF1 model."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        self.backend = backend
        ModelState.__init__(self, broadcast_object, model, optimizer, **kwargs)

    @property
    def session(self) -> Any:
        if tf.executing_eagerly():
            return None
        return (self.backend or tf.compat.v1.keras.backend).get_session()
