"""An op on GPU tensors. Its route is chosen once all members have said which card they are on."""

from __future__ import annotations

from typing import Callable

from hvdbind.contract.device import DeviceMover, DeviceTransport, Ticket
from hvdbind.contract.engine import Request
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER
from hvdbind.contract.transport import Turn
from hvdbind.engines.native.messages import Arrival
from hvdbind.engines.native.operation import Operation, TensorOperation, reduction, scattered_rows


class DeviceOperation(TensorOperation):
    __slots__ = ("_device", "_ticket")

    def __init__(
        self,
        request: Request,
        drive: Callable[[Operation], None],
        device: DeviceTransport,
        ticket: Ticket,
    ) -> None:
        self._device, self._ticket = device, ticket
        super().__init__(request, drive)

    def stage(self) -> None:
        """Put off until `move_on_device` has found that it is needed."""

    def arrival(self, room: int) -> Arrival:
        return self.key, self.signature, self.rows, self._ticket.card

    def move_on_device(self, turn: Turn, me: int, arrivals: list[Arrival]) -> bool:
        """If it cannot, it stages the tensors for the host transport. All members decide alike."""
        request = self.request
        cards = tuple(card for *_, card in arrivals if isinstance(card, str))
        reduces = request.kind in (ALLREDUCE, REDUCESCATTER)
        hows = [reduction(request, dtype) for dtype, _, _ in request.specs if reduces]
        possible = len(set(cards)) == len(arrivals) > 1 and all(map(self._device.can_reduce, hows))
        with self._ticket.stream():
            if possible:
                rows = [arrival[2] for arrival in arrivals]
                self.targets = self._move(self._device.team(turn, cards), turn[0], me, rows)
            else:
                super().stage()
        return possible

    def _move(
        self, team: DeviceMover, ranks: tuple[int, ...], me: int, rows: list[tuple[int, ...]]
    ) -> list[Tensor]:
        request = self.request
        kind, tensors = request.kind, request.tensors
        hows = [reduction(request, dtype) for dtype, _, _ in request.specs]
        if kind == ALLREDUCE:
            fused = {
                how: iter(team.allreduce([t for t, h in zip(tensors, hows) if h == how], how))
                for how in dict.fromkeys(hows)
            }
            return [next(fused[how]) for how in hows]
        if kind == BROADCAST:
            return [team.broadcast(tensor, ranks.index(request.root)) for tensor in tensors]
        if kind == ALLGATHER:
            return [team.allgather(tensor, counts) for tensor, counts in zip(tensors, zip(*rows))]
        if kind == REDUCESCATTER:
            shares = (scattered_rows(shape[0], len(ranks)) for _, shape, _ in request.specs)
            return list(map(team.reducescatter, tensors, shares, hows))
        return [team.alltoall(tensors[0], rows[me], self.note_received(me, rows))]

    def deliver(self) -> None:
        with self._ticket.stream():
            super().deliver()

    def poll(self) -> bool:
        if done := self.done:
            self._ticket.hand_back(self.results)
        return done

    def wait(self) -> list[Tensor]:
        results = super().wait()
        self._ticket.hand_back(results)
        return results
