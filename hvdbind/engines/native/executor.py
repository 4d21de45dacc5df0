"""Holds this rank's ops in flight, and carries out the matcher's responses on them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Callable

from hvdbind import _native
from hvdbind.contract.messages import DIED, Batch, Key, Response
from hvdbind.contract.transport import Context, RankLost, Transport
from hvdbind.control.naming import needs_rank, ranks_in
from hvdbind.engines.native.diagnostics import report
from hvdbind.engines.native.diagnostics.mismatch import Explanation
from hvdbind.engines.native.diagnostics.recorder import Recorder
from hvdbind.engines.native.operation import Operation, TensorOperation
from hvdbind.engines.native.transfers import Ready, transfer

OnDelay = Callable[[tuple[int, ...], int, Callable[[], Sequence[str]], int], None]
"""Hears the ranks, serial and titles of a transfer, and the rank that keeps it waiting."""


class Executor:
    def __init__(
        self, transport: Transport, rank: int, size: int,
        on_delay: OnDelay, submit: Callable[[Operation], None],
    ) -> None:  # fmt: skip
        self.in_flight: dict[Key, Operation] = {}
        self._transport = transport
        self._rank, self._all = rank, (1 << size) - 1
        self._on_delay, self._submit = on_delay, submit
        self._moving: list[Ready] = []  # kept after a failure, as a library may hold their memory

    def carry_out(self, batch: Batch, recorder: Recorder | None) -> None:
        moving, moving_nothing = [], []
        for response in batch.responses:
            operation = self.in_flight[response.key]
            if response.error or response.plans or not isinstance(operation, TensorOperation):
                moving_nothing.append((operation, response))
                continue
            operation.refresh()
            if response.values:
                operation.hear(response.values)
            if response.payloads:
                _native.reduce(operation.spans, response.payloads, operation.plan.reductions[0])
                self._finish(operation, None)
            else:
                moving.append(Ready(operation, response.values or {}))
        if moving:
            recording = recorder and recorder.during(report.TRANSFERRING, ops=len(moving))
            with recording or nullcontext():
                lost = self._transfer(ranks_in(batch.present & self._all), batch.serial, moving)
            for operation, _ in moving:
                error = needs_rank(operation.title, lost.rank, DIED) if lost else None
                self._finish(operation, error)
        for operation, response in moving_nothing:
            self._settle(operation, response, batch.present)

    def _settle(self, operation: Operation, response: Response, present: int) -> None:
        if response.plans:
            explanation = Explanation(operation, response.plans, present, self._rank)
            explanation.when_done(lambda: self._finish(operation, explanation.conclusion()))
            self._submit(explanation)
        else:
            operation.hear(response.values or {})
            self._finish(operation, response.error)

    def _transfer(self, ranks: tuple[int, ...], serial: int, ops: list[Ready]) -> RankLost | None:
        def titles() -> list[str]:
            return [operation.title for operation, _ in ops]

        context = Context(ranks, serial, partial(self._on_delay, ranks, serial, titles))
        self._moving = ops
        try:
            transfer(self._transport, context, self._rank, ops)
        except RankLost as lost:
            return lost
        self._moving = []
        return None

    def _finish(self, operation: Operation, error: str | None) -> None:
        """Frees the name first: a caller that sees the op done may reuse it at once."""
        if self.in_flight.pop(operation.key, None) is None:
            return
        try:
            operation.finish(error)
        finally:
            if not operation.done:
                operation.finish(f"The result of {operation.key.name!r} could not be delivered.")

    def fail_all(self, error: str) -> None:
        with suppress(KeyError):
            while True:
                self.in_flight.popitem()[1].finish(error)
