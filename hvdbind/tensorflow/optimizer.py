"""DistributedOptimizer for TensorFlow, which takes TF1's optimizers and Keras's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import tensorflow as tf

from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Adasum, Average
from hvdbind.tensorflow.accumulation import Accumulator, Rounds, either
from hvdbind.tensorflow.compression import Compression
from hvdbind.tensorflow.finite import all_finite
from hvdbind.tensorflow.naming import has_program_order
from hvdbind.tensorflow.once import Once
from hvdbind.tensorflow.reducer import Reduce, Reducer
from hvdbind.tensorflow.replicas import Checker, Rates
from hvdbind.tensorflow.tracing import as_if_called_directly, needs_inputs
from hvdbind.training.finite import FiniteCheck, refuse_skipping
from hvdbind.training.hosts import ONLY_KERAS_3, host_rule
from hvdbind.training.rules import GradientRule, Options, check_passes, resolve_groups


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """Returns an optimizer that reduces its gradients over the ranks.

    `optimizer` is one of TF1 or of Keras, and `name` names a TF1 wrapper. `op` combines the
    gradients. With Average, they are divided by `gradient_predivide_factor` before the sum and
    scaled back after it. `compression` shrinks dense gradients while they travel, and
    `sparse_as_dense` makes sparse ones dense. `groups` is a number of buckets or lists of the
    parameters in each, and `num_groups` is its older form. Only the members of `process_set` train
    together. `backward_passes_per_step` passes are summed locally before each reduction, and
    `average_aggregated_gradients` divides by their number. `device_dense` and `device_sparse` place
    the ops of the Horovod engine. With `scale_local_gradients`, the gradients of local variables
    are divided by the number of ranks. `use_locking` has no effect: the wrapped optimizer makes the
    updates, with its own setting.

    `sync_hosts_every`, `outer_lr` and `outer_momentum` need an optimizer of Keras 3, and they and
    its `sync_hosts()` are those of `hvdbind.keras.DistributedOptimizer`.
    `register_local_var(variable)` on the result keeps that variable's gradient on its rank.

    The sums of `backward_passes_per_step` belong to their rank: no broadcast changes them, and an
    elastic reset begins a new round. In an elastic job a traced step follows the job's size and its
    process set's members. The replica check adds no variable to a graph, and a graph that is traced
    with the check off never checks. It covers a TF1 optimizer's learning rate unless that depends
    on a feed, and not that of Keras 2's legacy optimizers in a TF1 graph.

    Raises TypeError for something else than an optimizer, and ValueError for arguments that do not
    fit together.
    """
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, sparse_as_dense)
    options = Options(
        rule.check(), resolve_groups(num_groups, groups), (device_dense, device_sparse),
        scale_local_gradients, check_passes(backward_passes_per_step), average_aggregated_gradients,
        host_rule(rule, sync_hosts_every, outer_lr, outer_momentum),
    )  # fmt: skip
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from hvdbind.tensorflow.keras import distribute  # which imports this package

        return distribute(optimizer, options)
    if options.hosts:
        raise ValueError(ONLY_KERAS_3)
    if op == Adasum and average_aggregated_gradients:
        raise ValueError("Adasum does not support average_aggregated_gradients=True.")
    wrapper = AdasumOptimizer if op == Adasum else ReducingOptimizer
    return wrapper(optimizer, name, use_locking, options)


# Wrappers for `tf.compat.v1.train.Optimizer`.


class _Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: Options
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._reducer = Reducer(options, Checker.new())
        self._passes = options.passes
        self.process_set = options.rule.process_set
        self.__module__ = "horovod.tensorflow"

    def __repr__(self) -> str:
        """Clients look for Horovod's name here and in `__module__`, or they wrap it again."""
        return f"<{self.__module__}.DistributedOptimizer of hvdbind, around {self._optimizer!r}>"

    def _learning_rates(self) -> Rates:
        """Not one that needs a feed, which a run of the gradients alone may lack."""
        own = vars(self._optimizer)
        rate = own.get("_learning_rate", own.get("_lr"))
        if callable(rate) and tf.executing_eagerly():
            return lambda: [rate()]
        known = (isinstance(rate, Real) or tf.is_tensor(rate)) and not needs_inputs(rate)
        return lambda: [rate] * known

    def _reduction(self, values: Any = None) -> Reduce:
        reducer, rates = self._reducer, self._learning_rates()
        shared = partial(reducer.reduce_shared, rates=rates, values=values)
        return partial(reducer.reduce, shared=shared)

    def register_local_var(self, var: Any) -> None:
        """Keeps a variable's gradient on this rank."""
        self._reducer.local.add(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return as_if_called_directly(self._optimizer.compute_gradients)(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        if not (pairs := list(grads_and_vars)):
            return self._apply(pairs, global_step, name)  # which has the message for this
        if has_program_order():
            return self._step(pairs, global_step, name)
        # The wrapped optimizer lists its own op, which is part of a step and may be in a branch.
        listed = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)
        earlier = list(listed)
        step = self._step(pairs, global_step, name)
        listed[:] = [*earlier, step]
        return step

    def _step(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        raise NotImplementedError

    def _apply(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        return as_if_called_directly(self._optimizer.apply_gradients)(pairs, global_step, name)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class ReducingOptimizer(_Wrapper):
    """Reduces in `compute_gradients`, so that a program may clip what it returns."""

    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: Options
    ) -> None:
        super().__init__(optimizer, name, use_locking, options)
        self._accumulator = Accumulator(self._reducer, options)
        self._once = Once(self._reducer, doubts_sums=True)
        self._finite = FiniteCheck(options.rule.process_set)
        self._due: dict[int, Any] = {}  # whether each variable's latest sum is reduced

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        grads, variables = zip(*super().compute_gradients(*args, **kwargs))
        if self._passes == 1:
            reduced = self._reducer.reduce_early(grads, variables, self._reduction())
            return list(zip(reduced, variables))
        sums, due = self._accumulator.add(grads, variables, self._reduction())
        self._due.update(dict.fromkeys(map(id, variables), due))
        return list(zip(sums, variables))

    def _step(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        """Also reduces gradients that the program has computed in another way."""
        grads: Sequence[Any]
        grads, variables = zip(*pairs)
        if self._passes == 1:
            reduced = self._once.reduce(grads, variables, self._reduction())
            return self._apply_reduced(list(zip(reduced, variables)), global_step, name)
        find = self._due.pop if tf.executing_eagerly() else self._due.get
        due = [find(id(variable), None) for variable in variables][-1]
        if due is None:
            own = self._once.as_local(grads, variables)
            grads, due = self._accumulator.add(own, variables, self._reduction())
        # A pass that is not due must still run, though the branch that it takes needs no gradient.
        with tf.control_dependencies([grad for grad in grads if grad is not None]):
            return either(
                tf.identity(due),
                lambda: self._apply_reduced(list(zip(grads, variables)), global_step, name),
                lambda: None if global_step is None else tf.compat.v1.assign_add(global_step, 1),
            )

    def _apply_reduced(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        apply = partial(self._apply, pairs, global_step, name)
        if not (self._finite.skips and self._reducer.rule.may_be_shared()):
            return apply()
        shared = [grad for grad, variable in pairs if variable not in self._reducer.local]
        return either(all_finite(shared), apply, list)


class AdasumOptimizer(_Wrapper):
    """Takes `passes` local steps, then combines the ranks' changes to the weights."""

    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, options: Options
    ) -> None:
        super().__init__(optimizer, name, use_locking, options)
        refuse_skipping("With Adasum, TensorFlow's optimizer", "Set it to error.")
        self._rounds = Rounds(are_sums=False)

    def _step(self, pairs: list[Any], global_step: Any, name: str | None) -> Any:
        weights = [variable for grad, variable in pairs if grad is not None]
        state = self._rounds.of(weights)
        starts, local = state.values, self._reducer.local
        reduce = self._reduction([start for w, start in zip(weights, starts) if w not in local])

        def remember() -> Any:
            return [start.assign(weight) for start, weight in zip(starts, weights)]

        def combine() -> Any:
            changes = [w.read_value() - start for w, start in zip(weights, starts)]
            combined = reduce(changes, weights)
            return [w.assign(start + change) for w, start, change in zip(weights, starts, combined)]

        taken = state.begin_pass()
        with tf.control_dependencies(
            [either(tf.equal((taken - 1) % self._passes, 0), remember, list)]
        ):
            step = self._apply(pairs, global_step, name)
        with tf.control_dependencies([step]):
            return either(tf.equal(taken % self._passes, 0), combine, list)
