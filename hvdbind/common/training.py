"""Horovod's rules for the arguments that every DistributedOptimizer takes."""

from __future__ import annotations

import gc
import hashlib
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from hvdbind.common import job
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet
from hvdbind.contract.ops import ALLREDUCE, OP_NAMES, Average

T = TypeVar("T")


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

    def call(self, name: str | None) -> Call:
        factor = self.predivide
        return Call(ALLREDUCE, name, self.process_set, self.op, None, 1 / factor, factor)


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


def split_list(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Runs of nearly equal length, the longer ones first."""
    each, extra = divmod(len(items), parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [items[start:end] for start, end in zip(ends, ends[1:])]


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
