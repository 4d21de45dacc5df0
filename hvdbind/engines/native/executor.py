"""Holds this rank's ops in flight, and carries out the matcher's verdicts on them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Callable

from hvdbind.contract.transport import RankLost, Transport
from hvdbind.engines.native import report
from hvdbind.engines.native.matcher import Match
from hvdbind.engines.native.messages import Key, Signature, lost_in_transfer, ranks_in, title
from hvdbind.engines.native.operation import Operation, TensorOperation
from hvdbind.engines.native.recorder import Recorder
from hvdbind.engines.native.transfers import Batch, reduce_payloads, transfer

OnDelay = Callable[[tuple[int, ...], int, Sequence[tuple[Key, Signature]], int], None]
"""Hears the ranks, serial and ops of a transfer, and the rank that keeps it waiting."""


class Executor:
    def __init__(self, transport: Transport, rank: int, on_delay: OnDelay) -> None:
        self.in_flight: dict[Key, Operation] = {}
        self._transport = transport
        self._rank = rank
        self._on_delay = on_delay
        self._moving: Batch = []  # kept after a failure, as a library may still hold its memory

    def admit(self, operation: Operation) -> None:
        """Any thread may call it."""
        if self.in_flight.setdefault(operation.key, operation) is not operation:
            raise ValueError(
                f"Duplicate name: {title(operation.key, operation.signature)} is still in flight. "
                "Wait for it first, or give this op another name."
            )

    def carry_out(self, verdicts: list[Match], recorder: Recorder | None) -> None:
        """Ops that one message made ready are fused: every rank sees the same messages."""
        batches: dict[int, Batch] = {}
        moving_nothing = []
        for match in verdicts:
            arrival = match.arrivals.get(self._rank)
            if arrival is None or isinstance(arrival[1], str):
                continue
            operation = self.in_flight[match.key]
            if match.error or not isinstance(operation, TensorOperation):
                moving_nothing.append((operation, match))
            elif reduce_payloads(operation, match):
                self._finish(operation, None)
            else:
                batches.setdefault(match.present, []).append((operation, match))
        for present, batch in batches.items():
            recording = recorder and recorder.during(report.TRANSFERRING, ops=len(batch))
            with recording or nullcontext():
                lost = self._transfer(ranks_in(present), batch)
            for operation, match in batch:
                self._finish(operation, lost_in_transfer(match.title, lost.rank) if lost else None)
        for operation, match in moving_nothing:
            operation.hear(match.arrivals)
            self._finish(operation, match.error)

    def _transfer(self, ranks: tuple[int, ...], batch: Batch) -> RankLost | None:
        serial, ops = batch[0][1].serial, [(op.key, op.signature) for op, _ in batch]
        turn = ranks, serial, partial(self._on_delay, ranks, serial, ops)
        self._moving = batch
        try:
            transfer(self._transport, turn, self._rank, batch)
        except RankLost as lost:
            return lost
        self._moving = []
        return None

    def _finish(self, operation: Operation, error: str | None) -> None:
        """Frees the name first: a caller that sees the op done may reuse it at once."""
        del self.in_flight[operation.key]
        try:
            operation.finish(error)
        finally:
            if not operation.done:
                operation.finish(f"The result of {operation.key[2]!r} could not be delivered.")

    def fail_all(self, error: str) -> None:
        with suppress(KeyError):
            while True:
                self.in_flight.popitem()[1].finish(error)
