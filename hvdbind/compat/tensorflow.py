"""`horovod.tensorflow.util`, whose helpers clients import."""

from typing import Any

import tensorflow as tf

# `horovod.tensorflow.util`


def _executing_eagerly() -> bool:
    return bool(tf.executing_eagerly())


def vars_to_refs(vars: Any) -> Any:
    """Makes a variable, or nested lists of them, into something that can be a dict's key."""
    return tuple(map(vars_to_refs, vars)) if isinstance(vars, list) else vars.ref()


def refs_to_vars(refs: Any) -> Any:
    """Undoes `vars_to_refs`."""
    return list(map(refs_to_vars, refs)) if isinstance(refs, tuple) else refs.deref()
