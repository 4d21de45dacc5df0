"""Helpers for code that TensorFlow traces."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Callable, TypeVar, cast

import tensorflow as tf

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
