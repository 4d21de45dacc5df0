"""When gradients are reduced around an optimizer's own step."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch import Tensor

from hvdbind.common.collectives import Call, run
from hvdbind.common.compression import compressed
from hvdbind.common.training import GradientRule, NamePrefix
from hvdbind.contract.ops import ALLREDUCE, Average, Sum
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.placeholders import Hiding
from hvdbind.torch.reducer import GradientReducer

Closure = Callable[[], Any]
Step = Callable[[Any], Any]  # the optimizer's own step, given a closure or None


class LocalSteps:
    """For a rank with nobody to reduce with, and the interface of the two below."""

    def __init__(self) -> None:
        self.skipping = False

    def set_passes(self, passes: int) -> None: ...

    def synchronize(self, parameters: list[Tensor]) -> None: ...

    def before_inf_check(self, parameters: list[Tensor]) -> None: ...

    def before_zero_grad(self) -> None: ...

    def step(self, step: Step, closure: Closure | None, parameters: list[Tensor]) -> Any:
        """Runs the step with placeholder gradients out of its sight."""
        hiding = Hiding()

        def evaluate() -> Any:
            assert closure
            hiding.restore()
            loss = closure()
            hiding.hide(parameters)
            return loss

        hiding.hide(parameters)
        try:
            return step(closure and evaluate)
        finally:
            hiding.restore()


class ReducingSteps(LocalSteps):
    """Reduces the gradients, then steps."""

    def __init__(self, reducer: GradientReducer, rule: GradientRule) -> None:
        super().__init__()
        self._reducer = reducer
        self._rule = rule
        self._reduced_by: str | None = None  # who has reduced since the last step

    def set_passes(self, passes: int) -> None:
        self._reducer.passes = passes

    def synchronize(self, parameters: list[Tensor]) -> None:
        self._reducer.track(parameters)
        self._reducer.finish_round(discarding=False)
        self._reduced_by = "program"

    def before_inf_check(self, parameters: list[Tensor]) -> None:
        """A GradScaler must judge reduced gradients, or one rank would skip a step alone."""
        if self._reducer.pending:
            self.synchronize(parameters)
            self._reduced_by = "hvdbind"

    def before_zero_grad(self) -> None:
        self._reduced_by = None
        if self._reducer.pending:
            self._reducer.finish_round(discarding=True)

    def step(self, step: Step, closure: Closure | None, parameters: list[Tensor]) -> Any:
        def evaluate() -> Any:
            assert closure
            loss = closure()
            self._settle(parameters)
            return loss if self.skipping else self._reduce_loss(loss)

        try:
            # Some optimizers use the gradients that they find as well as the closure's.
            if closure is None or (self._reducer.pending and not self.skipping):
                self._settle(parameters)
            return super().step(step, closure and evaluate, parameters)
        finally:
            self._reduced_by = None

    def _settle(self, parameters: list[Tensor]) -> None:
        pending = self._reducer.pending
        if self.skipping and pending:
            raise AssertionError(
                "step() ran inside skip_synchronize() on gradients that have not been reduced. "
                "Call optimizer.synchronize() after backward()."
            )
        if self.skipping or (self._reduced_by == "hvdbind" and not pending):
            return
        if self._reduced_by == "program" and not pending:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() context after "
                "optimizer.synchronize(). The gradients are reduced a second time; to avoid that, "
                "step inside `with optimizer.skip_synchronize():`.",
                stacklevel=5,
            )
        self.synchronize(parameters)
        self._reduced_by = "hvdbind"

    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank."""
        if not isinstance(loss, (Tensor, float)):
            return loss
        op = Sum if self._rule.op == Sum else Average
        call = Call(ALLREDUCE, self._reducer.name("loss"), self._rule.process_set, op)
        if isinstance(loss, Tensor):
            return run(TORCH, call, [loss])[0]
        return run(TORCH, call, [torch.tensor(loss, dtype=torch.float64)])[0].item()


class AdasumSteps(LocalSteps):
    """Steps on local gradients, then combines the ranks' changes to the weights."""

    def __init__(self, names: dict[Tensor, str], rule: GradientRule) -> None:
        super().__init__()
        self._rule = rule
        self._order = {parameter: index for index, parameter in enumerate(names)}
        self._prefix = NamePrefix([(name, tuple(p.shape)) for p, name in names.items()])

    def step(self, step: Step, closure: Closure | None, parameters: list[Tensor]) -> Any:
        trained = [parameter.detach() for parameter in self._in_order(parameters)]
        starts = [parameter.clone() for parameter in trained]
        loss = super().step(step, closure, parameters)
        call = self._rule.call(f"changes.{self._prefix.use()}")
        changes = [parameter - start for parameter, start in zip(trained, starts)]
        changes = compressed(self._rule.compression, lambda c: run(TORCH, call, c), changes)
        for parameter, start, change in zip(trained, starts, changes):
            torch.add(start, change, out=parameter)
        return loss

    def _in_order(self, parameters: list[Tensor]) -> list[Tensor]:
        trainable = (parameter for parameter in parameters if parameter.requires_grad)
        return sorted(trainable, key=lambda p: self._order.get(p, len(self._order)))
