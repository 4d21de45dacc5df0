"""`import hvdbind.keras as hvd` in place of `import horovod.keras as hvd`.

The collectives that Keras has no form of its own for are those of its backend's binding.

Importing this changes Keras itself: the methods that build a model's steps, those with which a
LossScaleOptimizer applies gradients and saves its variables, a synchronized batch norm's
statistics, `CallbackList.on_train_begin`, and the methods that copy a model or save how it was
compiled. They leave alone a model that has neither our optimizer nor our callbacks.
"""

from typing import Any

from hvdbind import common
from hvdbind.common import *
from hvdbind.keras import callbacks, elastic
from hvdbind.keras.functions import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    load_model,
    reducescatter,
)
from hvdbind.keras.library import backend as _backend
from hvdbind.keras.library import keras as _keras
from hvdbind.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from hvdbind.keras.patches import patch_keras as _patch_keras

_patch_keras(_keras)  # already, as this process may unpickle a distributed model

Compression = _backend.hvd.Compression

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += common.__all__


def __getattr__(name: str) -> Any:
    if name not in _backend.hvd.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_backend.hvd, name)
