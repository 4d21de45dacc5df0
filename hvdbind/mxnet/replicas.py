"""The replica check for MXNet. Its rules are in training/replicas.py.

Reading a sum waits for the backward pass. So a step that has not read the weights, and so can have
no difference to report, leaves its sum for the next step to read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable
from weakref import WeakKeyDictionary

import numpy as np

from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.contract.framework import Tensor
from hvdbind.mxnet.adapter import MXNET
from hvdbind.training.reducer import Reducer, carried_totals
from hvdbind.training.replicas import WIDTH, Replica, checksum
from hvdbind.training.rules import GradientRule

_latest: WeakKeyDictionary[job.Job, dict[str, Tensor]] = WeakKeyDictionary()  # by their ops' names


def take_turn(name: str, status: Tensor) -> None:
    """Waits for the last status that went under that name, since Horovod refuses one in flight.

    MXNet itself orders the ops on a gradient. But every step has a new status, and the one before
    it may be another trainer's.
    """
    latest = _latest.setdefault(job.current(), {})
    previous, latest[name] = latest.get(name), status
    if previous is not None:
        previous.wait_to_read()


class Check:
    """A step reduces the array from `contribute` with its gradients, and then calls `conclude`."""

    def __init__(self, rule: GradientRule) -> None:
        self.is_on = settings.check_replicas() != "off"
        self._rule = rule
        self._reducer = Reducer(rule, MXNET)
        self._unread: Tensor = None
        self._job: job.Job | None = None
        self._epoch = 0
        self._measured = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Check, (self._rule,)

    def contribute(
        self, weights: Callable[[], Mapping[str, Tensor]], optimizer: Any, extra: Sequence[int] = ()
    ) -> Tensor:
        """The array ends with `extra`, which are numbers that the caller wants summed."""

        def measure() -> Replica:
            parameters = [
                checksum(name, array.asnumpy())._replace(read=array.asnumpy)
                for name, array in weights().items()
            ]
            return Replica(parameters, [optimizer.learning_rate])

        self._read()
        check = self._reducer.check
        self._measured = check.is_due()
        return MXNET.from_numpy(np.array([*check.contribute(measure), *extra], np.float64))

    def conclude(self, reduced: Tensor) -> None:
        self._unread, self._job, self._epoch = reduced, job.current(), job.current().epoch
        if self._measured:
            self._read()

    def _read(self) -> None:
        reduced, self._unread = self._unread, None
        if reduced is None or self._job is not job.current() or not self.is_on:
            return
        totals = carried_totals(self._rule, reduced.asnumpy()[:WIDTH].tolist())
        if self._epoch != job.current().epoch and totals[0] != self._rule.process_set.size():
            self._reducer = Reducer(self._rule, MXNET)  # the ranks that it missed are back
        else:
            self._reducer.conclude(None, totals)
