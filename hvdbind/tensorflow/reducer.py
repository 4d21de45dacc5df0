"""Reduces a list of gradients, for the tape and for every kind of optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.common.collectives import Call
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.tensorflow import compiled, python_op
from hvdbind.tensorflow.finite import GraphWatch, eager_suspects
from hvdbind.tensorflow.gradients import plain
from hvdbind.tensorflow.graph import follows_membership
from hvdbind.tensorflow.origins import Origin, are_reduced, history_of, mark, variables_among
from hvdbind.tensorflow.place_ops import current_size, is_member
from hvdbind.tensorflow.reductions import Devices, is_sparse, reduce_mixed, scaled
from hvdbind.tensorflow.replicas import Checker, GraphCheck, Rates, Subject, agree_eagerly
from hvdbind.tensorflow.sync_batch_norm import refuse_local_statistics
from hvdbind.training.buckets import reduce_in_buckets
from hvdbind.training.reducer import ABSENT, DENSE, can_carry_status, sparse_form
from hvdbind.training.replicas import WIDTH
from hvdbind.training.rules import LocalVariables, Options

_DISAGREEMENT = "The ranks differ in which gradients are None. Make those zeros on every rank."

Reduce = Callable[[list[Any], list[Any]], list[Any]]
"""Takes gradients and their variables, and returns as many gradients."""


def reduce_if(
    condition: Tensor,
    then: Callable[[], list[Any]],
    otherwise: Callable[[], list[Any]],
    grads: Sequence[Any],
) -> list[Any]:
    """A `tf.cond` between two lists that are None where `grads` is."""
    if tf.executing_eagerly():
        return then() if condition else otherwise()

    def present(values: Sequence[Any]) -> list[Any]:
        return [value for value in values if value is not None]

    if not present(grads):
        return list(grads)
    chosen = tf.cond(condition, lambda: present(then()), lambda: present(otherwise()))
    results = iter(tf.nest.flatten(chosen))
    return [None if grad is None else next(results) for grad in grads]


class Reducer:
    def __init__(self, options: Options, checker: Checker) -> None:
        self.rule = options.rule
        self.local = LocalVariables(options)
        self.checker = checker
        self._groups = options.groups
        self._devices = Devices(*options.devices)

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any], shared: Reduce) -> list[Any]:
        """Scales the local variables' gradients, and passes the rest to `shared`.

        That ends in `reduce_shared`, by way of a method that a client of Horovod may replace.
        """
        results = self.densified(grads)
        if local := [index for index, variable in enumerate(variables) if variable in self.local]:
            own = [results[i] for i in local], [variables[i] for i in local]
            for index, result in zip(local, self.among_members(self._scale_local, *own)):
                results[index] = result
        results = self.local.reduce_others(shared, results, variables, lambda grad: grad)
        if self.rule.may_be_shared():
            mark(results, Origin.REDUCED)
        return results

    def reduce_early(
        self, grads: Sequence[Any], sources: Sequence[Any], reduce: Reduce
    ) -> list[Any]:
        """For gradients that go back to the program, which may give them to an optimizer."""
        if are_reduced(grads):
            return list(grads)
        results = reduce(list(grads), list(sources))
        if self.rule.may_be_shared():
            for variable in variables_among(sources):
                history_of(variable).note_reduced(variable in self.local)
        return results

    def reduce_shared(
        self,
        grads: Sequence[Any],
        sources: Sequence[Any] | None,
        rates: Rates = tuple,
        values: Sequence[Any] | None = None,
    ) -> list[Any]:
        """`rates` and `values`, which default to the variables, are what replicas must share."""
        listed = list(grads if sources is None else sources)
        reduce = partial(self._reduce_and_check, rates=rates, values=values or listed)
        results = self.among_members(reduce, self.densified(grads), listed)
        if self.rule.may_be_shared():
            mark(results, Origin.REDUCED)
        return results

    def among_members(self, change: Reduce, grads: list[Any], sources: list[Any]) -> list[Any]:
        """A rank that has nobody to reduce with keeps its gradients as they are."""
        process_set = self.rule.process_set
        if follows_membership(process_set):
            dense = self.densified(grads)
            changed = partial(change, dense, sources)
            return reduce_if(is_member(process_set), changed, lambda: dense, dense)
        return change(grads, sources) if self.rule.is_shared() else grads

    def densified(self, grads: Sequence[Any]) -> list[Any]:
        wanted = self.rule.sparse_as_dense
        return [tf.convert_to_tensor(g) if wanted and is_sparse(g) else g for g in grads]

    def _scale_local(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        factor = self.local.factor(current_size)
        return [scaled(grad, factor) for grad in grads]

    def _reduce_and_check(
        self, grads: list[Any], sources: list[Any], rates: Rates, values: Sequence[Any]
    ) -> list[Any]:
        refuse_local_statistics(sources)
        eagerly = tf.executing_eagerly()
        # In eager code, ranks may differ in which gradients they have.
        checked = [
            index
            for index, source in enumerate(sources)
            if hasattr(source, "assign") and (eagerly or grads[index] is not None)
        ]
        subject = Subject(
            self.checker, [sources[i] for i in checked], [values[i] for i in checked], rates
        )
        return (self._reduce_eagerly if eagerly else self._reduce_in_graph)(grads, sources, subject)

    def _reduce_eagerly(self, grads: list[Any], sources: list[Any], subject: Subject) -> list[Any]:
        """A gradient that only some ranks have counts as zero on the others."""
        look = partial(eager_suspects, grads, sources, self.rule.compression)
        forms = agree_eagerly(self.rule, list(map(_form_of, grads)), subject, look)
        return self._reduce_present(list(map(_as_agreed, grads, sources, forms)), sources)

    def _reduce_in_graph(self, grads: list[Any], sources: list[Any], subject: Subject) -> list[Any]:
        """Which gradients exist was fixed by tracing, so ranks can only check that they agree."""
        sums = can_carry_status(self.rule)
        tensors = [g.values if is_sparse(g) else g for g in grads if g is not None]
        check = GraphCheck(self.rule if sums else self.rule._replace(op=Sum), subject, tensors)
        present = tf.constant([grad is not None for grad in grads], tf.float64)
        watch = GraphWatch(self.rule, grads, sources)
        status = tf.concat([check.contribute(), watch.contribute(), present], 0)
        if sums:
            *results, status = self._reduce_present([*grads, status], [*sources, status], status)
        else:
            results = self._reduce_present(grads, sources)
            call = Call(ALLREDUCE, "gradients.status", self.rule.process_set, Sum)
            (status,) = plain(call, [status])
        numbers, not_finite, counts = tf.split(status, [WIDTH, 1, len(grads)])
        agree = tf.reduce_all(tf.equal(counts, numbers[0] * present))
        if compiled.is_on():
            # XLA drops assertions and control dependencies, so the results must use the calls' 0s.
            zeros = [python_op.call(_require_agreement, tensors=[agree]), *check.conclude(numbers)]
            zeros += watch.conclude(not_finite)
            one = 1 + tf.add_n(zeros)[0]
            return [scaled(result, one) for result in results]
        with tf.control_dependencies([tf.debugging.Assert(agree, [_DISAGREEMENT])]):
            concluded = [*check.conclude(numbers), *watch.conclude(not_finite)]
            with tf.control_dependencies(concluded):
                return [None if result is None else tf.identity(result) for result in results]

    def _reduce_present(self, grads: list[Any], sources: list[Any], exact: Any = None) -> list[Any]:
        """One op unless `groups` says otherwise: a node costs more than fusing saves."""
        compression = self.rule.compression
        if exact is not None:
            compression = _Sparing(compression, exact)

        def reduce(number: int, bucket: list[Any]) -> list[Any]:
            call = self.rule.call(None)
            if not tf.executing_eagerly():
                call = call._replace(name=f"gradients.{number}", hints={"gradients": True})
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


def _form_of(grad: Any) -> int:
    return ABSENT if grad is None else sparse_form() if is_sparse(grad) else DENSE


def _as_agreed(grad: Any, variable: Any, form: int) -> Any:
    if form == DENSE:
        return tf.zeros_like(variable) if grad is None else tf.convert_to_tensor(grad)
    if form != ABSENT and grad is None:
        no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.shape(variable))
    return grad
