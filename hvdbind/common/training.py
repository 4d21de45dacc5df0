"""Horovod's rules for the arguments that every DistributedOptimizer takes."""

from __future__ import annotations

import gc
import hashlib
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hvdbind.common import job
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, members_of
from hvdbind.contract import settings
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLREDUCE, OP_NAMES, Average, Sum


class Gathering(Protocol):
    def abandon_round(self) -> None: ...


# Whatever keeps gradients between calls. A worker that is new would not have them.
gatherings: weakref.WeakSet[Gathering] = weakref.WeakSet()


def abandon_rounds() -> None:
    for gathering in gatherings:
        gathering.abandon_round()


def may_have_peers() -> bool:
    return job.current().place.size > 1 or settings.is_elastic()


def overlap_pays(on_cpu: bool) -> bool:
    """Not if reducing during the backward pass can only take turns with it on the same core."""
    current = job.current()
    no_spare_core = current.place.local_size >= len(os.sched_getaffinity(0))
    return settings.overlap(not (on_cpu and no_spare_core and current.engine.name == "shm"))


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

    def is_shared(self) -> bool:
        """Whether this rank has anyone to reduce with. Raises for a set that is not registered."""
        members_of(self.process_set)
        return may_have_peers() and bool(self.process_set.included())

    def add_up(self, framework: Framework, name: str | None, numbers: Sequence[int]) -> list[int]:
        """Sums small numbers or flags over the ranks that train together."""
        own = framework.from_numpy(np.array(numbers, np.int32))
        (counts,) = run(framework, Call(ALLREDUCE, name, self.process_set, Sum), [own])
        return list(framework.to_numpy(counts).tolist())

    def call(self, name: str | None) -> Call:
        factor = self.predivide
        scale_back = factor if self.op == Average else 1.0
        return Call(ALLREDUCE, name, self.process_set, self.op, None, 1 / factor, scale_back)


class Options(NamedTuple):
    """The arguments that TensorFlow's and Keras's optimizers and tapes share."""

    rule: GradientRule
    groups: Any = None
    devices: tuple[str, str] = ("", "")  # for dense and for sparse gradients
    scale_local: bool = True
    passes: int = 1
    average_passes: bool = False


class LocalVariables:
    """Variables whose gradients stay on their rank. By identity, as tensors compare by value."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._variables: dict[int, object] = {}

    def add(self, variable: object) -> None:
        self._variables[id(variable)] = variable

    def __contains__(self, variable: object) -> bool:
        return id(variable) in self._variables

    def factor(self) -> float:
        """What their gradients are multiplied by, to match those that are averaged."""
        options = self._options
        return 1 / (options.rule.process_set.size() or 1) if options.scale_local else 1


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
        warnings.warn(
            "`num_groups` is deprecated; pass `groups`.", DeprecationWarning, stacklevel=3
        )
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


def digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:8]


class NamePrefix:
    """Sets one optimizer's op names apart, alike on all ranks and without communicating.

    It is a digest of what is being trained. Only equal digests are numbered, and one that was
    dropped unused gives its number back, so a rank may build an optimizer that its peers do not.
    """

    def __init__(self, description: object) -> None:
        stem = digest(description)
        claims: list[Any] = job.current().name_claims.setdefault(stem, [])
        if claims and claims[-1] is not None:
            gc.collect()  # so that "dropped" does not depend on when each rank last collected
        while claims and claims[-1] is not None and claims[-1]() is None:
            claims.pop()
        self._claims, self._number = claims, len(claims)
        self._text = f"{stem}-{self._number}" if self._number else stem
        claims.append(weakref.ref(self))

    def use(self) -> str:
        self._claims[self._number] = None  # taken for good
        return self._text
