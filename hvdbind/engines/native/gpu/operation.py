"""An op on GPU tensors. Its route is chosen once all members have said which card they are on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvdbind.contract.device import Communicator
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.contract.messages import Key, Request
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER, rows_of_each
from hvdbind.contract.transport import Context
from hvdbind.engines.native.aliasing import MemoryInUse
from hvdbind.engines.native.gpu.router import Router
from hvdbind.engines.native.operation import (
    Drive,
    Operation,
    Share,
    TensorOperation,
)

if TYPE_CHECKING:
    from hvdbind.engines.native.plan import Plan


class GpuOperation(TensorOperation):
    """It is done once its work is queued. The caller's stream then waits for that work."""

    __slots__ = ("_order", "_originals", "_router")

    def __init__(
        self, plan: Plan, key: Key, tensors: Sequence[Tensor], drive: Drive,
        memory: MemoryInUse | None, router: Router,
    ) -> None:  # fmt: skip
        self._router, self._originals = router, tensors
        self._order = router.library.stream_order(tensors)
        super().__init__(plan, key, self._order.tensors, drive, memory)

    def stage(self) -> None:
        """Put off until `move_on_device` has found that it is needed."""

    def refresh(self) -> None:
        """Memory that has moved is being filled on the caller's stream, which ours is not after."""
        if self._memory is not None:
            self.check_unchanged()
            if self._measure() != self._extents:
                raise self.resized("Its memory has moved.")

    def request(self, alone: bool) -> Request:
        card = self._router.news(self.plan.ranks, self._order.card)
        share = self.rows, card and tuple(card), self.plan.flag
        return self.plan.request(self.key, share if any(share) else None, None)

    def move_on_device(self, context: Context, me: int, shares: list[Share]) -> bool:
        """If it cannot, it stages the tensors for the host transport. All members decide alike."""
        plan, order, watchdog = self.plan, self._order, self._router.watchdog
        hows = plan.reductions if plan.kind in (ALLREDUCE, REDUCESCATTER) else []
        communicator = self._router.route(context, plan.ranks, shares, hows, order)
        with order.stream():
            if communicator:
                with watchdog.watching(self.title, plan.ranks, order):
                    self.targets = self._move(communicator, me, [share.rows for share in shares])
            else:
                super().stage()
                watchdog.wait_for(order.mark())
        return communicator is not None

    def _move(self, nccl: Communicator, me: int, rows: list[tuple[int, ...]]) -> list[Tensor]:
        plan, tensors = self.plan, self.tensors
        kind, hows = plan.kind, plan.reductions
        in_place = plan.in_place and not self.is_contended()
        if kind == ALLREDUCE:
            fused = {how: [t for t, h in zip(tensors, hows) if h == how] for how in set(hows)}
            sums = {h: iter(nccl.allreduce(fused[h], h, in_place)) for h in dict.fromkeys(hows)}
            return [next(sums[how]) for how in hows]
        if kind == BROADCAST:
            return [nccl.broadcast(t, plan.ranks.index(plan.root), in_place) for t in tensors]
        if kind == ALLGATHER:
            return list(map(nccl.allgather, tensors, zip(*rows)))
        if kind == REDUCESCATTER:
            shares = (rows_of_each(shape[0], len(rows)) for _, shape, _ in plan.specs)
            return list(map(nccl.reducescatter, tensors, shares, hows))
        return [nccl.alltoall(tensors[0], rows[me], self.note_received(me, rows))]

    def deliver(self) -> None:
        with self._order.stream():
            super().deliver()
        self.sources, self.targets = [], []

    def poll(self) -> bool:
        if done := Operation.poll(self):
            self._order.hand_back(self.results)
        return done

    def wait(self) -> list[Tensor]:
        results = Operation.wait(self)
        self._order.hand_back(results)
        if self.plan.in_place:
            self.results = list(map(self._return_to, self._originals, results))
        return self.results

    def _return_to(self, original: Tensor, result: Tensor) -> Tensor:
        """A tensor whose memory was replaced during the op gets a copy, on the caller's stream."""
        framework = self.plan.framework
        if framework.address(original) == framework.address(result):
            return original
        try:
            return framework.deliver(result, original, True)
        except ValueError as cause:
            raise HorovodInternalError(self.undeliverable(cause)) from None
