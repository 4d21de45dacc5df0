"""Reduces a list of gradients, for the tape and for every kind of optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdbind.common.buckets import deal
from hvdbind.common.training import LocalVariables, Options
from hvdbind.contract.ops import Average, Sum
from hvdbind.tensorflow.adapter import TENSORFLOW
from hvdbind.tensorflow.place_ops import current
from hvdbind.tensorflow.reductions import Devices, is_sparse, reduce_mixed, scaled
from hvdbind.tensorflow.tracing import as_written

_reduced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def are_reduced(grads: Sequence[Any]) -> bool:
    """Whether these very gradients came out of a reducer, as from a DistributedGradientTape."""
    present = [grad for grad in grads if grad is not None]
    return bool(present) and all(_reduced.get(id(grad)) is grad for grad in present)


class Reducer:
    def __init__(self, options: Options) -> None:
        self.rule = options.rule
        self.local = LocalVariables(options)
        self._groups = options.groups
        self._devices = Devices(*options.devices)

    @as_written
    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        results = [self._densified(grad) for grad in grads]
        if not self.rule.is_shared():
            return results
        shared = [index for index, variable in enumerate(variables) if variable not in self.local]
        reduce = self._reduce_eagerly if tf.executing_eagerly() else self._reduce_in_graph
        reduced = iter(reduce([results[i] for i in shared], [variables[i] for i in shared]))
        results = [
            scaled(grad, current(self.local.factor)) if variable in self.local else next(reduced)
            for grad, variable in zip(results, variables)
        ]
        _reduced.update({id(grad): grad for grad in results if grad is not None})
        return results

    def _densified(self, grad: Any) -> Any:
        return tf.convert_to_tensor(grad) if self.rule.sparse_as_dense and is_sparse(grad) else grad

    def _reduce_eagerly(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """A gradient that only some ranks have counts as zero on the others."""
        dense = [grad is not None and not is_sparse(grad) for grad in grads]
        counts = self.rule.add_up(TENSORFLOW, None, [1, *dense, *map(is_sparse, grads)])[1:]
        kinds = zip(grads, variables, counts, counts[len(grads) :])
        return self._reduce_present([_as_agreed(*kind) for kind in kinds], variables)

    def _reduce_in_graph(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """Which gradients exist was fixed by tracing, so ranks can only check that they agree."""
        present = tf.constant([1.0, *(grad is not None for grad in grads)], tf.float32)
        *results, combined = self._reduce_present([*grads, present], [*variables, present])
        if self.rule.op not in (Average, Sum):
            return results
        message = "The ranks differ in which gradients are None. Make those zeros on every rank."
        agree = tf.reduce_all(tf.equal(combined, combined[0] * present))
        with tf.control_dependencies([tf.debugging.Assert(agree, [message])]):
            return [None if result is None else tf.identity(result) for result in results]

    def _reduce_present(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """One op unless `groups` says otherwise: a node costs more than fusing saves."""
        present = {id(v): g for v, g in zip(variables, grads) if g is not None}
        sources = list({id(v): v for v in variables if id(v) in present}.values())
        for number, bucket in enumerate(deal(sources, self._groups, lambda _: 0)):
            call = self.rule.call(None if tf.executing_eagerly() else f"gradients.{number}")
            values = [present[id(variable)] for variable in bucket]
            results = reduce_mixed(call, values, self.rule.compression, self._devices)
            present.update(zip(map(id, bucket), results))
        return [present.get(id(variable)) for variable in variables]


def _as_agreed(grad: Any, variable: Any, dense_ranks: int, sparse_ranks: int) -> Any:
    if dense_ranks:
        return tf.zeros_like(variable) if grad is None else tf.convert_to_tensor(grad)
    if sparse_ranks and grad is None:
        no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.shape(variable))
    return grad
