"""Helpers for code that TensorFlow traces and saves."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Callable, TypeVar, cast

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from hvdbind.contract.framework import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_compiled: ContextVar[bool] = ContextVar("compiled", default=False)


def _exempt_from_autograph(package: str) -> None:
    """AutoGraph rewrites whatever a traced function calls. That is slow, and some versions get `:=`
    wrong. Its list of exempt packages is not public, so a version without it keeps on rewriting.
    """
    with suppress(ImportError, AttributeError):
        from tensorflow.python.autograph.core import config

        config.CONVERSION_RULES = (config.DoNotConvert(package), *config.CONVERSION_RULES)


_exempt_from_autograph("hvdbind")


def as_written(function: F) -> F:
    """Exempts a function even if it is given to `tf.function`, or bears another module's name."""
    vars(function)["autograph_info__"] = None
    return function


def as_if_called_directly(function: F) -> F:
    """For the program's own code, which AutoGraph rewrites unless it is we who call it."""
    autograph = tf.__internal__.autograph

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return function(*args, **kwargs)
        context = autograph.control_status_ctx()
        return autograph.tf_convert(function, context, convert_by_default=False)(*args, **kwargs)

    return cast(F, call)


def is_compiled() -> bool:
    return _compiled.get() or tf.__internal__.get_enclosing_xla_context() is not None


@contextmanager
def compiled_like_forward(was_compiled: bool) -> Iterator[None]:
    """XLA compiles a compiled function's gradient too, but its graph does not say so."""
    token = _compiled.set(was_compiled and not tf.executing_eagerly())
    try:
        yield
    finally:
        _compiled.reset(token)


def sizes_of(tensor: Any) -> list[Any]:
    """Integers where tracing knows them, and scalar tensors elsewhere."""
    return [tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(tensor.shape)]


def is_variable_read(op: Any) -> bool:
    return op.type in ("ReadVariableOp", "VariableV2")


def is_input(op: Any) -> bool:
    """Whether it brings in something else than a constant, as a feed or a dataset does."""
    return bool(op.type.startswith("Placeholder") or op.op_def.is_stateful)


def needs_inputs(value: Any) -> bool:
    """Whether a value is computed from anything but constants and variables."""
    waiting, seen = [value.op] if tf.is_symbolic_tensor(value) else [], set()
    while waiting:
        op = waiting.pop()
        if op not in seen and not is_variable_read(op):
            if is_input(op):
                return True
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return False


# Lets `tf.saved_model.save` save a function that uses resources of ours.
#
# It refuses any resource that it cannot reach from the saved object, and the program does not know
# of ours. So each traced function lists those that it has captured among its own children.

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by handle


def save_with_functions(resource: Any) -> None:
    """For as long as the caller keeps the TrackableResource."""
    _extend_functions()
    _owners[id(resource.resource_handle)] = resource


class SavedAsZeros(tf.saved_model.experimental.TrackableResource):
    """Stands for a variable. Loading restores no values among a function's children."""

    def __init__(self, variable: Any) -> None:
        super().__init__()
        self._name = f"hvdbind_zeros_{id(self):x}"  # to which each loading adds a suffix
        self._layout = {"dtype": variable.dtype, "shape": variable.shape}
        self._resource_handle = variable.handle
        save_with_functions(self)

    def _create_resource(self) -> Tensor:
        return tf.raw_ops.VarHandleOp(shared_name=self._name, **self._layout)

    def _initialize(self) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=tf.zeros(**self._layout))


def is_saving_a_gradient() -> bool:
    """Saving traces each custom gradient last, when it takes no further resources."""
    return getattr(tf.compat.v1.get_default_graph(), "name", None) == "internal_grad_fn"


@functools.cache
def _extend_functions() -> None:
    own = ConcreteFunction._trackable_children

    @functools.wraps(own)
    def children(function: Any, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        found = dict(own(function, save_type, **options))
        if save_type != "checkpoint":
            for number, (handle, _) in enumerate(function.graph.captures):
                if id(handle) in _owners:
                    found[f"hvdbind_capture_{number}"] = _owners[id(handle)]
        return found

    ConcreteFunction._trackable_children = children
