"""What the ranks tell each other as they reduce an optimizer's gradients, in every framework.

In each round they sum a short status, which holds the replica check and counts the ranks whose
gradients are not finite. Where they may differ in the gradients that they have, as in eager code,
the status also says so, and is an op of its own. In a graph the gradients are fixed by tracing, and
the status rides in the op of a bucket.

torch starts buckets during the backward pass. Its status says which, and is on its way while they
are. So no rank that is on time waits for a round trip that carries no gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, Callable, NamedTuple

import numpy as np

from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import members_of
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework, Tensor
from hvdbind.contract.ops import Average, Sum
from hvdbind.training.finite import FiniteCheck, Suspects
from hvdbind.training.replicas import WIDTH, AddUp, Replica, ReplicaCheck
from hvdbind.training.rules import GradientRule

Measure = Callable[[], Replica]
"""Reads the weights. It is called only in a step that compares them."""

# The form of a gradient is a number, whose sum over the ranks still tells which forms they have.
ABSENT, DENSE = 0, 1
_SPARSE, _DIMENSION = 1 << 20, 1 << 40

EDITED = (
    "Gradients were changed after backward() but before they were reduced. To clip them, give "
    "DistributedOptimizer a clip_norm. Otherwise call optimizer.synchronize() before the change or "
    "unscale_(), then step() inside `with optimizer.skip_synchronize():`."
)


def sparse_form(dimensions: int = 1) -> int:
    return _SPARSE + dimensions * _DIMENSION


def sparse_dimensions(form: int) -> int:
    """0 unless it is sparse."""
    return form // _DIMENSION


def _agreed_form(total: int) -> int:
    """A gradient that only some ranks have counts as zero on the rest, and dense wins."""
    if total % _SPARSE:
        return DENSE
    return total and total // (total % _DIMENSION // _SPARSE)


class Progress(NamedTuple):
    """What has happened in a rank's round. In a status, each is a count of ranks."""

    discarding: int = 0
    ran_backward: int = 0
    edited: int = 0
    not_finite: int = 0


class Status(NamedTuple):
    """A rank that has joined adds nothing to it."""

    present: int
    progress: Progress
    started: list[int]  # for each bucket, the ranks that have started its op
    stale: list[int]  # and those of them whose gradients have changed since
    forms: list[int]  # for each gradient, the one in which all ranks reduce it
    replicas: list[int]

    def check(self) -> None:
        """Raises for a mistake of the program on any rank."""
        if 0 < (discarding := self.progress.discarding) < self.present:
            raise HorovodInternalError(
                f"{discarding} of {self.present} ranks dropped unreduced gradients with "
                "zero_grad() while the others went on to reduce theirs. Every rank must make the "
                "same calls to backward(), zero_grad() and step()."
            )
        if self.progress.edited:
            raise HorovodInternalError(EDITED)


class Reducer:
    """For one list of variables. It compares no replicas in the first `delay` steps."""

    def __init__(self, rule: GradientRule, framework: Framework, delay: int = 0) -> None:
        self.rule = rule
        self.check = ReplicaCheck(rule.process_set, delay)
        self.finite = FiniteCheck(rule.process_set)
        self._framework = framework

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own, and starts anew."""
        return Reducer, (self.rule, self._framework)

    def exchange(
        self, name: str | None, forms: Sequence[int], measure: Measure,
        progress: Progress = Progress(), started: Sequence[bool] = (), stale: Sequence[bool] = (),  # noqa: B008
    ) -> Status:  # fmt: skip
        """Sums the status in an op of its own. Pass its `replicas` to `conclude` afterwards."""
        own = [*self.check.contribute(measure), *progress, *started, *stale, *forms]
        totals = iter(self.rule.add_up(self._framework, name, own))
        replicas, counts, *buckets = (
            list(islice(totals, length))
            for length in (WIDTH, len(progress), len(started), len(stale))
        )
        present, agreed = replicas[0], list(totals)
        if agreed.count(present) == len(agreed):
            agreed = [DENSE] * len(agreed)
        else:
            agreed = list(map(_agreed_form, agreed))
        return Status(present, Progress(*counts), buckets[0], buckets[1], agreed, replicas)

    def conclude(self, name: str | None, replicas: Sequence[int]) -> None:
        """Ends a step's replica check. Only one that has found a difference makes more ops."""
        self.check.conclude(replicas, self.adder(name))

    def adder(self, name: str | None) -> AddUp:
        """For the ops that follow a status which has found something."""
        return lambda numbers: self.rule.add_up(
            self._framework, name and f"{name}.{len(numbers)}", numbers
        )

    def agree(
        self, name: str | None, forms: Sequence[int], measure: Measure, own: Suspects
    ) -> list[int]:
        """A whole status, for a binding that has started no bucket. Returns the agreed forms."""
        status = self.exchange(name, forms, measure, Progress(not_finite=bool(own.names)))
        self.conclude(name, status.replicas)
        if status.progress.not_finite:
            self.finite.conclude(own, self.adder(name))
        return status.forms

    def reduce(
        self, call: Call, tensors: Sequence[Tensor], measure: Measure, own: Suspects
    ) -> list[Tensor]:
        """Reduces a bucket and makes the checks, in one op if that can sum the status."""
        if not can_carry_status(self.rule):
            self.agree(None, (), measure, own)
            return run(self._framework, call, list(tensors))
        numbers = np.array([*self.check.contribute(measure), bool(own.names)], np.float64)
        status = self._framework.from_numpy(numbers)
        *results, status = run(self._framework, call, [*tensors, status])
        *replicas, not_finite = carried_totals(self.rule, self._framework.to_numpy(status).tolist())
        self.conclude(None, replicas)
        if not_finite:
            self.finite.conclude(own, self.adder(None))
        return results


def can_carry_status(rule: GradientRule) -> bool:
    """Whether a bucket's op sums the status, which then travels in float64, uncompressed."""
    return rule.op in (Average, Sum)


def carried_unit(rule: GradientRule) -> float:
    """What such an op makes of a 1 that only one rank sends."""
    if rule.op == Average:
        return 1 / len(members_of(rule.process_set).ranks)
    return 1 / rule.predivide


def carried_totals(rule: GradientRule, reduced: Sequence[float]) -> list[int]:
    """The sums in a status that has come back from a bucket's op.

    The first counts the ranks. Dividing by it cancels scale factors that an engine has rounded.
    """
    factor = round(reduced[0] / carried_unit(rule)) / reduced[0]
    return [round(number * factor) for number in reduced]
