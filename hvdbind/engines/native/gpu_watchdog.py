"""Watches the ops that are queued on a GPU, where NCCL would wait for ever without a word.

It has a thread of its own, since every other one may be blocked behind such an op. The only way to
unblock them is to abort NCCL, after which the streams go on with garbage. So a job that cannot roll
back ends its process instead, before the program can save that garbage.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable

from hvdbind.bootstrap import settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import lowest, mask_of, name_ranks
from hvdbind.engines.native.stalls import Ages, Wait
from hvdbind.engines.native.wording import Wording, needs_rank
from hvdbind.transports.nccl import Mark, StreamOrder

if TYPE_CHECKING:
    from hvdbind._native import Engine

TICK_SECONDS = 0.05
POLL_SECONDS = 0.00005
GRACE_SECONDS = 1.0  # in which the news that a rank has left gets to the others
EVERYONE = -1  # as a mask


@dataclass(eq=False)
class _Queued:
    title: str
    ranks: tuple[int, ...]
    ready: Mark  # passed when this rank's GPU has come to the op
    done: Mark | None = None  # None while the call that queues it has not returned


class Watchdog:
    def __init__(
        self, core: Engine, rank: int, limits: settings.StallLimits, abort: Callable[[], None]
    ) -> None:
        self._core, self._rank, self._abort = core, rank, abort
        self._wording = Wording(rank)
        self._ages = Ages(rank, limits, dict, None)
        self._is_elastic = settings.is_elastic()
        self._queue: deque[_Queued] = deque()
        self._latest: _Queued | None = None
        self._lost_since: float | None = None
        self._failure: str | None = None
        self._closed = False
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hvdbind watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, title: str, ranks: tuple[int, ...], order: StreamOrder) -> Iterator[None]:
        """Around the calls that queue an op. They too can block, as NCCL connects lazily."""
        self._check()
        self._latest = queued = _Queued(title, ranks, order.mark())
        self._queue.append(queued)
        try:
            yield
        finally:
            queued.done = order.mark()

    def wait_for(self, mark: Mark) -> None:
        """It polls, so that its caller lets go of the engine after a failure."""
        while not (mark.is_passed() or self._failure):
            time.sleep(POLL_SECONDS)
        self._check()

    def drain(self) -> None:
        """Returns once every op so far is known to have given a whole result."""
        if self._latest:  # looked at again, as a rank may have been lost since
            self._queue.append(self._latest)
        while self._queue and not self._failure:
            self._hurry.set()
            time.sleep(10 * POLL_SECONDS)
        self._check()

    def close(self) -> None:
        with suppress(HorovodInternalError):  # which has been logged
            self._latest = None
            self.drain()
        self._closed = True
        self._hurry.set()
        self._thread.join()

    def lost_ranks(self) -> int:
        """Those that have gone without shutting down, or EVERYONE if this rank has dropped out."""
        return EVERYONE if self._core.failure() else self._core.departures().lost

    def _check(self) -> None:
        if self._failure:
            raise HorovodInternalError(self._failure)

    def _run(self) -> None:
        try:
            while not self._closed:
                self._hurry.wait(TICK_SECONDS)
                self._hurry.clear()
                self._look()
        except HorovodInternalError as error:
            self._give_up(str(error))
        except RuntimeError as error:  # CUDA's, which the program's next call meets too
            self._leave(f"the GPU has failed: {error}")

    def _look(self) -> None:
        while self._queue:
            oldest = self._queue[0]
            is_done = oldest.done is not None and oldest.done.is_passed()
            if lost := self._lost(oldest, is_done):
                self._suspect(oldest, lost)
                return
            self._lost_since = None
            if not is_done:
                self._ages.check([self._wait_of(oldest)])
                return
            self._queue.popleft()

    def _lost(self, op: _Queued, is_done: bool) -> int:
        """In an elastic job an op may have ended only because a peer aborted, whatever its set."""
        if self._is_elastic:
            return self.lost_ranks()
        lost = 0 if is_done else self.lost_ranks()
        return lost if lost in (0, EVERYONE) else lost & mask_of(op.ranks)

    def _suspect(self, op: _Queued, lost: int) -> None:
        self._lost_since = self._lost_since or time.monotonic()
        if time.monotonic() > self._lost_since + GRACE_SECONDS:
            if failure := self._core.failure():
                why = self._wording.of_the_rank(failure)
                raise HorovodInternalError(f"{op.title} cannot end. {why}")
            raise HorovodInternalError(needs_rank(op.title, lowest(lost)))

    def _wait_of(self, op: _Queued) -> Wait:
        if op.ready.is_passed():
            awaited = f"NCCL, among {name_ranks(op.ranks)},"
        else:
            awaited = f"the GPU of rank {self._rank}, which is busy with earlier work,"
        return Wait(op, [op.title], awaited, 1 << self._rank)

    def _give_up(self, cause: str) -> None:
        if not self._is_elastic:
            _log_error(f"rank {self._rank} ends, as its GPU waits in NCCL: {cause}")
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)
        _log_error(f"rank {self._rank} aborts NCCL, and its tensors may now hold garbage: {cause}")
        self._leave(cause)
        time.sleep(GRACE_SECONDS)  # so that no peer takes the end of an op for a result
        self._abort()

    def _leave(self, cause: str) -> None:
        self._failure = self._wording.dropped_out(cause)
        self._core.drop_out(self._failure)


def _log_error(text: str) -> None:
    logging.getLogger("hvdbind").error("hvdbind: %s", text)
