"""Ops on tensors that only Python can read, such as a lazily negated one or one on another device.

The core orders and matches such an op like any other, and calls a Staging when its turn has come.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, cast

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Extent, Tensor, UnscheduledFramework
from hvdbind.contract.ops import ALLGATHER, ALLTOALL, GATHER, SCATTER
from hvdbind.engines.native import wording
from hvdbind.engines.native.plans import Description, Result

if TYPE_CHECKING:
    from hvdbind._native import Label, Share


class Span(NamedTuple):
    """Where the core finds one tensor's staged input, and where it puts the result."""

    source: int
    target: int
    target_bytes: int


class Staging:
    card = ""  # what the other members must know of this rank's GPU

    def __init__(self, plan: Description, tensors: Sequence[Tensor]) -> None:
        self.plan, self.originals = plan, list(tensors)
        self.framework = cast(UnscheduledFramework, plan.framework)
        self.extents: list[Extent] = list(map(self.framework.extent, tensors))
        self.inputs = list(tensors)  # or copies, once something else may write to them
        self.title = ""
        self.is_abandoned = False
        self._copied: set[int] = set()
        self._sources: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._results: list[Tensor] = []
        self._received: list[int] = []  # the rows from each member
        self._header = plan.header
        self._error: HorovodInternalError | None = None
        self._lock = threading.RLock()  # between the core's calls, and a caller that gives up

    def on_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save(self, index: int) -> None:
        with self._lock, self.on_stream():
            if index not in self._copied:
                self.inputs[index] = self.copy(self.inputs[index])
                self._copied.add(index)

    def copy(self, tensor: Tensor) -> Tensor:
        framework = self.framework
        return framework.deliver(tensor, framework.empty(framework.describe(tensor, False)), True)

    def abandon(self) -> None:
        with self._lock:
            for index in range(len(self.inputs)):
                self.save(index)
            self.is_abandoned = True

    def move(
        self, label: Label, ranks: tuple[int, ...], shares: Sequence[Share]
    ) -> tuple[Span, ...] | None:
        """Returns None if the data has moved already. `ranks` are the members that are present."""
        with self._lock:
            self.title = wording.title(label)
            self.check_unchanged()
            self._hear(ranks, shares)
            with self.on_stream():
                return self.route(ranks, shares)

    def _hear(self, ranks: tuple[int, ...], shares: Sequence[Share]) -> None:
        plan = self.plan
        if plan.motion == SCATTER:
            self._header = shares[ranks.index(plan.root)].header
        if plan.motion in (ALLTOALL, SCATTER):
            self._received = [share.rows[plan.member] if share.rows else 0 for share in shares]

    def route(self, ranks: tuple[int, ...], shares: Sequence[Share]) -> tuple[Span, ...] | None:
        """Stages the tensors, for the core to move through host memory."""
        framework = self.framework
        self._sources = list(map(framework.stage, self.inputs))
        wanted = self.result_specs(shares)
        self._targets = list(map(self._target, range(len(wanted)), wanted))
        sources = list(map(framework.address, self._sources)) or [0]
        targets = [(framework.address(t), r.nbytes) for t, r in zip(self._targets, wanted)]
        return tuple(Span(s, *t) for s, t in zip(sources, targets or [(0, 0)] * len(sources)))

    def result_specs(self, shares: Sequence[Share]) -> list[Result]:
        plan, rows = self.plan, [sum(self._received)]
        if plan.motion in (ALLGATHER, GATHER):
            rows = list(map(sum, zip(*(share.rows for share in shares))))
        return plan.results(rows, self._header) if plan.has_result else []

    def _target(self, index: int, wanted: Result) -> Tensor:
        framework = self.framework
        if self.plan.in_place:
            source = self._sources[index]
            if framework.address(source) != framework.address(self.originals[index]):
                return source  # which is our own copy
        return framework.allocate(self.plan.prototype(wanted.spec), wanted.spec.shape)

    def check_unchanged(self) -> None:
        """The peers count on our data by now, so the error makes this rank leave the job."""
        try:
            for tensor, spec in zip(self.inputs, self.plan.specs):
                if (found := self.framework.describe(tensor, False)) != spec:
                    raise ValueError(f"It was {spec}, and is now {found}.")
                self.framework.extent(tensor)
        except ValueError as error:
            raise HorovodInternalError(wording.resized(self.title, f" {error}")) from None

    def deliver(self) -> None:
        with self._lock, self.on_stream():
            try:
                if not self.is_abandoned:
                    self._results = self.place_results()
            except ValueError as cause:
                self._error = HorovodInternalError(wording.undeliverable(self.title, cause))
            self._sources, self._targets = [], []

    def place_results(self) -> list[Tensor]:
        plan = self.plan
        if plan.motion == SCATTER:
            return [plan.place(target, self._header) for target in self._targets]
        pairs = zip(self._targets, self.originals)
        results = [self.framework.deliver(*pair, plan.in_place) for pair in pairs]
        return [*results, plan.counts(self._received)] if plan.kind == ALLTOALL else results

    def has_arrived(self) -> bool:
        """For an op that has ended: whether its results may be read without `results`."""
        return True

    def results(self) -> list[Tensor]:
        if self._error:
            raise self._error
        return self._results
