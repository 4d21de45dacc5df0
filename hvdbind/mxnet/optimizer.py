"""DistributedOptimizer for Module, and DistributedTrainer for Gluon."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Callable
from weakref import WeakKeyDictionary

import mxnet as mx
import numpy as np

from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import Average, Sum
from hvdbind.mxnet.adapter import MXNET
from hvdbind.mxnet.compression import Compression
from hvdbind.mxnet.dispatch import enqueue
from hvdbind.mxnet.finite import Sentry
from hvdbind.training.buckets import natural_order, partition
from hvdbind.training.finite import ERROR, SKIP, Suspects
from hvdbind.training.reducer import Reducer, carried_totals
from hvdbind.training.replicas import WIDTH, Replica, checksum
from hvdbind.training.rules import GradientRule, resolve_groups

_NOT_PICKLED = ("_check", "_weights", "_grads")


def _reduce(
    rule: GradientRule, grads: Sequence[Tensor], name: str, priority: int, status: Tensor = None
) -> None:
    """`status` has the replica check's numbers, which are never compressed."""
    if status is not None:
        take_turn(name, status)
    pairs = [rule.compression.compress(grad) for grad in grads]
    call = rule.call(name)._replace(hints={"priority": priority, "gradients": True})
    enqueue(call, [tensor for tensor, _ in pairs] + [status] * (status is not None), in_place=True)
    for grad, (tensor, context) in zip(grads, pairs):
        if (result := rule.compression.decompress(tensor, context)) is not grad:
            result.copyto(grad)


def _nbytes(array: Tensor) -> int:
    return int(array.size * np.dtype(array.dtype).itemsize)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient before `optimizer` takes it. All else is `optimizer`'s own.

    Gradients are divided by `gradient_predivide_factor` before the sum and scaled back after it.
    `num_groups` is the number of ops that they are fused into, and only the members of
    `process_set` train together.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(
                f"Expected an MXNet optimizer, not {optimizer!r}. See mx.optimizer.create."
            )
        rule = GradientRule(
            Average, gradient_predivide_factor, process_set, Compression.none, False
        )
        groups = resolve_groups(0, num_groups)
        self.__setstate__({"_optimizer": optimizer, "_rule": rule.check(), "_groups": groups})

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # while being unpickled
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)
        if name == "param_dict":  # the only sign that one of Gluon's own trainers has taken it
            for trainer in {parameter._trainer for parameter in value.values()}:
                is_plain = not isinstance(trainer, DistributedTrainer)
                if is_plain and getattr(trainer, "_optimizer", None) is self:
                    trainer._update = partial(_update_alike, trainer, self)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _check=Check(state["_rule"]), _weights={}, _grads={})

    @property
    def learning_rate(self) -> Any:
        return self._optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict[Any, float]) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict[Any, float]) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)

    def create_state(self, index: Any, weight: Tensor) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Tensor) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        if not self._check.skips_step:
            self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        if not self._check.skips_step:
            self._optimizer.update_multi_precision(index, weight, grad, state)

    def _average(self, index: Any, weight: Any, grad: Any) -> None:
        """MXNet passes one gradient, or several at a time as lists.

        It does not say where a step begins, so the checks go with the first weight seen. They cover
        the gradients that are still to come, as those are in the same arrays in every step.
        """
        if not self._rule.is_shared():
            return
        if not isinstance(index, (list, tuple)):
            index, weight, grad = [index], [weight], [grad]
        self._weights.update(zip(index, weight))
        new = {key: each for key, each in zip(index, grad) if self._grads.get(key) is not each}
        status = None
        if next(iter(self._weights)) in index:
            if new:
                self._grads.clear()
            self._grads.update(new and zip(index, grad))
            weights, grads = partial(self._named, self._weights), self._named(self._grads)
            status = self._check.contribute(weights, grads, self._optimizer)
        elif new:
            self._grads.update(new)
            self._check.look_late(self._named(new))
        buckets = partition(list(zip(index, grad)), self._groups, lambda pair: _nbytes(pair[1]))
        for number, bucket in enumerate(buckets):
            indices, arrays = zip(*bucket)
            name = f"gradients.{indices[0]}-{indices[-1]}"
            _reduce(self._rule, arrays, name, -number, None if number else status)
        if status is not None:
            self._check.conclude(status)

    def _named(self, arrays: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        names = {index: parameter.name for index, parameter in self.param_dict.items()}
        names.update(self.idx2name)
        return {names.get(index, str(index)): array for index, array in arrays.items()}


def _update_alike(trainer: Any, wrapper: Any, ignore_stale_grad: bool = False) -> None:
    """The update of a plain Trainer that was given a DistributedOptimizer."""
    if not isinstance(trainer._optimizer, DistributedOptimizer):  # `load_states` has replaced it
        vars(wrapper)["_optimizer"], trainer._optimizer = trainer._optimizer, wrapper
        for updater in trainer._updaters:
            updater.optimizer = wrapper
    rule = trainer._optimizer._rule
    if ignore_stale_grad and rule.is_shared():
        parameters = trained(trainer._params)
        users = rule.add_up(MXNET, "users", are_used(parameters))
        clear_stale(parameters)
        mark_used(parameters, users)
    type(trainer)._update(trainer, ignore_stale_grad)


class DistributedTrainer(mx.gluon.Trainer):
    """A Trainer for one device that steps on the average gradient.

    Give `step` this rank's batch size. As with Horovod on CPUs, `allreduce_grads` leaves sums, and
    the update divides. `update` checks the replicas even if `allreduce_grads` was skipped.

    With `ignore_stale_grad=True`, a gradient that is stale on some ranks counts as zero there.
    Every rank updates the parameters that any rank has used, and one that none has used stays as it
    is. That also holds for Gluon's own trainer with a `DistributedOptimizer`, if every rank passes
    the flag in the same steps, but not if you reduce the gradients by hand.

    `params`, `optimizer` and `optimizer_params` are those of Gluon's Trainer. `compression` shrinks
    gradients while they travel, and `prefix` goes before the names of the ops. The other arguments
    are those of `DistributedOptimizer`.
    """

    _first_share: float | None = None  # the factor in `_scale`, which older pickles do not say
    _status: Tensor = None  # of the last reduction, if this rank had left a parameter unused

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        rule = GradientRule(Average, gradient_predivide_factor, process_set, compression, False)
        self._rule = rule.check()._replace(op=Sum)
        self._groups = resolve_groups(0, num_groups)
        self._prefix = prefix or ""
        self._check = Check(self._rule)
        self._has_reduced = False
        if isinstance(optimizer, DistributedOptimizer):
            if optimizer._rule.identity() not in (None, rule.identity()):
                raise ValueError(
                    "DistributedTrainer reduces by itself, and would ignore its optimizer's "
                    "process set. Give process_set and a plain optimizer to the trainer."
                )
            warnings.warn(
                "DistributedTrainer reduces by itself, and has unwrapped its optimizer.",
                stacklevel=2,
            )
            optimizer = optimizer._optimizer
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        if len(self._contexts or ()) > 1:
            raise ValueError("DistributedTrainer takes one device. Start a rank for each.")
        self._first_share = self._share()
        self._scale *= self._first_share

    def _share(self) -> float:
        """What turns a reduced gradient into the average."""
        rule = self._rule
        return rule.predivide / (rule.process_set.size() or 1) if rule.is_shared() else 1

    def _check_and_rescale_grad(self, scale: float) -> None:
        """A trainer that was pickled may go on in a job of another size."""
        change = self._share() / self._first_share if self._first_share else 1
        super()._check_and_rescale_grad(scale * change)

    def _allreduce_grads(self) -> None:
        self._has_reduced = True
        if not self._rule.is_shared():
            return
        parameters = trained(self._params)
        grads, used = [p.list_grad()[0] for p in parameters], are_used(parameters)
        buckets = partition(grads, self._groups, _nbytes)
        kept = [] if any(used) else [grad.copy() for grad in grads]
        if not all(used):
            clear_stale(parameters)
        named = {parameter.name: grad for parameter, grad in zip(parameters, grads)}
        status = self._reduce_and_check(buckets, "gradients", named, used)
        self._status = None if all(used) else status
        if kept and not any(self._users()):  # no backward pass: the program has set them by hand
            for copy, grad in zip(kept, grads):
                copy.copyto(grad)
            self._reduce_and_check(buckets, "gradients", named, used)

    def _users(self) -> list[float]:
        """Above 0 for each parameter that some rank has used. Waits for the reduction."""
        return [] if self._status is None else list(self._status.asnumpy()[WIDTH + 1 :])

    def _update(self, ignore_stale_grad: bool = False) -> None:
        """A program that skips `allreduce_grads` may have reduced by hand, or not at all."""
        self._check.skips_step &= self._has_reduced
        if not self._has_reduced and self._check.is_on and self._rule.is_shared():
            self._reduce_and_check([[]], "replicas", {})
        if ignore_stale_grad:
            mark_used(trained(self._params), self._users())
        self._has_reduced, self._status = False, None
        if not self._check.skips_step:
            super()._update(ignore_stale_grad)

    def _reduce_and_check(
        self, buckets: list[Sequence[Tensor]], name: str, grads: Mapping[str, Tensor],
        used: Sequence[bool] = (),
    ) -> Tensor:  # fmt: skip
        def weights() -> dict[str, Tensor]:
            return {p.name: p.list_data()[0] for p in trained(self._params)}

        status = self._check.contribute(weights, grads, self._optimizer, used)
        for number, bucket in enumerate(buckets or [[]]):
            carried = None if number else status
            _reduce(self._rule, bucket, f"{self._prefix}{name}.{number}", -number, carried)
        self._check.conclude(status)
        return status


# The checks for MXNet. Their rules are in training/replicas.py and training/finite.py.
#
# Reading a sum waits for the backward pass. So a step leaves its sum for the next one to read,
# unless it has read the weights or must not run on gradients that are not finite.

_latest: WeakKeyDictionary[job.Job, dict[str, Tensor]] = WeakKeyDictionary()  # by their ops' names


def take_turn(name: str, status: Tensor) -> None:
    """Waits for the last status that went under that name, since Horovod refuses one in flight.

    MXNet itself orders the ops on a gradient. But every step has a new status, and the one before
    it may be another trainer's.
    """
    latest = _latest.setdefault(job.current(), {})
    previous, latest[name] = latest.get(name), status
    if previous is not None:
        previous.wait_to_read()


class Check:
    """A step reduces the array from `contribute` with its gradients, and then calls `conclude`."""

    def __init__(self, rule: GradientRule) -> None:
        self.is_on = settings.check_replicas() != "off"
        self._rule = rule
        self._reducer = Reducer(rule, MXNET)
        self._unread: Tensor = None
        self._job: job.Job | None = None
        self._epoch = 0
        self._measured = False
        self.skips_step = False
        self._sentry = Sentry(rule.compression)
        self._suspects: list[str] = []  # of the step that is unread
        self._late_looks: list[list[str]] = []
        self._overlooked: list[str] = []  # in the step before that

    def __reduce__(self) -> tuple[Any, ...]:
        return Check, (self._rule,)

    def contribute(
        self, weights: Callable[[], Mapping[str, Tensor]], grads: Mapping[str, Tensor],
        optimizer: Any, extra: Sequence[int] = (),
    ) -> Tensor:  # fmt: skip
        """The array ends with `extra`, which are numbers that the caller wants summed."""

        def measure() -> Replica:
            parameters = [
                checksum(name, array.asnumpy())._replace(read=array.asnumpy)
                for name, array in weights().items()
            ]
            return Replica(parameters, [optimizer.learning_rate])

        self._read()
        check = self._reducer.check
        self._measured, self.skips_step = check.is_due(), False
        if self._late_looks:
            mx.nd.waitall()
        self._overlooked = [name for look in self._late_looks for name in look]
        numbers = [*check.contribute(measure), bool(self._overlooked), *extra]
        status, self._late_looks = MXNET.from_numpy(np.array(numbers, np.float64)), []
        wanted = grads and self._reducer.finite.is_on
        self._suspects = self._sentry.look(grads, status, WIDTH) if wanted else []
        return status

    def look_late(self, grads: Mapping[str, Tensor]) -> None:
        """For gradients that come after this step's status, and so count in the next one."""
        if self._reducer.finite.is_on:
            self._late_looks.append(self._sentry.look(grads))

    def conclude(self, reduced: Tensor) -> None:
        self._unread, self._job, self._epoch = reduced, job.current(), job.current().epoch
        if self._measured or self._reducer.finite.mode in (ERROR, SKIP):
            self._read()

    def _read(self) -> None:
        reduced, self._unread = self._unread, None
        if reduced is None or self._job is not job.current():
            return
        *totals, not_finite = carried_totals(self._rule, reduced.asnumpy()[: WIDTH + 1].tolist())
        if self._epoch != job.current().epoch and totals[0] != self._rule.process_set.size():
            self._reducer = Reducer(self._rule, MXNET)  # the ranks that it missed are back
        else:
            self._reducer.conclude(None, totals)
            if not_finite:
                late = self._overlooked
                own = Suspects(late, 1) if late else Suspects(self._suspects)
                self.skips_step = self._reducer.finite.conclude(own, self._reducer.adder(None))


# Parameters that only some ranks have used in a step, which Gluon's `ignore_stale_grad` allows.
#
# Gluon skips a parameter whose gradient is stale. Here a stale gradient counts as zero, and every
# rank updates the parameters that any rank has used.


def trained(parameters: Iterable[Any]) -> list[Any]:
    """In an order that is the same on all ranks."""
    chosen = [parameter for parameter in parameters if parameter.grad_req != "null"]
    return sorted(chosen, key=lambda parameter: natural_order(parameter.name))


def are_used(parameters: Sequence[Any]) -> list[bool]:
    """Whether a backward pass of this rank has reached each since its last update."""
    return [any(data._fresh_grad for data in parameter.list_data()) for parameter in parameters]


def clear_stale(parameters: Sequence[Any]) -> None:
    for parameter in parameters:
        for data, grad in zip(parameter.list_data(), parameter.list_grad()):
            if not data._fresh_grad:
                grad[...] = 0


def mark_used(parameters: Sequence[Any], users: Sequence[float]) -> None:
    for parameter, count in zip(parameters, users):
        for data in parameter.list_data() if count else ():
            data._fresh_grad = True
