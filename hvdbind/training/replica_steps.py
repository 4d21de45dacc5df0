"""The replica check within a step of TensorFlow, Keras or MXNet. Its rules are in replicas.py."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Callable

from hvdbind.common.process_sets import ProcessSet, members_of
from hvdbind.contract.ops import Average
from hvdbind.training.drift import AddUp
from hvdbind.training.replicas import WIDTH, Replica, ReplicaCheck
from hvdbind.training.rules import GradientRule

# Whatever is about to broadcast the weights. Until it has, they may differ.
pending_broadcasts: weakref.WeakSet[object] = weakref.WeakSet()


class StepCheck:
    """A ReplicaCheck that compares nothing in the first `delay` steps, or before a broadcast."""

    def __init__(self, process_set: ProcessSet, delay: int = 0) -> None:
        self._process_set = process_set
        self._check = ReplicaCheck(process_set)
        self._delay = delay
        self._waited = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own, and starts anew."""
        return StepCheck, (self._process_set,)

    def _must_wait(self) -> bool:
        return self._delay > 0 or bool(pending_broadcasts)

    def is_due(self) -> bool:
        return not self._must_wait() and self._check.is_due()

    def needs_values(self) -> bool:
        return self._check.needs_values

    def contribute(self, measure: Callable[[], Replica]) -> list[int]:
        self._waited = self._must_wait()
        if not self._waited:
            return self._check.contribute(measure)
        self._delay -= 1
        return [1] + [0] * (WIDTH - 1)  # present, and not comparing

    def conclude(self, totals: Sequence[int], add_up: AddUp) -> None:
        if not self._waited:
            self._check.conclude(totals, add_up)


def result_of_one(rule: GradientRule) -> float:
    """What a Sum or an Average under this rule makes of a 1 that only one rank sends."""
    if rule.op == Average:
        return 1 / len(members_of(rule.process_set).ranks)
    return 1 / rule.predivide


def totals_from(reduced: Sequence[float], unit: float) -> list[int]:
    """The sums of contributions that were reduced in float64, with `unit` from `result_of_one`.

    The first counts the ranks. Dividing by it cancels scale factors that an engine has rounded.
    """
    factor = round(reduced[0] / unit) / reduced[0]
    return [round(number * factor) for number in reduced]


def distinct_names(names: Sequence[str]) -> list[str]:
    """Adds the position to each name if any two are equal, as TensorFlow's often are."""
    if len(set(names)) == len(names):
        return list(names)
    return [f"{name} at index {index}" for index, name in enumerate(names)]
