"""DistributedOptimizer: Horovod's methods, added to the user's own optimizer."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from torch import Tensor

from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.common.training import GradientRule, check_passes, resolve_groups
from hvdbind.contract.ops import Adasum, Average
from hvdbind.torch.buckets import name_parameters, parameters_of
from hvdbind.torch.compression import Compression
from hvdbind.torch.mpi_ops import allreduce_async
from hvdbind.torch.reducer import GradientReducer
from hvdbind.torch.stepping import AdasumSteps, LocalSteps, ReducingSteps


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Makes `optimizer` reduce its gradients over the ranks before each step, and returns it.

    It stays the same object, so its state and any scheduler made for it remain valid.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch optimizer, not {type(optimizer).__name__}.")
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, sparse_as_dense)
    passes, groups = check_passes(backward_passes_per_step), resolve_groups(num_groups, groups)
    names = name_parameters(optimizer, named_parameters)
    steps = _choose_steps(optimizer, names, groups, rule.check(), passes)
    if not hasattr(optimizer, "_steps"):
        _become_distributed(optimizer)
    vars(optimizer).update(
        _steps=steps,
        _parameter_names=names,
        op=op,
        process_set=process_set,
        backward_passes_per_step=passes,
        gradient_predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
    )
    return optimizer


def _choose_steps(
    optimizer: Any, names: dict[Tensor, str], groups: Any, rule: GradientRule, passes: int
) -> LocalSteps:
    if not rule.is_shared():
        return LocalSteps()
    if rule.op == Adasum:
        return AdasumSteps(names, rule)
    reducer = GradientReducer(names, groups, rule, passes)
    if isinstance(optimizer, torch.optim.SparseAdam):
        reducer.sparse_dims = dict.fromkeys(names, 1)
    return ReducingSteps(reducer, rule)


def _become_distributed(optimizer: Any) -> None:
    optimizer.__class__ = _horovod_subclass(optimizer.__class__)
    # A scheduler leaves its own `step` on the instance, which would bypass the subclass's.
    if patched := vars(optimizer).get("step"):
        through = functools.partial(optimizer._step_through, patched)
        optimizer.step = functools.update_wrapper(through, patched)


@functools.cache
def _horovod_subclass(base: Any) -> type:
    """Lightning recognises a wrapped optimizer by "horovod" in the class's qualified name."""

    class Distributed(base):
        _steps: LocalSteps

        def synchronize(self) -> None:
            """Reduces the gradients now, for instance to clip them. Every rank must call it."""
            self._steps.synchronize(parameters_of(self.param_groups))

        @contextmanager
        def skip_synchronize(self) -> Iterator[None]:
            """Within it, `step` takes the gradients as `synchronize` left them."""
            before, self._steps.skipping = self._steps.skipping, True
            try:
                yield
            finally:
                self._steps.skipping = before

        def set_backward_passes_per_step(self, passes: int) -> None:
            self._steps.set_passes(check_passes(passes))
            self.backward_passes_per_step = passes

        def _allreduce_grad_async(self, parameter: Tensor) -> tuple[int, None]:
            """A handle and no context, as in Horovod. ignite knows a wrapped optimizer by it."""
            options = {"op": self.op, "process_set": self.process_set}
            return allreduce_async(parameter.grad, **options), None  # type: ignore[arg-type]

        def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
            self._steps.before_zero_grad()
            return super().zero_grad(*args, **kwargs)

        @functools.wraps(base.step)  # which also keeps torch from running step hooks twice
        def step(self, *args: Any, **kwargs: Any) -> Any:
            return self._step_through(super().step, *args, **kwargs)

        def _step_through(
            self, step: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            def own_step(closure: Any) -> Any:
                return step(closure, *args, **kwargs) if closure or args else step(**kwargs)

            return self._steps.step(own_step, closure, parameters_of(self.param_groups))

        @property
        def _step_supports_amp_scaling(self) -> bool:
            """A GradScaler reads this just before it looks for infinities."""
            self._steps.before_inf_check(parameters_of(self.param_groups))
            name = "_step_supports_amp_scaling"
            return bool(vars(self).get(name, getattr(base, name, False)))

        @_step_supports_amp_scaling.setter
        def _step_supports_amp_scaling(self, supported: bool) -> None:
            self.__dict__["_step_supports_amp_scaling"] = supported

    Distributed.__name__ = base.__name__
    return Distributed
