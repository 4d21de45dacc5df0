"""Keeps AutoGraph from rewriting our code, which has no use for it and would trace slowly."""

from typing import Any, Callable, TypeVar, cast

import tensorflow as tf

F = TypeVar("F", bound=Callable[..., Any])


def as_written(function: F) -> F:
    """Covers all that the function calls, too."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))
