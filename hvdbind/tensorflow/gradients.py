"""Differentiable collectives, eager or in a graph. The rules are in common/gradients.py."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop

from hvdbind.common import gradients
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, members_of
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from hvdbind.tensorflow import adapter, compiled, graph
from hvdbind.tensorflow.place_ops import rank_op, size_op
from hvdbind.tensorflow.tracing import as_written, compiled_like_forward, is_compiled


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
        return adapter.start(call, tensors, blocking=True).wait()
    return graph.node(call, tensors)


@as_written
def differentiable(call: Call, values: Sequence[Tensor]) -> list[Tensor]:
    tensors = as_tensors(values)
    if not isinstance(tensors, list) or not any(map(has_gradient, tensors)):
        return plain(call, tensors)
    if not tf.executing_eagerly():
        call = graph.check(call, tensors)

    def collective(*inputs: Tensor) -> tuple[list[Tensor], Any]:
        results, was_compiled = _forward(call, inputs), is_compiled()
        by_rows = call.kind not in (ALLREDUCE, BROADCAST)
        rows = [_rows_of(tensor) if by_rows else 0 for tensor in inputs]
        received = results[-1] if call.kind == ALLTOALL and not was_compiled else None
        calculus = Calculus(rows if call.kind == REDUCESCATTER and was_compiled else None)

        def backward(*grads: Tensor) -> list[Tensor]:
            triples = zip(grads, results, inputs)
            dense = [
                tf.zeros_like(r) if g is None else tf.convert_to_tensor(g) for g, r, _ in triples
            ]
            with compiled_like_forward(was_compiled):
                found = gradients.backward(calculus, call, dense, rows, received)
            return [grad if has_gradient(x) else None for grad, x in zip(found, inputs)]

        return results, backward

    return list(tf.custom_gradient(collective)(*tensors))


def is_on_a_tape(values: Sequence[Any]) -> bool:
    return bool(should_record_backprop(list(filter(has_gradient, values))))


def with_gradient(results: Any, sources: Sequence[Tensor], backward: Callable[..., Any]) -> Any:
    """Eager results that exist already, as a function of `sources` with the gradient `backward`."""
    if not is_on_a_tape(sources):
        return results
    return tf.custom_gradient(lambda *_: (results, backward))(*sources)


def _rows_of(tensor: Tensor) -> Any:
    known = tensor.shape[0] if tensor.shape.rank else None
    return tf.shape(tensor)[0] if known is None else known


def has_gradient(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and (tensor.dtype.is_floating or tensor.dtype.is_complex)


class Calculus(gradients.Calculus):
    """A graph looks up its rank and size when it runs, as a reset or a saved copy changes them."""

    def __init__(self, gathered_rows: Sequence[Any] | None = None) -> None:
        self._rows = gathered_rows

    def apply(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return differentiable(compiled.with_rows(call, self._rows) if self._rows else call, tensors)

    def vector(self, counts: Sequence[Tensor]) -> Tensor:
        return tf.stack(counts)[None]

    def offsets(self, counts: Tensor, member: Tensor) -> list[Tensor]:
        return list(tf.unstack(tf.cumsum(counts, exclusive=True)[member]))

    def take_rows(self, tensor: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        """XLA needs the size of a slice as a constant."""
        shape = tf.shape(tensor)
        begin = tf.concat([[start], tf.zeros_like(shape[1:])], 0)
        return tf.slice(tensor, begin, tf.concat([[rows], shape[1:]], 0))

    def pad_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        shape = tf.shape(tensor)
        padding = tf.zeros(tf.concat([[rows - shape[0]], shape[1:]], 0), tensor.dtype)
        return tf.concat([tensor, padding], 0)

    def zero_unless(self, condition: Tensor, tensor: Tensor) -> Tensor:
        return tf.where(condition, tensor, tf.zeros_like(tensor))

    def scale(self, tensor: Tensor, factor: Any) -> Tensor:
        return tensor * tf.cast(tf.convert_to_tensor(factor, tf.float64), tensor.dtype)

    def is_root(self, root_rank: int) -> Tensor:
        return tf.equal(rank_op(), int(root_rank))

    def member(self, process_set: ProcessSet) -> Tensor:
        members, rank = members_of(process_set), rank_op()
        return tf.math.count_nonzero(tf.less(members.ranks, rank)) if members.id else rank

    def size(self, process_set: ProcessSet) -> Any:
        members = members_of(process_set)
        return len(members.ranks) if members.id else tf.cast(size_op(), tf.float64)
