"""When gradients are reduced around an optimizer's own step."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import job
from hvdbind.common.collectives import run
from hvdbind.common.compression import compressed
from hvdbind.common.process_sets import ProcessSet, restore_set, store_set
from hvdbind.common.validation import warn_caller
from hvdbind.contract.ops import Adasum, Average
from hvdbind.torch import replica
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.buckets import parameters_of, shape_of
from hvdbind.torch.dynamo import eager_only
from hvdbind.torch.placeholders import Hiding, real_gradient
from hvdbind.torch.reducer import GradientReducer, Groups
from hvdbind.torch.sync_batch_norm import adopt_torch_layers
from hvdbind.training.naming import NamePrefix
from hvdbind.training.replicas import ReplicaCheck
from hvdbind.training.rules import GradientRule, may_have_peers

Closure = Callable[[], Any]
Step = Callable[[Any], Any]  # the optimizer's own step, given a closure or None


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

    def rule(self) -> GradientRule:
        fields = self.op, self.predivide, self.process_set, self.compression, self.sparse_as_dense
        return GradientRule(*fields).check()


def choose_steps(arguments: Arguments) -> LocalSteps:
    if not arguments.rule().may_be_shared():
        return LocalSteps(arguments)
    return AdasumSteps(arguments) if arguments.op == Adasum else ReducingSteps(arguments)


@eager_only
def _versions(groups: Groups) -> list[tuple[weakref.ref[Tensor], int]]:
    """The gradients that a step has used, so that a later write to one can be told."""
    grads = (p.grad for p in parameters_of(groups) if p.grad is not None)
    return [(weakref.ref(grad), grad._version) for grad in grads]


class LocalSteps:
    """For a rank with nobody to reduce with, and the interface of those below."""

    def __init__(self, arguments: Arguments | None) -> None:
        self.arguments = arguments
        self.skipping = False
        self.is_stepping = False  # whether a wrapper's step is under way around its inner one's
        self.on_first_use: Callable[[], None] | None = None  # called until a step has reduced

    def __reduce__(self) -> tuple[Any, ...]:
        if self.arguments is None:
            return CopiedSteps, ()
        ranks = store_set(self.arguments.process_set)
        return CopiedSteps, ({**self.arguments._asdict(), "process_set": ranks},)

    @property
    def pending(self) -> bool:
        """Whether a backward pass has left gradients that are not reduced."""
        return False

    @property
    def is_under_way(self) -> bool:
        """Whether there are gradients, reduced or not, that no step has used."""
        return False

    @property
    def awaits_its_step(self) -> bool:
        """Whether its only pass has run, so that another would be an error."""
        return False

    def set_passes(self, passes: int) -> None:
        self.arguments = self.arguments and self.arguments._replace(passes=passes)

    def assume_a_pass(self) -> None:
        """Takes the gradients that are there for those of a backward pass."""

    def start_over(self) -> None:
        """Forgets the step that is under way, without communicating."""

    def synchronize(self, groups: Groups) -> None: ...

    def reduce_pending(self, groups: Groups) -> None:
        """For code that reads the gradients ahead of the step, which then does not reduce again."""

    def before_zero_grad(self, groups: Groups) -> None: ...

    def inner_step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        """Runs the step of an optimizer within that of its wrapper."""
        return step(closure)

    def step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        """Runs the step with placeholder gradients out of its sight."""
        hiding = Hiding()

        def evaluate() -> Any:
            assert closure
            hiding.restore()
            loss = closure()
            hiding.hide(groups)
            return loss

        hiding.hide(groups)
        try:
            return step(closure and evaluate)
        finally:
            hiding.restore()


class CopiedSteps(LocalSteps):
    """For a copy or a pickle of an optimizer, which begins to reduce when it is first used.

    Until then it has no hooks and no names for its ops, so one rank may keep a copy by itself.
    """

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        """A pickle of version 0.1 has not `stored` the arguments."""
        arguments = None
        if stored:
            process_set = restore_set(stored["process_set"])
            arguments = Arguments(**{**stored, "process_set": process_set})
            adopt_torch_layers(arguments.names, process_set)
        super().__init__(arguments)
        self._chosen: LocalSteps | None = None

    @eager_only
    def _steps(self, keeps_gradients: bool = True) -> LocalSteps:
        if self._chosen is None and self.arguments and job.running:
            self._chosen = choose_steps(self.arguments)
            has_gradients = any(real_gradient(p) is not None for p in self.arguments.names)
            if keeps_gradients and has_gradients:
                self._chosen.assume_a_pass()
        steps = self._chosen or LocalSteps(None)
        steps.skipping = self.skipping
        return steps

    @property
    def pending(self) -> bool:
        return bool(self._chosen and self._chosen.pending)

    @property
    def is_under_way(self) -> bool:
        return bool(self._chosen and self._chosen.is_under_way)

    @property
    def awaits_its_step(self) -> bool:
        return bool(self._chosen and self._chosen.awaits_its_step)

    def set_passes(self, passes: int) -> None:
        super().set_passes(passes)
        if self._chosen:
            self._chosen.set_passes(passes)

    def assume_a_pass(self) -> None:
        self._steps().assume_a_pass()

    def start_over(self) -> None:
        if self._chosen:
            self._chosen.start_over()

    def synchronize(self, groups: Groups) -> None:
        self._steps().synchronize(groups)

    def reduce_pending(self, groups: Groups) -> None:
        self._steps().reduce_pending(groups)

    def before_zero_grad(self, groups: Groups) -> None:
        self._steps(keeps_gradients=False).before_zero_grad(groups)

    def inner_step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        return self._steps().inner_step(step, closure, groups)

    def step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        if self.arguments is None and job.running and may_have_peers():
            raise ValueError(
                "This optimizer was pickled by hvdbind 0.1, which did not store how it reduces its "
                "gradients. Pass it to hvd.DistributedOptimizer again, with the same arguments."
            )
        return self._steps().step(step, closure, groups)


class ReducingSteps(LocalSteps):
    """Reduces the gradients, then steps."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        rule = self._rule = arguments.rule()
        self._reducer = GradientReducer(arguments.names, arguments.groups, rule, arguments.passes)
        self._reducer.needs_sparse = arguments.needs_sparse
        self._reduced_by: str | None = None  # who has reduced since the last step
        # The sums that a wrapper has filled in during its last step, with their versions.
        self._leftovers: list[tuple[weakref.ref[Tensor], int]] = []

    @property
    def pending(self) -> bool:
        return self._reducer.pending

    @property
    def is_under_way(self) -> bool:
        return self.pending or self._reduced_by is not None

    @property
    def awaits_its_step(self) -> bool:
        has_its_pass = self._reducer.passes == 1 and self.pending and self._reduced_by is None
        return has_its_pass and not self._reducer.has_company()

    def assume_a_pass(self) -> None:
        self._reducer.missed_a_pass = True

    def set_passes(self, passes: int) -> None:
        super().set_passes(passes)
        self._reducer.passes = passes

    def start_over(self) -> None:
        self._reduced_by = None
        self._reducer.start_over()

    @eager_only
    def synchronize(self, groups: Groups) -> None:
        self._reducer.finish_round(groups, discarding=False)
        self._reduced_by = "program"

    @eager_only
    def reduce_pending(self, groups: Groups) -> None:
        if self._reducer.pending:
            self.synchronize(groups)
            self._reduced_by = "hvdbind"

    @eager_only
    def before_zero_grad(self, groups: Groups) -> None:
        if self.on_first_use:
            self.on_first_use()
        self._reduced_by = None
        if self._reducer.pending:
            self._reducer.finish_round(groups, discarding=True)

    def inner_step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        """The wrapper may have run a pass since, or only now filled in its master gradients."""
        if self.skipping:
            return step(closure)
        is_filled_late = self._reducer.may_be_early and closure is None
        if is_filled_late:
            self.assume_a_pass()
        if not self.pending:
            return step(closure)
        self.reduce_pending(groups)
        loss = super().step(step, closure, groups)
        if is_filled_late and self._rule.op != Average:
            self._leftovers = _versions(groups)
        return loss

    def _clear_leftovers(self) -> None:
        """Or they would pass for gradients that the program has set, and be summed in vain."""
        while self._leftovers:
            reference, version = self._leftovers.pop()
            if (grad := reference()) is not None and grad._version == version:
                grad.zero_()

    def step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        def evaluate() -> Any:
            assert closure
            loss = closure()
            self._settle(groups)
            return self._reduce_loss(loss) if self._rule.is_shared() and not self.skipping else loss

        try:
            # Some optimizers use the gradients that they find as well as the closure's.
            if closure is None or (self._reducer.pending and not self.skipping):
                self._settle(groups)
            return super().step(step, closure and evaluate, groups)
        finally:
            self._reduced_by = None

    @eager_only
    def _settle(self, groups: Groups) -> None:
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
        self._clear_leftovers()
        self.synchronize(groups)
        self._reduced_by = "hvdbind"

    @eager_only
    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank."""
        if not isinstance(loss, (Tensor, float)):
            return loss
        call = self._rule.loss_call(self._reducer.name("loss"))
        if isinstance(loss, Tensor):
            return run(TORCH, call, [loss])[0]
        return run(TORCH, call, [torch.tensor(loss, dtype=torch.float64)])[0].item()


class AdasumSteps(LocalSteps):
    """Steps on local gradients, then combines the ranks' changes to the weights."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        names, rule = arguments.names, arguments.rule()
        self._rule = rule
        self._names = dict(names)
        self._used: list[tuple[weakref.ref[Tensor], int]] = []
        self._check = ReplicaCheck(rule.process_set)
        self._prefix = NamePrefix([(name, shape_of(p)) for p, name in names.items()])

    @property
    def pending(self) -> bool:
        """Its gradients stay local, so any of them may belong to a step that is under way."""
        return True

    @property
    def is_under_way(self) -> bool:
        used = {id(grad()): version for grad, version in self._used}
        grads = (p.grad for p in self._names if p.grad is not None)
        return any(used.get(id(grad)) != grad._version for grad in grads)

    def step(self, step: Step, closure: Closure | None, groups: Groups) -> Any:
        if not self._rule.is_shared():
            return super().step(step, closure, groups)
        for parameter in parameters_of(groups):
            self._names.setdefault(parameter, f"noname.{len(self._names)}")
        self._check_replicas()
        trained = [parameter.detach() for parameter in self._names if parameter.requires_grad]
        starts = [parameter.clone() for parameter in trained]
        loss = super().step(step, closure, groups)
        self._used = _versions(groups)
        call = self._rule.call(f"changes.{self._prefix.use()}")
        changes = [parameter - start for parameter, start in zip(trained, starts)]
        changes = compressed(self._rule.compression, lambda c: run(TORCH, call, c), changes)
        for parameter, start, change in zip(trained, starts, changes):
            torch.add(start, change, out=parameter)
        return loss

    @eager_only
    def _check_replicas(self) -> None:
        """In a sum of its own, as Adasum would garble it. The learning rates are free to differ."""
        add_up = partial(self._rule.add_up, TORCH, f"check.{self._prefix.use()}")
        own = self._check.contribute(partial(replica.measure, self._names))
        self._check.conclude(add_up(own), add_up)
