"""Differentiable collectives, eager or in a graph. The rules are in common/gradients.py."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import tensorflow as tf

from hvdbind.common import gradients
from hvdbind.common.collectives import Call
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BROADCAST
from hvdbind.tensorflow import eager, graph
from hvdbind.tensorflow.place_ops import fixing_the_place
from hvdbind.tensorflow.tracing import as_written


def as_tensors(values: Any) -> Any:
    """Leaves what cannot be converted to the collective, whose objection its peers hear of."""
    if isinstance(values, (list, tuple)):
        with suppress(ValueError, TypeError):
            return [tf.convert_to_tensor(value) for value in values]
    return values


@as_written
def plain(call: Call, values: Sequence[Tensor]) -> list[Tensor]:
    """A collective that has no gradient."""
    tensors = as_tensors(values)
    return _forward(call if tf.executing_eagerly() else graph.check(call, tensors), tensors)


def _forward(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    if tf.executing_eagerly():
        return eager.start(call, tensors, blocking=True).wait()
    return graph.node(call, tensors)


@as_written
def differentiable(call: Call, values: Sequence[Tensor]) -> list[Tensor]:
    tensors = as_tensors(values)
    if not isinstance(tensors, list) or not any(map(_has_gradient, tensors)):
        return plain(call, tensors)
    if not tf.executing_eagerly():
        call = graph.check(call, tensors)

    def collective(*inputs: Tensor) -> tuple[list[Tensor], Any]:
        results = _forward(call, inputs)
        by_rows = call.kind not in (ALLREDUCE, BROADCAST)
        rows = [tf.shape(tensor)[0] if by_rows else 0 for tensor in inputs]
        received = results[-1] if call.kind == ALLTOALL else None

        def backward(*grads: Tensor) -> list[Tensor]:
            triples = zip(grads, results, inputs)
            dense = [
                tf.zeros_like(r) if g is None else tf.convert_to_tensor(g) for g, r, _ in triples
            ]
            with nullcontext() if call.kind in (ALLREDUCE, ALLTOALL) else fixing_the_place():
                found = gradients.backward(_Calculus(), call, dense, rows, received)
            return [grad if _has_gradient(x) else None for grad, x in zip(found, inputs)]

        return results, backward

    return list(tf.custom_gradient(collective)(*tensors))


def _has_gradient(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and (tensor.dtype.is_floating or tensor.dtype.is_complex)


class _Calculus:
    """Each result truly uses its input, or a rank's graph would lose an op that peers await."""

    apply = staticmethod(differentiable)

    def vector(self, counts: Sequence[Tensor]) -> Tensor:
        return tf.stack(counts)[None]

    def offsets(self, counts: Tensor, member: int) -> list[Tensor]:
        return list(tf.unstack(tf.cumsum(counts, exclusive=True)[member]))

    def pad_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        shape = tf.shape(tensor)
        padding = tf.zeros(tf.concat([[rows - shape[0]], shape[1:]], 0), tensor.dtype)
        return tf.concat([tensor, padding], 0)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return tensor - tensor
