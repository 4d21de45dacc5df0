"""Reduces a list of gradients, for the tape and for every kind of optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.common.collectives import Call
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, Average, Sum
from hvdbind.tensorflow import compiled, python_op
from hvdbind.tensorflow.gradients import plain
from hvdbind.tensorflow.graph import follows_membership
from hvdbind.tensorflow.place_ops import current_size, is_member
from hvdbind.tensorflow.reductions import Devices, is_sparse, reduce_mixed, scaled
from hvdbind.tensorflow.replicas import Checker, GraphCheck, Rates, Subject, add_up_and_check
from hvdbind.training.buckets import reduce_in_buckets
from hvdbind.training.replicas import WIDTH
from hvdbind.training.rules import LocalVariables, Options

_DISAGREEMENT = "The ranks differ in which gradients are None. Make those zeros on every rank."

_reduced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_reduced(grad: Any) -> bool:
    """Whether this very gradient came out of a reducer, as from a DistributedGradientTape."""
    return grad is not None and _reduced.get(id(grad)) is grad


def are_reduced(grads: Sequence[Any]) -> bool:
    present = [grad for grad in grads if grad is not None]
    return bool(present) and all(map(is_reduced, present))


def reduce_if(condition: Tensor, reduce: Callable[[], list[Any]], grads: list[Any]) -> list[Any]:
    """A `tf.cond` between the gradients as `reduce` returns them and as they are."""
    if tf.executing_eagerly():
        return reduce() if condition else grads

    def present(values: list[Any]) -> list[Any]:
        return [value for value in values if value is not None]

    if not present(grads):
        return grads
    chosen = tf.cond(condition, lambda: present(reduce()), lambda: present(grads))
    results = iter(tf.nest.flatten(chosen))
    return [None if grad is None else next(results) for grad in grads]


class Reducer:
    def __init__(self, options: Options, checker: Checker) -> None:
        self.rule = options.rule
        self.local = LocalVariables(options)
        self.checker = checker
        self._groups = options.groups
        self._devices = Devices(*options.devices)

    def reduce(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        rates: Rates = tuple,
        values: Sequence[Any] | None = None,
    ) -> list[Any]:
        """`rates` and `values`, which default to the variables, are what replicas must share."""
        results = self.densified(grads)
        reduce = partial(self._reduce_shared, results, variables, rates, values or variables)
        if follows_membership(self.rule.process_set):
            results = reduce_if(is_member(self.rule.process_set), reduce, results)
        elif self.rule.is_shared():
            results = reduce()
        else:
            return results
        rows = [grad.values for grad in results if is_sparse(grad)]
        _reduced.update({id(grad): grad for grad in (*results, *rows) if grad is not None})
        return results

    def densified(self, grads: Sequence[Any]) -> list[Any]:
        wanted = self.rule.sparse_as_dense
        return [tf.convert_to_tensor(g) if wanted and is_sparse(g) else g for g in grads]

    def _reduce_shared(
        self, grads: list[Any], sources: Sequence[Any], rates: Rates, values: Sequence[Any]
    ) -> list[Any]:
        eagerly = tf.executing_eagerly()
        shared = [index for index, source in enumerate(sources) if source not in self.local]
        # In eager code, ranks may differ in which gradients they have.
        checked = [
            i for i in shared if hasattr(sources[i], "assign") and (eagerly or grads[i] is not None)
        ]
        subject = Subject(
            self.checker, [sources[i] for i in checked], [values[i] for i in checked], rates
        )
        reduce = self._reduce_eagerly if eagerly else self._reduce_in_graph
        factor = self.local.factor(current_size) if len(shared) < len(sources) else 1
        return self.local.reduce_others(
            partial(reduce, subject=subject), grads, sources, partial(scaled, factor=factor)
        )

    def _reduce_eagerly(self, grads: list[Any], sources: list[Any], subject: Subject) -> list[Any]:
        """A gradient that only some ranks have counts as zero on the others."""
        dense = [grad is not None and not is_sparse(grad) for grad in grads]
        counts = add_up_and_check(self.rule, [*dense, *map(is_sparse, grads)], subject)
        kinds = zip(grads, sources, counts, counts[len(grads) :])
        return self._reduce_present([_as_agreed(*kind) for kind in kinds], sources)

    def _reduce_in_graph(self, grads: list[Any], sources: list[Any], subject: Subject) -> list[Any]:
        """Which gradients exist was fixed by tracing, so ranks can only check that they agree."""
        sums = self.rule.op in (Average, Sum)
        tensors = [g.values if is_sparse(g) else g for g in grads if g is not None]
        check = GraphCheck(self.rule if sums else self.rule._replace(op=Sum), subject, tensors)
        present = tf.constant([grad is not None for grad in grads], tf.float64)
        status = tf.concat([check.contribute(), present], 0)
        if sums:
            *results, status = self._reduce_present([*grads, status], [*sources, status], status)
        else:
            results = self._reduce_present(grads, sources)
            call = Call(ALLREDUCE, "gradients.status", self.rule.process_set, Sum)
            (status,) = plain(call, [status])
        numbers, counts = tf.split(status, [WIDTH, len(grads)])
        agree = tf.reduce_all(tf.equal(counts, numbers[0] * present))
        if compiled.is_on():
            # XLA drops assertions and control dependencies, so the results must use the calls' 0s.
            zeros = [python_op.call(_require_agreement, tensors=[agree]), *check.conclude(numbers)]
            one = 1 + tf.add_n(zeros)[0]
            return [scaled(result, one) for result in results]
        with tf.control_dependencies([tf.debugging.Assert(agree, [_DISAGREEMENT])]):
            concluded = check.conclude(numbers)
            with tf.control_dependencies(concluded):
                return [None if result is None else tf.identity(result) for result in results]

    def _reduce_present(self, grads: list[Any], sources: list[Any], exact: Any = None) -> list[Any]:
        """One op unless `groups` says otherwise: a node costs more than fusing saves."""
        compression = self.rule.compression
        if exact is not None:
            compression = _Sparing(compression, exact)

        def reduce(number: int, bucket: list[Any]) -> list[Any]:
            call = self.rule.call(None if tf.executing_eagerly() else f"gradients.{number}")
            return reduce_mixed(call, bucket, compression, self._devices)

        return reduce_in_buckets(reduce, grads, sources, self._groups)


@python_op.register("gradients.agree")
def _require_agreement(inputs: list[Any]) -> list[int]:
    if not inputs[0].view():
        raise ValueError(_DISAGREEMENT)
    return []


class _Sparing(NamedTuple):
    """A compressor that leaves one tensor as it is."""

    compression: Any
    exact: Tensor

    def compress(self, tensor: Tensor) -> Any:
        return (tensor, self) if tensor is self.exact else self.compression.compress(tensor)

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor if ctx is self else self.compression.decompress(tensor, ctx)


def _as_agreed(grad: Any, variable: Any, dense_ranks: int, sparse_ranks: int) -> Any:
    if dense_ranks:
        return tf.zeros_like(variable) if grad is None else tf.convert_to_tensor(grad)
    if sparse_ranks and grad is None:
        no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.shape(variable))
    return grad
