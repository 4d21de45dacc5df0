"""Reducing a mix of dense tensors and IndexedSlices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from hvdbind.common.collectives import Call
from hvdbind.common.compression import compressed
from hvdbind.common.process_sets import global_process_set
from hvdbind.common.validation import resolve_op
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, Average, Sum
from hvdbind.tensorflow import compiled
from hvdbind.tensorflow.gradients import as_tensors, differentiable
from hvdbind.tensorflow.origins import note_allreduce
from hvdbind.tensorflow.place_ops import current_size


class Devices(NamedTuple):
    """Where Horovod's ops go. The native engine's always run on the CPU."""

    dense: str = ""
    sparse: str = ""


def is_sparse(value: Any) -> bool:
    return isinstance(value, tf.IndexedSlices)


def reduce_dense(
    call: Call, tensors: Sequence[Tensor], compression: Any, device: str
) -> list[Tensor]:
    with tf.device(device):
        return compressed(compression, partial(differentiable, call), as_tensors(tensors))


def reduce_mixed(call: Call, values: Sequence[Any], compression: Any, on: Devices) -> list[Any]:
    if isinstance(values, (list, tuple)) and any(map(is_sparse, values)):
        results = _reduce_apart(call, values, compression, on)
    else:
        results = reduce_dense(call, values, compression, on.dense)
    if call.process_set is global_process_set:
        note_allreduce(values, results)
    return results


def _reduce_apart(call: Call, values: Sequence[Any], compression: Any, on: Devices) -> list[Any]:
    with tf.device(on.sparse):
        sparse = iter(_gather_slices(call, list(filter(is_sparse, values))))
    rest = [value for value in values if not is_sparse(value)]
    dense = iter(rest and reduce_dense(call, rest, compression, on.dense))
    return [next(sparse if is_sparse(value) else dense) for value in values]


def _gather_slices(call: Call, slices: list[Any]) -> list[Any]:
    op = resolve_op(call.op, call.average)
    if op not in (Average, Sum):
        raise NotImplementedError(
            "Only Sum and Average are supported with tf.IndexedSlices. Make them dense, "
            "as an optimizer does with sparse_as_dense=True."
        )
    compiled.refuse("XLA cannot gather sparse gradients, unless sparse_as_dense makes them dense")
    # Ranks without slices of their own cannot know which type the indices have elsewhere.
    parts = [*(s.values for s in slices), *(tf.cast(s.indices, tf.int64) for s in slices)]
    gather = Call(ALLGATHER, call.name, call.process_set, hints=call.hints)
    gathered = differentiable(gather, parts)
    scale = call.prescale * call.postscale
    factor = scale / current_size(call.process_set) if op == Average else scale
    rows = list(map(_divisible, gathered[: len(slices)])) if op == Average else gathered
    return [
        tf.IndexedSlices(
            scaled(values, factor), tf.cast(indices, own.indices.dtype), own.dense_shape
        )
        for own, values, indices in zip(slices, rows, gathered[len(slices) :])
    ]


def _divisible(values: Tensor) -> Tensor:
    """Integers become the floats that `/` gives, as truncating each row would lose the mean."""
    if not values.dtype.is_integer:
        return values
    return tf.cast(values, tf.float32 if values.dtype.size < 4 else tf.float64)


def scaled(value: Any, factor: Any) -> Any:
    if value is None or (not tf.is_tensor(factor) and factor == 1):
        return value
    if is_sparse(value):
        return tf.IndexedSlices(scaled(value.values, factor), value.indices, value.dense_shape)
    if value.dtype.is_integer:
        return tf.cast(tf.cast(value, tf.float64) * factor, value.dtype)
    return value * (tf.cast(factor, value.dtype) if tf.is_tensor(factor) else factor)
