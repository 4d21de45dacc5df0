"""When gradients are reduced and clipped, around an optimizer's own step."""

from __future__ import annotations

import gc
import math
import weakref
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import job
from hvdbind.common.collectives import run
from hvdbind.common.compression import NoneCompressor, compressed
from hvdbind.common.process_sets import ProcessSet, global_process_set, restore_set, store_set
from hvdbind.common.validation import warn_caller
from hvdbind.contract.ops import Adasum, Average
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.finite import Sentry, is_scaled
from hvdbind.torch.gradients import Hiding, real_gradient
from hvdbind.torch.parameters import Groups, measure, parameters_of, shape_of
from hvdbind.torch.reducer import GradientReducer
from hvdbind.torch.sync_batch_norm import adopt_torch_layers
from hvdbind.torch.techniques.hosts import LocalSteps
from hvdbind.torch.techniques.plain import Closure, OwnStep, State, Technique
from hvdbind.torch.techniques.powersgd import LowRank
from hvdbind.torch.techniques.sharding import Sharding
from hvdbind.training.buckets import NamePrefix
from hvdbind.training.hosts import HostRule, within_host
from hvdbind.training.powersgd import PowerSGD
from hvdbind.training.reducer import Progress, Reducer
from hvdbind.training.rules import GradientRule, may_have_peers


class Arguments(NamedTuple):
    """What DistributedOptimizer was given. Pickles hold these fields by their names."""

    names: dict[Tensor, str]
    groups: Any
    passes: int
    needs_sparse: bool
    op: int
    predivide: float
    process_set: ProcessSet
    compression: Any
    sparse_as_dense: bool
    clip_norm: float | None
    shard_state: bool = False
    by_element: bool = False  # whether the optimizer lets a parameter be cut for that
    hosts: HostRule | None = None

    def rule(self) -> GradientRule:
        fields = self.op, self.predivide, self.process_set, self.compression, self.sparse_as_dense
        rule = GradientRule(*fields).check()
        return within_host(rule) if self.hosts else rule

    def technique(self) -> Technique:
        if self.shard_state:
            return Sharding(self.rule(), self.by_element)
        if isinstance(self.compression, PowerSGD):
            return LowRank(self.rule())
        return (
            LocalSteps(self.rule(), self.hosts, self.names)
            if self.hosts
            else Technique(self.rule())
        )


class _Skipped(Exception):
    """Ends an optimizer's step from within its closure."""

    loss: Any = None


def new_steps(arguments: Arguments) -> Steps:
    steps = _steps_for(arguments)
    steps.engage()
    return steps


def copied_steps(stored: dict[str, Any] | None = None, added: State | None = None) -> Steps:
    """For a copy or a pickle of an optimizer. A pickle of version 0.1 has `stored` nothing.

    It has no hooks and no names for its ops until it is used, so one rank may keep a copy.
    """
    if not stored:
        return Steps(None)
    arguments = Arguments(**{**stored, "process_set": restore_set(stored["process_set"])})
    adopt_torch_layers(arguments.names, arguments.rule().process_set)
    steps = _steps_for(arguments)
    steps.technique.take_added_state(added or {})
    return steps


def _steps_for(arguments: Arguments) -> Steps:
    return AdasumSteps(arguments) if arguments.op == Adasum else Steps(arguments)


class _Versions:
    """The gradients at one moment, so that a later write to one can be told."""

    @eager_only
    def __init__(self, groups: Groups) -> None:
        grads = (p.grad for p in parameters_of(groups) if p.grad is not None)
        self._known = [(weakref.ref(grad), grad._version) for grad in grads]

    def unchanged(self) -> list[Tensor]:
        grads = ((reference(), version) for reference, version in self._known)
        return [grad for grad, version in grads if grad is not None and grad._version == version]

    @eager_only
    def cover(self, groups: Groups) -> bool:
        """Whether the parameters have no other gradients than the unchanged ones."""
        grads = {id(p.grad) for p in parameters_of(groups) if p.grad is not None}
        return grads <= set(map(id, self.unchanged()))


_NO_GRADIENTS = _Versions([])
_UNKNOWN = GradientRule(Average, 1.0, global_process_set, NoneCompressor, False)


class Steps:
    """Reduces the gradients if there is anyone to reduce with, clips them, and steps."""

    def __init__(self, arguments: Arguments | None) -> None:
        self.arguments = arguments
        self.technique = arguments.technique() if arguments else Technique(_UNKNOWN)
        self.skipping = False
        self.grad_norm: Tensor | None = None
        self.on_first_use: Callable[[], None] | None = None  # called until a step has reduced
        self._is_engaged = False
        self._reducer: GradientReducer | None = None
        self._reduced_by: str | None = None  # who has reduced since the last step
        self._is_stepping = False  # whether a wrapper's step is under way around its inner one's
        self._clipped = _NO_GRADIENTS  # in this step
        self._leftovers = _NO_GRADIENTS  # the sums that a wrapper filled in during its last step

    def __reduce__(self) -> tuple[Any, ...]:
        if self.arguments is None:
            return copied_steps, ()
        self.technique.check_whole("be copied or pickled")
        stored = {**self.arguments._asdict(), "process_set": store_set(self.arguments.process_set)}
        return copied_steps, (stored, self.technique.added_state())

    def engage(self) -> None:
        """Begins to follow the backward passes."""
        if (given := self.arguments) and given.rule().may_be_shared():
            self._reducer = GradientReducer(
                given.names, given.groups, self.technique, given.passes, given.needs_sparse
            )
        self._is_engaged = True

    @eager_only
    def _engaged(self, keeps_gradients: bool = True) -> GradientReducer | None:
        """The reducer, which a copy makes when it is first used in a job."""
        if not self._is_engaged and self.arguments and job.running:
            self.engage()
            if keeps_gradients and any(real_gradient(p) is not None for p in self.arguments.names):
                self.assume_a_pass()
        return self._reducer

    @property
    def pending(self) -> bool:
        """Whether a backward pass has left gradients that are not reduced."""
        return bool(self._reducer and self._reducer.pending)

    @property
    def is_under_way(self) -> bool:
        """Whether there are gradients, reduced or not, that no step has used."""
        return self.pending or self._reduced_by is not None

    @property
    def awaits_its_step(self) -> bool:
        """Whether its only pass has run, so that another would be an error."""
        reducer = self._reducer
        if not (reducer and reducer.passes == 1 and reducer.pending and self._reduced_by is None):
            return False
        if reducer.has_company():
            gc.collect()  # since an optimizer that was dropped is no company
        return not reducer.has_company()

    def check_whole(self, action: str) -> None:
        """For code outside the step that needs all of the optimizer's state."""
        if not self._is_stepping:
            self.technique.check_whole(action)

    def set_passes(self, passes: int) -> None:
        self.arguments = self.arguments and self.arguments._replace(passes=passes)
        if self._reducer:
            self._reducer.passes = passes

    def assume_a_pass(self) -> None:
        """Takes the gradients that are there for those of a backward pass."""
        if reducer := self._engaged():
            reducer.missed_a_pass = True

    def start_over(self) -> None:
        """Forgets the step that is under way, without communicating."""
        self._reduced_by = None
        if self._reducer:
            self._reducer.start_over()

    @eager_only
    def synchronize(self, groups: Groups, by: str = "program") -> None:
        self._reduce(groups, by)
        self.technique.complete_gradients()

    def _reduce(self, groups: Groups, by: str) -> None:
        if reducer := self._engaged():
            reducer.finish_round(groups, discarding=False)
            self._reduced_by = by

    @eager_only
    def reduce_pending(self, groups: Groups) -> None:
        """For code that reads the gradients ahead of the step, which then does not reduce again."""
        if self._engaged() and self.pending:
            self.synchronize(groups, by="hvdbind")

    @eager_only
    def before_scaled_step(self, groups: Groups, is_fused: bool) -> None:
        """A GradScaler must judge reduced gradients. If it skips the step, they had no norm."""
        self.reduce_pending(groups)
        self.technique.before_scaled_step(groups, is_fused)
        if self.arguments and self.arguments.clip_norm:
            self.grad_norm = torch.tensor(math.inf, device="cpu")

    @eager_only
    def before_zero_grad(self, groups: Groups) -> None:
        if not (reducer := self._engaged(keeps_gradients=False)):
            return
        if self.on_first_use:
            self.on_first_use()
        self._reduced_by = None
        if reducer.pending:
            reducer.finish_round(groups, discarding=True)

    def step(self, own: OwnStep) -> Any:
        if self.arguments is None and job.running and may_have_peers():
            raise ValueError(
                "This optimizer was pickled by hvdbind 0.1, which did not store how it reduces its "
                "gradients. Pass it to hvd.DistributedOptimizer again, with the same arguments."
            )
        if self._is_stepping:
            return self._inner_step(own)
        self._is_stepping = True
        try:
            self.technique.begin_step(own.groups)
            loss = self._outer_step(own)
            self.technique.end_step(own.groups)
            return loss
        finally:
            self._is_stepping, self._reduced_by, self._clipped = False, None, _NO_GRADIENTS

    def _outer_step(self, own: OwnStep) -> Any:
        def evaluate() -> Any:
            assert own.closure
            loss = own.closure()
            self._settle(own.groups)
            return loss if self.skipping else self._reduce_loss(loss)

        # Some optimizers use the gradients that they find as well as the closure's.
        if self._engaged() and (own.closure is None or (self.pending and not self.skipping)):
            self._settle(own.groups)
        return self._run(own, own.closure and evaluate)

    def _inner_step(self, own: OwnStep) -> Any:
        """The wrapper may have run a pass since, or only now filled in its master gradients."""
        reducer = None if self.skipping else self._reducer
        is_filled_late = reducer and reducer.may_be_early and own.closure is None
        if is_filled_late:
            self.assume_a_pass()
        if reducer:
            self.reduce_pending(own.groups)
        loss = self._run(own, own.closure)
        if is_filled_late and self.arguments and self.arguments.op != Average:
            self._leftovers = _Versions(own.groups)
        return loss

    def _run(self, own: OwnStep, closure: Closure | None) -> Any:
        """Runs the step on clipped gradients, with placeholders out of its sight."""
        hiding, skipped, is_first = Hiding(), _Skipped() if closure else None, True

        def evaluate() -> Any:
            nonlocal is_first
            assert closure and skipped
            hiding.restore()
            skipped.loss = closure()
            hiding.hide(own.groups)
            self._clip(own)
            if self.skips_step(own, can_skip=is_first):  # a line search has moved the weights since
                raise skipped
            is_first = False
            return skipped.loss

        hiding.hide(own.groups)
        try:
            if closure is None:
                self._clip(own)
                if self.skips_step(own):
                    return None
            return self.technique.step(own, closure and evaluate)
        except _Skipped as ending:
            if ending is not skipped:  # it is a wrapper's
                raise
            return ending.with_traceback(None).loss
        finally:
            hiding.restore()

    @eager_only
    def skips_step(self, own: OwnStep, can_skip: bool = True) -> bool:
        """Acts on gradients that are not finite, just before they would move the weights."""
        sentry = self._sentry()
        if sentry and sentry.has_finding:
            self.technique.complete_gradients()
        return bool(sentry and sentry.skips_step(lambda: _is_scaled(own), can_skip))

    def _sentry(self) -> Sentry | None:
        return self._reducer.sentry if self._reducer else None

    @eager_only
    def _clip(self, own: OwnStep) -> None:
        """Within a wrapper's step, only gradients that have changed since that clipped them."""
        limit = self.arguments and self.arguments.clip_norm
        if limit and (self._clipped is _NO_GRADIENTS or not self._clipped.cover(own.groups)):
            # A GradScaler leaves its scale for a fused optimizer to divide by.
            self.grad_norm = self.technique.clip(
                own.groups, limit, own.attributes.get("grad_scale")
            )
            self._clipped = _Versions(own.groups)

    @eager_only
    def _settle(self, groups: Groups) -> None:
        if not self._reducer:
            return
        if self.on_first_use:
            self.on_first_use()
            self.on_first_use = None
        pending = self._reducer.pending
        if self.skipping and pending:
            raise AssertionError(
                "step() ran inside skip_synchronize() on gradients that have not been reduced. "
                "Call optimizer.synchronize() after backward()."
            )
        if self.skipping or (self._reduced_by == "hvdbind" and not pending):
            return
        if self._reduced_by == "program" and not pending:
            warn_caller(
                "optimizer.step() called without optimizer.skip_synchronize() context after "
                "optimizer.synchronize(). The gradients are reduced a second time; to avoid that, "
                "step inside `with optimizer.skip_synchronize():`."
            )
        # They would pass for gradients that the program has set, and be summed in vain.
        for grad in self._leftovers.unchanged():
            grad.zero_()
        self._leftovers = _NO_GRADIENTS
        self._reduce(groups, by="hvdbind")

    @eager_only
    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank."""
        reducer = self._reducer
        if not (reducer and reducer.rule.is_shared() and isinstance(loss, (Tensor, float))):
            return loss
        call = reducer.rule.loss_call(reducer.name("loss"))
        if isinstance(loss, Tensor):
            return run(TORCH, call, [loss])[0]
        return run(TORCH, call, [torch.tensor(loss, dtype=torch.float64)])[0].item()


def _is_scaled(own: OwnStep) -> bool:
    return is_scaled({**own.attributes, **own.keywords})


class AdasumSteps(Steps):
    """Steps on local gradients, then combines the ranks' changes to the weights."""

    _ranks: Reducer | None = None
    _owes_status = False  # in this step

    def engage(self) -> None:
        if (arguments := self.arguments) and (rule := arguments.rule()).may_be_shared():
            self._ranks, self._names = Reducer(rule, TORCH), dict(arguments.names)
            self._prefix = NamePrefix([(name, shape_of(p)) for p, name in self._names.items()])
            self._used, self._own_sentry = _NO_GRADIENTS, Sentry(self._ranks, self._names)
        self._is_engaged = True

    @property
    def pending(self) -> bool:
        """Its gradients stay local, so any of them may belong to a step that is under way."""
        return bool(self._ranks)

    @property
    def is_under_way(self) -> bool:
        return bool(self._ranks) and not self._used.cover([{"params": self._names}])

    def _outer_step(self, own: OwnStep) -> Any:
        self._engaged()
        if not (self._ranks and (rule := self._ranks.rule).is_shared()):
            return self._run(own, own.closure)
        for parameter in parameters_of(own.groups):
            self._names.setdefault(parameter, f"noname.{len(self._names)}")
        self._owes_status = True
        trained = [parameter.detach() for parameter in self._names if parameter.requires_grad]
        starts = [parameter.clone() for parameter in trained]
        loss = self._run(own, own.closure)
        self._used = _Versions(own.groups)
        call = rule.call(f"changes.{self._prefix.use()}")
        changes = [parameter - start for parameter, start in zip(trained, starts)]
        changes = compressed(rule.compression, lambda c: run(TORCH, call, c), changes)
        for parameter, start, change in zip(trained, starts, changes):
            torch.add(start, change, out=parameter)
        return loss

    @eager_only
    def _sentry(self) -> Sentry | None:
        """Exchanges the status once a step has its gradients. The learning rates may differ."""
        if not (self._ranks and self._owes_status):
            return None
        self._owes_status, name = False, f"check.{self._prefix.use()}"
        progress = Progress(not_finite=self._own_sentry.look([], list(self._names)))
        status = self._ranks.exchange(name, (), partial(measure, self._names), progress)
        self._ranks.conclude(name, status.replicas)
        self._own_sentry.conclude(name, status.progress.not_finite, are_new=True)
        return self._own_sentry
