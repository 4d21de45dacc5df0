"""Batch normalisation over the samples of all ranks, for Keras 2 and 3."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Callable

import tensorflow as tf

from hvdbind.common import job
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import Sum
from hvdbind.tensorflow import compiled
from hvdbind.tensorflow.mpi_ops import allreduce
from hvdbind.tensorflow.tracing import as_written
from hvdbind.training.rules import may_have_peers

Moments = tuple[Tensor, Tensor]  # a mean and a variance

_Base: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = hasattr(_Base, "_fused_batch_norm")

_training_set: ContextVar[ProcessSet | None] = ContextVar("training_set", default=None)
# The layers with synchronized=True whose last statistics were this rank's own.
_unsynchronized: weakref.WeakSet[Any] = weakref.WeakSet()


class SyncBatchNormalization(_Base):
    """In training, equals one batch norm over the combined batch. Batches may be uneven.

    It takes the arguments of Keras's BatchNormalization. Raises ValueError for `fused=True`.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support fused=True.")
        super().__init__(**kwargs, **({"fused": False} if _IS_KERAS_2 else {}))
        self.supports_jit = bool(job.running) and not compiled.obstacle()

    @as_written
    def _moments(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Moments:
        moments = super()._moments(inputs, *args, **kwargs)
        return _combine(moments, _count(inputs, args, kwargs), global_process_set)


class SynchronizedStep:
    """A model's training function, in which `synchronized=True` spans a process set."""

    def __init__(self, function: Callable[..., Any], process_set: ProcessSet) -> None:
        self._function = function
        self._process_set = process_set

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _training_set.set(self._process_set)
        try:
            return self._function(*args, **kwargs)
        finally:
            _training_set.reset(token)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)


@functools.cache
def honour_synchronized(layer_class: type) -> None:
    """Keras's own layer knows only the replicas of `tf.distribute`.

    Outside a SynchronizedStep nothing says that the other ranks run the layer too.
    """
    base: Any = next(each for each in layer_class.__mro__ if "_moments" in vars(each))
    own = base._moments

    @as_written
    @functools.wraps(own)
    def moments(self: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        local = own(self, inputs, *args, **kwargs)
        if not self.synchronized or isinstance(self, SyncBatchNormalization):
            return local
        if (process_set := _training_set.get()) is None:
            _unsynchronized.add(self)
            return local
        _unsynchronized.discard(self)
        return _combine(local, _count(inputs, args, kwargs), process_set)

    base._moments = moments


def refuse_local_statistics(variables: Sequence[Any]) -> None:
    """Raises ValueError if one of these belongs to a layer that was meant to be synchronized."""
    for layer in _unsynchronized:
        own = {id(weight) for weight in layer.trainable_weights}
        if layer.synchronized and not own.isdisjoint(map(id, variables)):
            raise ValueError(
                f"The layer {layer.name!r} has synchronized=True, but took its statistics from "
                "this rank alone: hvdbind synchronizes it only in the fit() or train_on_batch() of "
                "a model with a DistributedOptimizer. In a loop of your own, use "
                "hvd.SyncBatchNormalization, or set layer.synchronized = False."
            )


def _count(inputs: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """How many values count. Keras 2 passes the mask by its name, and Keras 3 after the inputs."""
    mask = kwargs.get("mask") if kwargs else args[0]
    weights = tf.ones(tf.shape(inputs)[:1]) if mask is None else tf.cast(mask, tf.float32)
    share = tf.size(inputs) / tf.maximum(tf.size(weights), 1)  # the values behind each weight
    return tf.reduce_sum(tf.cast(weights, tf.float64)) * share


def _combine(local: Moments, count: Tensor, process_set: ProcessSet) -> Moments:
    """In float64, because the variance comes from a difference. An empty batch has NaN moments."""
    if not (may_have_peers() and process_set.included()):
        return local
    mean, variance = (tf.where(count > 0, tf.cast(m, tf.float64), 0) for m in local)
    own = tf.stack([tf.ones_like(mean), mean, variance + mean**2])
    total, first, second = tf.unstack(allreduce(own * count, op=Sum, process_set=process_set))
    centre, dtype = first / total, local[0].dtype
    return tf.cast(centre, dtype), tf.cast(tf.maximum(second / total - centre**2, 0), dtype)


honour_synchronized(_Base)
