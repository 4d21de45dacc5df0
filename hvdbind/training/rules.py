"""Horovod's rules for the arguments that every DistributedOptimizer takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import usable_cores
from hvdbind.common import job
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, host_process_set, members_of, store_set
from hvdbind.common.validation import warn_caller
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLREDUCE, OP_NAMES, Adasum, Average, Sum

if TYPE_CHECKING:
    from hvdbind.training.hosts import HostRule


def may_have_peers(on_this_host: bool = False) -> bool:
    """A rank that is alone acts as if it had, if the user wants its gradients looked at."""
    place = job.current().place
    size = place.local_size if on_this_host else place.size
    return size > 1 or settings.is_elastic() or settings.asks_for_finite_check()


def overlap_pays(on_cpu: bool) -> bool:
    """Not if reducing during the backward pass can only take turns with it on the same core."""
    current = job.current()
    no_spare_core = current.place.local_size >= usable_cores()
    return settings.overlap(not (on_cpu and no_spare_core and current.engine.in_shared_memory))


class GradientRule(NamedTuple):
    """How an optimizer's gradients are reduced."""

    op: int
    predivide: float
    process_set: ProcessSet
    compression: Any
    sparse_as_dense: bool

    def check(self) -> GradientRule:
        if self.op not in OP_NAMES:
            raise ValueError(f"op must be a reduce op such as hvd.Average, not {self.op!r}.")
        if self.predivide != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor not supported with op != Average")
        if not self.predivide > 0:
            raise ValueError(f"gradient_predivide_factor must be above 0, not {self.predivide}.")
        return self

    @property
    def combines_steps(self) -> bool:
        """Whether each rank steps on its own gradients."""
        return self.op == Adasum

    def is_shared(self) -> bool:
        """Whether this rank has anyone to reduce with. Raises for a set that is not registered."""
        members_of(self.process_set)
        return may_have_peers(self.process_set is host_process_set) and bool(
            self.process_set.included()
        )

    def may_be_shared(self) -> bool:
        """Now or after a reset, which can give this process another rank."""
        return settings.is_elastic() or self.is_shared()

    def identity(self) -> list[int] | None:
        """Who trains together, in terms that a change of the job's size leaves alone."""
        return store_set(self.process_set)

    @overload
    def add_up(
        self, framework: Framework, name: str | None, numbers: Sequence[int]
    ) -> list[int]: ...

    @overload
    def add_up(self, framework: Framework, name: str | None, numbers: NDArray[Any]) -> Any: ...

    def add_up(self, framework: Framework, name: str | None, numbers: Any) -> Any:
        """Sums integers over the ranks that train together. Only an array gives an array."""
        own = framework.from_numpy(np.array(numbers, getattr(numbers, "dtype", np.int64)))
        (counts,) = run(framework, Call(ALLREDUCE, name, self.process_set, Sum), [own])
        totals = framework.to_numpy(counts)
        return totals if isinstance(numbers, np.ndarray) else totals.tolist()

    def call(self, name: str | None) -> Call:
        factor = self.predivide
        scale_back = factor if self.op == Average else 1.0
        return Call(ALLREDUCE, name, self.process_set, self.op, None, 1 / factor, scale_back)

    def scaled_early(self) -> tuple[float, GradientRule]:
        """A factor for each rank's gradients, and a rule for the rest that spares the op a pass."""
        if self.op != Average or self.predivide != 1:
            return 1.0, self
        return 1 / len(members_of(self.process_set).ranks), self._replace(op=Sum)

    def loss_call(self, name: str | None) -> Call:
        """For the loss whose gradient the ranks then share."""
        return Call(ALLREDUCE, name, self.process_set, Sum if self.op == Sum else Average)


class Options(NamedTuple):
    """The arguments that TensorFlow's and Keras's optimizers and tapes share."""

    rule: GradientRule
    groups: Any = None
    devices: tuple[str, str] = ("", "")  # for dense and for sparse gradients
    scale_local: bool = True
    passes: int = 1
    average_passes: bool = False
    hosts: HostRule | None = None


class LocalVariables:
    """Variables whose gradients stay on their rank. By identity, as tensors compare by value."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._variables: dict[int, object] = {}

    def add(self, variable: object) -> None:
        self._variables[id(variable)] = variable

    def __contains__(self, variable: object) -> bool:
        return id(variable) in self._variables

    def reduce_others(
        self, reduce: Callable[[list[Any], list[Any]], list[Any]],
        grads: Sequence[Any], variables: Sequence[Any],
        scale: Callable[[Any], Any] | None = None,
    ) -> list[Any]:  # fmt: skip
        """Passes the other gradients and variables to `reduce`, and only scales the local ones."""
        shared = [index for index, variable in enumerate(variables) if variable not in self]
        reduced = iter(reduce([grads[i] for i in shared], [variables[i] for i in shared]))
        scale = scale or self._scale
        return [scale(g) if v in self else next(reduced) for g, v in zip(grads, variables)]

    def _scale(self, grad: Any) -> Any:
        return None if grad is None else grad * self.factor()

    def factor(self, size_of: Callable[[ProcessSet], Any] = lambda ranks: ranks.size() or 1) -> Any:
        """What their gradients are multiplied by, to match those that are averaged.

        A graph has its own `size_of`, since a job may change size after it is traced.
        """
        options = self._options
        return 1 / size_of(options.rule.process_set) if options.scale_local else 1


def weights_of(local_layers: Any) -> list[Any]:
    layers = [local_layers] if hasattr(local_layers, "trainable_weights") else local_layers or ()
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers takes Keras layers, not {local_layers!r}.")
    return [weight for layer in layers for weight in layer.trainable_weights]


def check_passes(passes: int) -> int:
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be > 0, not {passes}.")
    return passes


def resolve_groups(num_groups: int, groups: Any) -> Any:
    """None, a number of groups, or lists of parameters."""
    if num_groups:
        warn_caller("`num_groups` is deprecated; pass `groups`.", DeprecationWarning)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups >= 0):
        return groups or None
    if not isinstance(groups, list) or not all(isinstance(g, (list, tuple)) for g in groups):
        raise ValueError(
            f"groups should be a non-negative integer or a list of lists, not {groups!r}."
        )
    identities = [id(parameter) for group in groups for parameter in group]
    if len(set(identities)) < len(identities):
        raise ValueError("A parameter can only appear once in groups.")
    return groups
