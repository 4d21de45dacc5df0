"""DistributedOptimizer: Horovod's methods, added to the user's own optimizer."""

from __future__ import annotations

import functools
import weakref
from abc import ABC
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from torch import Tensor

from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Average
from hvdbind.torch.compression import Compression
from hvdbind.torch.gradients import check_clip_norm
from hvdbind.torch.mpi_ops import allreduce_async
from hvdbind.torch.parameters import name_parameters, parameters_of
from hvdbind.torch.stepping import Arguments, Steps, copied_steps, new_steps
from hvdbind.torch.sync_batch_norm import adopt_torch_layers
from hvdbind.torch.techniques import separable
from hvdbind.torch.techniques.plain import OwnStep
from hvdbind.torch.wrappers import (
    callers_that_read_gradients,
    is_holding_back,
    is_optimizer,
    nested_optimizers,
)
from hvdbind.training.hosts import host_rule
from hvdbind.training.rules import check_passes, resolve_groups

# Horovod's attributes, each with the field of `Arguments` that it shows.
_SHOWN = {
    "_parameter_names": "names",
    "op": "op",
    "process_set": "process_set",
    "backward_passes_per_step": "passes",
    "gradient_predivide_factor": "predivide",
    "sparse_as_dense": "sparse_as_dense",
}
ADDED_ATTRIBUTES = ("_hvdbind", *_SHOWN)


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    clip_norm: float | None = None,
    shard_state: bool = False,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """Makes `optimizer` reduce its gradients over the ranks before each step, and returns it.

    It stays the same object, so its state and any scheduler made for it remain valid. It may be
    a wrapper with an optimizer's `param_groups`, `step` and `zero_grad`. A copy or a pickle of the
    result reduces too, so every rank must step its copy or none. Outside a job a copy steps alone.

    `op` combines the gradients. With Average, they are divided by `gradient_predivide_factor`
    before the sum and scaled back after it. `compression` shrinks dense gradients while they
    travel, and `sparse_as_dense` makes sparse ones dense. `groups` is a number of buckets or lists
    of the parameters in each, and `num_groups` is its older form. Only the members of `process_set`
    train together. `backward_passes_per_step` passes are summed locally before each reduction.
    `named_parameters` gives the names that messages use. A gradient keeps its memory when it is
    reduced, so a view of it stays valid. With `op=Adasum`, each rank steps on its own gradients,
    and the changes to the weights are combined.

    With `clip_norm`, each step scales the reduced gradients down to at most that global L2 norm,
    after a GradScaler's unscaling. `optimizer.grad_norm` is then a tensor with the norm from before
    the clipping. It is None before the first step, and is not finite after a step that a GradScaler
    has skipped. Adasum refuses `clip_norm`.

    With `sync_hosts_every`, gradients are averaged only within each host. After that many steps the
    hosts average the change in their weights, and apply it with an outer step of SGD that has the
    rate `outer_lr` and Nesterov's momentum `outer_momentum`. With `shard_state`, each rank keeps
    the optimizer's state for only its share of the parameters. These two and
    `Compression.powersgd` exclude each other.

    The result gains these methods, of which every rank must call the first three together:

    - `synchronize()` reduces the gradients now, so that you can read or edit them.
    - `sync_hosts()` makes the hosts exchange now, as before a save or an evaluation. Without
      `sync_hosts_every` it does nothing.
    - `consolidate_state_dict(to=0)` makes `state_dict()` on the rank `to` hold the state of all
      ranks, until the next step. It exists only with `shard_state` or `Compression.powersgd`.
    - Within `with optimizer.skip_synchronize():`, `step` takes the gradients as they are.
    - `set_backward_passes_per_step(passes)` changes that argument.

    Raises TypeError for something else than an optimizer, and ValueError for arguments that do not
    fit together.
    """
    if not is_optimizer(optimizer):
        raise TypeError(
            "Expected a torch optimizer, or a wrapper with its param_groups, step and zero_grad, "
            f"not {type(optimizer).__name__}."
        )
    nested = _stepping_together(optimizer, op)
    steps_of(optimizer).check_whole("be wrapped anew")
    arguments = Arguments(
        names=name_parameters(optimizer, named_parameters),
        groups=resolve_groups(num_groups, groups),
        passes=check_passes(backward_passes_per_step),
        needs_sparse=any(isinstance(each, torch.optim.SparseAdam) for each in nested),
        op=op,
        predivide=gradient_predivide_factor,
        process_set=process_set,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        clip_norm=check_clip_norm(clip_norm, op),
        shard_state=bool(shard_state),
        by_element=bool(shard_state) and _steps_by_element(optimizer),
    )
    hosts = host_rule(arguments.rule(), sync_hosts_every, outer_lr, outer_momentum)
    steps = new_steps(arguments._replace(hosts=hosts))
    for each in nested:
        if not isinstance(each, _DistributedOptimizer):
            _become_distributed(each)
        _attach(each, steps)
    steps.on_first_use = functools.partial(_adopt_wrappers, weakref.ref(optimizer))
    adopt_torch_layers(arguments.names, steps.technique.rule.process_set)
    return optimizer


def _steps_by_element(optimizer: Any) -> bool:
    if len(nested_optimizers(optimizer)) > 1 or not isinstance(optimizer, torch.optim.Optimizer):
        raise separable.refusal(type(optimizer).__name__, "is a wrapper around another")
    return separable.steps_by_element(optimizer, own_class(optimizer))


def own_class(optimizer: Any) -> type:
    """The one that it had before it was made distributed."""
    kind = type(optimizer)
    return kind.__mro__[1] if isinstance(optimizer, _DistributedOptimizer) else kind


def _adopt_wrappers(reference: weakref.ref[Any]) -> None:
    """A wrapper that was put around the optimizer later must not read local gradients either."""
    optimizer = reference()
    if optimizer is None or optimizer.backward_passes_per_step > 1:  # its step may end no round
        return
    for wrapper in callers_that_read_gradients(optimizer):
        if not isinstance(wrapper, _DistributedOptimizer):
            if steps_of(optimizer).technique.shards_state:
                raise separable.refusal(type(wrapper).__name__, "reads all of their gradients")
            _become_distributed(wrapper)
            _attach(wrapper, optimizer._hvdbind)


def _stepping_together(optimizer: Any, op: int) -> list[Any]:
    """A wrapper and those within it that have all its parameters.

    They share one reduction, since programs step either, and a wrapper reads gradients too.
    """
    parameters, together = set(parameters_of(optimizer.param_groups)), []
    for each in nested_optimizers(optimizer):
        if set(parameters_of(each.param_groups)) == parameters:
            together.append(each)
        elif isinstance(each, _DistributedOptimizer) and op != Average:
            raise ValueError(
                f"The {type(each).__name__} within this {type(optimizer).__name__} is distributed "
                "already, so its gradients would be reduced twice. Wrap only the outer optimizer."
            )
    return together


def _attach(optimizer: Any, steps: Steps) -> None:
    vars(optimizer)["_hvdbind"] = steps
    for name, field in _SHOWN.items() if steps.arguments else ():
        vars(optimizer)[name] = getattr(steps.arguments, field)


def steps_of(optimizer: Any) -> Steps:
    """How an optimizer reduces. For a wrapper that is not distributed, that of one within it."""
    found = (vars(each).get("_hvdbind") for each in nested_optimizers(optimizer))
    return next(filter(None, found), Steps(None))


class _DistributedOptimizer(ABC):  # noqa: B024
    """Clients import this name. Every optimizer that has been made distributed is an instance."""


def _become_distributed(optimizer: Any) -> None:
    optimizer.__class__ = _horovod_subclass(optimizer.__class__)
    # A scheduler leaves its own `step` on the instance, which would bypass the subclass's.
    if patched := vars(optimizer).get("step"):
        through = functools.partial(optimizer._step_through, patched)
        optimizer.step = functools.update_wrapper(through, patched)


def _new_copy(base: Any, steps: Steps | None = None) -> Any:
    """Pickles name this function, since the subclass has no name that could be imported."""
    optimizer: Any = object.__new__(_horovod_subclass(base))
    _attach(optimizer, steps or copied_steps())
    return optimizer


@functools.cache
def _horovod_subclass(base: Any) -> type:
    """Lightning recognises a wrapped optimizer by "horovod" in the class's qualified name."""

    class Distributed(base):
        _hvdbind: Steps  # a name that the base class will not have

        def __reduce__(self) -> tuple[Any, ...]:
            state = self.__getstate__() if hasattr(base, "__getstate__") else vars(self)
            if isinstance(state, dict):
                state = {key: value for key, value in state.items() if key not in ADDED_ATTRIBUTES}
            return _new_copy, (base, self._hvdbind), state

        def synchronize(self) -> None:
            """Reduces the gradients now, for instance to clip them. Every rank must call it."""
            self._hvdbind.synchronize(self.param_groups)

        @contextmanager
        def skip_synchronize(self) -> Iterator[None]:
            """Within it, `step` takes the gradients as `synchronize` left them."""
            before, self._hvdbind.skipping = self._hvdbind.skipping, True
            try:
                yield
            finally:
                self._hvdbind.skipping = before

        def sync_hosts(self) -> None:
            """Ends the round of `sync_hosts_every` now. Every rank must call it."""
            self._hvdbind.technique.sync_hosts(self.param_groups)

        def set_backward_passes_per_step(self, passes: int) -> None:
            self._hvdbind.set_passes(check_passes(passes))
            self.backward_passes_per_step = passes

        def _allreduce_grad_async(self, parameter: Tensor) -> tuple[int, None]:
            """A handle and no context, as in Horovod. ignite knows a wrapped optimizer by it."""
            options = {"op": self.op, "process_set": self.process_set}
            return allreduce_async(parameter.grad, **options), None  # type: ignore[arg-type]

        def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
            if not is_holding_back(self):
                self._hvdbind.before_zero_grad(self.param_groups)
            return super().zero_grad(*args, **kwargs)

        @functools.wraps(base.step)  # which also keeps torch from running step hooks twice
        def step(self, *args: Any, **kwargs: Any) -> Any:
            return self._step_through(super().step, *args, **kwargs)

        def _step_through(
            self, step: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            def run(closure: Any) -> Any:
                return step(closure, *args, **kwargs) if closure or args else step(**kwargs)

            if is_holding_back(self):
                return run(closure)
            return self._hvdbind.step(OwnStep(run, closure, self.param_groups, vars(self), kwargs))

        @property
        def _step_supports_amp_scaling(self) -> bool:
            """A GradScaler reads this just before it looks for infinities."""
            name = "_step_supports_amp_scaling"
            is_fused = bool(vars(self).get(name, getattr(base, name, False)))
            self._hvdbind.before_scaled_step(self.param_groups, is_fused)
            return is_fused

        @_step_supports_amp_scaling.setter
        def _step_supports_amp_scaling(self, supported: bool) -> None:
            self.__dict__["_step_supports_amp_scaling"] = supported

    for name in separable.methods_on_state(base):
        if name not in vars(Distributed):
            setattr(Distributed, name, _on_whole_state(getattr(base, name)))
    for name in ("first_step", "second_step"):  # SAM moves the weights in these
        if hasattr(base, name):
            setattr(Distributed, name, _on_reduced_gradients(getattr(base, name)))
    if hasattr(base, "state_dict") and hasattr(base, "load_state_dict"):
        Distributed.state_dict, Distributed.load_state_dict = _with_added_state(base)
    if not hasattr(base, "consolidate_state_dict"):
        Distributed.consolidate_state_dict = _Consolidation()
    if not hasattr(base, "grad_norm"):
        Distributed.grad_norm = _GradNorm()
    Distributed.__name__ = base.__name__
    return _DistributedOptimizer.register(Distributed)


class _GradNorm:
    """Unlike a property, it gives way to an attribute that an optimizer sets for itself."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Tensor | None:
        return None if optimizer is None else steps_of(optimizer).grad_norm


def _with_added_state(base: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @functools.wraps(base.state_dict)
    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(base.state_dict, self, *args, **kwargs)
        return self._hvdbind.technique.state_dict(self, own)

    @functools.wraps(base.load_state_dict)
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        def own(given: Any) -> Any:
            return base.load_state_dict(self, given, *args, **kwargs)

        return self._hvdbind.technique.load_state_dict(self, own, state_dict)

    return state_dict, load_state_dict


class _Consolidation:
    """Only an optimizer that needs this method has it, since trainers such as Lightning ask."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Callable[..., None]:
        if optimizer is None or not (technique := optimizer._hvdbind.technique).differs_by_rank:
            raise AttributeError("This optimizer's state is whole on every rank.")

        def consolidate_state_dict(to: int = 0) -> None:
            """Readies `state_dict()` on the rank `to`, until the next step. Every rank calls it."""
            technique.consolidate(optimizer, to)

        return consolidate_state_dict


def is_zero(optimizer: Any) -> bool:
    """Whether it shards its own state, as torch's ZeroRedundancyOptimizer does."""
    return hasattr(own_class(optimizer), "consolidate_state_dict")


def _on_whole_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checking_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._hvdbind.check_whole(f"run its {method.__name__}()")
        return method(self, *args, **kwargs)

    return checking_first


def _on_reduced_gradients(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reducing_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._hvdbind.reduce_pending(self.param_groups)
        own = OwnStep(method, None, self.param_groups, vars(self), kwargs)
        self._hvdbind.skips_step(own, can_skip=False)  # as this is only half of one
        return method(self, *args, **kwargs)

    return reducing_first
