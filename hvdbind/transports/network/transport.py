"""The Transport interface over the hub's log and a wire."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.transport import Mover, RankLost, Reduction, Span, Turn
from hvdbind.transports.network.log import NetworkLog
from hvdbind.transports.network.watch import Watch
from hvdbind.transports.network.wire import WireBroken

EXPLAIN_SECONDS = 1.0  # for the hub to say who has gone, once a connection has broken
PARTING_SECONDS = 2.0
PAYLOAD_BUDGET = 64 << 10  # every payload goes through the hub to every rank


class Network:
    def __init__(
        self, name: str, address: str, size: int, log: NetworkLog, watch: Watch, mover: Mover,
        resources: ExitStack,
    ) -> None:  # fmt: skip
        self.name, self.address = name, address
        self.payload_bytes = min(4097, PAYLOAD_BUDGET // size**2)
        self._log, self._watch, self._mover, self._resources = log, watch, mover, resources
        self.post, self.flush, self.read = log.post, log.flush, log.read
        self.position, self.is_gone = log.position, log.is_gone
        self.wait, self.doze, self.nudge = log.wait, log.doze, log.nudge

    def post_alike(self, header: bytes, span: Span, nbytes: int, how: Reduction) -> None:
        """Beside a trip to the hub, there is nothing to save."""

    def allreduce(self, turn: Turn, spans: list[Span], how: Reduction) -> None:
        self._take(turn, self._mover.allreduce, spans, how)

    def broadcast(self, turn: Turn, spans: list[Span], root_index: int) -> None:
        self._take(turn, self._mover.broadcast, spans, root_index)

    def allgather(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        self._take(turn, self._mover.allgather, source, target, sizes)

    def reducescatter(
        self, turn: Turn, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None:
        self._take(turn, self._mover.reducescatter, source, target, sizes, how)

    def alltoall(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        self._take(turn, self._mover.alltoall, source, target, sizes)

    def _take(self, turn: Turn, collective: Callable[..., None], *arguments: Any) -> None:
        """A rank whose turn fails leaves the job: it cannot know what the wire still holds."""
        self._log.check()
        ranks, serial, _ = turn
        self._watch.begin(ranks, serial)
        try:
            collective((ranks, serial, partial(self._watch.on_delay, turn)), *arguments)
        except (RankLost, WireBroken) as error:
            self._log.wait_for(lambda: self._watch.lost(turn) is not None, EXPLAIN_SECONDS)
            if (lost := self._watch.lost(turn)) is None:
                self._leave(f"a connection to another rank has broken ({error}).")
                raise HorovodInternalError(self._log.failure) from None
            self._leave(f"rank {lost} has died or dropped out in the middle of a transfer.")
            raise RankLost(lost) from None
        except BaseException as error:
            self._leave(str(error) or repr(error))
            raise
        self._watch.finish()

    def _leave(self, reason: str) -> None:
        self._log.close(reason)
        self._resources.close()

    def close(self) -> None:
        if not self._log.failure:
            self._watch.see_peers_through(PARTING_SECONDS)
        self._leave("Horovod has been shut down.")
