"""`sync_hosts_every`: each host trains by itself, and now and then they average their progress.

A round is the steps between two exchanges. In those, gradients are averaged within each host. The
anchor is the weights that a round began with, which are the same on all hosts. An exchange averages
the change since then, and gives it to an outer step of SGD with Nesterov's momentum as if it were a
gradient (Douillard and others, "DiLoCo", arXiv 2311.08105).

A binding keeps the anchor, the momentum and the count of the round's steps in its optimizer's
state, so that checkpoints, broadcasts and commits carry them. After a reset all ranks therefore go
on with rank 0's round. A binding also holds to these rules:

- It takes the anchor just before a round's first step. What the program has loaded or broadcast
  between two rounds is then no part of a change.
- It counts a step that was skipped for values that are not finite, since other hosts have made it.
- It calls `HostCheck.agree` before each exchange, even a forced one after no steps. That one then
  does nothing more, or the momentum would move the weights again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Callable, NamedTuple

from hvdbind.common import job
from hvdbind.common.collectives import Call
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import global_process_set, host_process_set, members_of
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework, Tensor
from hvdbind.contract.ops import ALLREDUCE, OP_NAMES, Average, Sum, name_ranks
from hvdbind.training.reducer import Reducer
from hvdbind.training.replicas import (
    NO_JOIN,
    WIDTH,
    AnchorCheck,
    Checksum,
    Replica,
    Step,
    are_equal,
    spread,
)
from hvdbind.training.rules import GradientRule

Tensors = Sequence[Tensor]

ONLY_KERAS_3 = "The optimizers of TF1 and Keras 2 do not take sync_hosts_every. Use one of Keras 3."

# Each rank sends its host's change, so a host weighs as much as its share of the examples.
AVERAGE_CHANGES = Call(ALLREDUCE, "sync_hosts.changes", global_process_set, Average)


class HostRule(NamedTuple):
    """When the hosts exchange, and what they make of it. Pickles hold these fields."""

    every: int
    lr: float
    momentum: float

    def exchange(
        self, average: Callable[[list[Tensor]], Tensors],
        weights: Tensors, anchors: Tensors, momenta: Tensors,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """Returns the new weights and momenta. `average` runs AVERAGE_CHANGES, with compression.

        The momenta begin as zeros, and there are none unless the rule has momentum.
        """
        changes = average([anchor - weight for anchor, weight in zip(anchors, weights)])
        if self.momentum:
            momenta = [self.momentum * old + change for old, change in zip(momenta, changes)]
            changes = [self.momentum * new + change for new, change in zip(momenta, changes)]
        return [anchor - self.lr * step for anchor, step in zip(anchors, changes)], list(momenta)


def host_rule(rule: GradientRule, every: Any, lr: Any, momentum: Any) -> HostRule | None:
    """Checks an optimizer's arguments. None stands for ordinary training."""
    if every is None:
        if (lr, momentum) != (1, 0):
            raise ValueError("outer_lr and outer_momentum have no effect without sync_hosts_every.")
        return None
    if not _is_a(every, Integral) or every < 1:
        raise ValueError(f"sync_hosts_every takes a number of steps from 1 up, not {every!r}.")
    if not (_is_a(lr, Real) and 0 < lr < math.inf):
        raise ValueError(f"outer_lr takes a number above 0, not {lr!r}.")
    if not (_is_a(momentum, Real) and 0 <= momentum < 1):
        raise ValueError(f"outer_momentum takes a number from 0 to below 1, not {momentum!r}.")
    if rule.op != Average:
        raise ValueError(
            f"sync_hosts_every averages the hosts' weights, so it cannot go with op="
            f"{OP_NAMES[rule.op]}. Use hvd.Average."
        )
    if rule.process_set.process_set_id != global_process_set.process_set_id:
        raise ValueError(
            "sync_hosts_every trains with all ranks of the job, so it cannot go with a process_set."
        )
    if job.running:
        members_of(host_process_set)  # which the Horovod engine refuses
    return HostRule(int(every), float(lr), float(momentum))


def _is_a(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def within_host(rule: GradientRule) -> GradientRule:
    """The rule for the gradients of a round's steps."""
    return rule._replace(process_set=host_process_set)


class HostCheck:
    """What all ranks make sure of before an exchange, in one small op."""

    def __init__(self, rule: HostRule, framework: Framework) -> None:
        self._rule = rule
        everyone = GradientRule(Sum, 1, global_process_set, NoneCompressor, False)
        self._add_up = Reducer(everyone, framework).adder("sync_hosts")
        # Many programs broadcast after their first step.
        self._anchors = AnchorCheck(global_process_set, delay=int(rule.every == 1))

    def agree(self, steps: int, anchors: Callable[[], Sequence[Checksum]]) -> None:
        """Raises unless every rank has come after as many steps, and makes the replica check.

        The anchors are the weights just after the last exchange. After no steps, give the weights.
        """
        own = [*self._anchors.contribute(lambda: Replica(anchors())), *spread([steps, *self._rule])]
        totals, place = self._add_up(own), job.current().place
        if totals[0] < place.size:
            raise HorovodInternalError(NO_JOIN)
        if not are_equal(totals[WIDTH:], place.size):
            everyone = Step(range(place.size), place.rank, self._add_up)
            raise HorovodInternalError(_disagreement(everyone.gather([steps, *self._rule])))
        self._anchors.conclude(totals[:WIDTH], self._add_up)


def _disagreement(said: dict[int, tuple[float, ...]]) -> str:
    """From each rank's count of steps and its rule."""
    if len({numbers[1:] for numbers in said.values()}) > 1:
        rules = _sides({rank: "({:g}, {:g}, {:g})".format(*said[rank][1:]) for rank in said})
        return (
            f"sync_hosts_every, outer_lr and outer_momentum are {rules}. "
            "Give every rank the same values."
        )
    counts = _sides({rank: f"{numbers[0]:.0f}" for rank, numbers in said.items()})
    return (
        f"The hosts have come to an exchange after different numbers of steps: {counts}. Every "
        "rank must make as many steps, and call sync_hosts() at the same points."
    )


def _sides(values: dict[int, str]) -> str:
    holders: dict[str, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    return " and ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
