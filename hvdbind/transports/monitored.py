"""A transport across hosts, whose delays and failures are traced to a rank or a link."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.transport import Context, RankLost, Reduction, Span, Transport
from hvdbind.control.failure_detector import FailureDetector
from hvdbind.control.store import Store
from hvdbind.transports.point_to_point import LibraryError

EXPLAIN_SECONDS = 1.0  # for the coordinator to say who has gone, once a connection has broken
PARTING_SECONDS = 2.0


class MonitoredTransport:
    def __init__(
        self, inner: Transport, store: Store, detector: FailureDetector, resources: ExitStack
    ) -> None:
        self._inner, self._store = inner, store
        self._detector, self._resources = detector, resources

    def allreduce(self, context: Context, spans: list[Span], how: Reduction) -> None:
        self._run(context, self._inner.allreduce, spans, how)

    def broadcast(self, context: Context, spans: list[Span], root_index: int) -> None:
        self._run(context, self._inner.broadcast, spans, root_index)

    def allgather(self, context: Context, source: int, target: int, sizes: list[int]) -> None:
        self._run(context, self._inner.allgather, source, target, sizes)

    def reducescatter(
        self, context: Context, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None:
        self._run(context, self._inner.reducescatter, source, target, sizes, how)

    def alltoall(self, context: Context, source: int, target: int, sizes: list[int]) -> None:
        self._run(context, self._inner.alltoall, source, target, sizes)

    def _run(self, context: Context, collective: Callable[..., None], *arguments: Any) -> None:
        """A rank whose transfer fails leaves the job: the library may still hold part of it."""
        self._store.check()
        self._detector.begin(context.ranks, context.serial)
        try:
            collective(
                context._replace(on_delay=partial(self._detector.on_delay, context)), *arguments
            )
        except (RankLost, LibraryError) as error:
            self._store.wait_for(lambda: self._detector.lost(context) is not None, EXPLAIN_SECONDS)
            if (lost := self._detector.lost(context)) is None:
                self._leave(f"a connection to another rank has broken ({error}).")
                raise HorovodInternalError(self._store.failure) from None
            self._leave(f"rank {lost} has died or dropped out in the middle of a transfer.")
            raise RankLost(lost) from None
        except BaseException as error:
            self._leave(str(error) or repr(error))
            raise
        self._detector.finish()

    def _leave(self, reason: str) -> None:
        self._store.close(reason)
        self._resources.close()

    def close(self) -> None:
        if not self._store.failure:
            self._detector.see_peers_through(PARTING_SECONDS)
        self._leave("Horovod has been shut down.")
