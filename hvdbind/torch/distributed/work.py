"""One of our handles as torch's Work, which fills the outputs that its caller has brought."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.contract.engine import NotifyingHandle
from hvdbind.torch.distributed import series
from hvdbind.torch.distributed.streams import Delivery
from hvdbind.torch.dynamo import eager_only
from hvdbind.training.rules import overlap_pays

dist: Any = torch.distributed
c10d: Any = dist.distributed_c10d
Finish = Callable[[list[Tensor]], object]  # puts an op's results into its outputs

POLL_SECONDS = 0.0005
MOST_THREADS = 4096

# A future's callbacks may start further ops and wait for them, so each may need a thread.
_completing = ThreadPoolExecutor(MOST_THREADS, "hvdbind future")


def seconds_in(timeout: timedelta) -> float:
    """To torch, zero means no limit."""
    return timeout.total_seconds() or math.inf


class Origin(NamedTuple):
    """What a future's callbacks are named after."""

    op: object
    job: object


class Work(dist.Work):
    sources: Sequence[int] = ()  # the sender of a message, as a rank of the group, once it is known
    is_claimed = False  # by a wait, or by a future

    def __init__(
        self, handle: NotifyingHandle, outputs: Sequence[Tensor], finish: Finish | None,
        origin: Origin, inputs: Sequence[Tensor],
    ) -> None:  # fmt: skip
        super().__init__()
        self._handle, self._outputs, self._finish = handle, list(outputs), finish
        self._origin = origin
        tensors = outputs or inputs  # as in a gather, where only the root has outputs
        self._delivery = Delivery(tensors) if any(each.is_cuda for each in tensors) else None
        self._lock = threading.RLock()
        self._future: Any = None
        self._has_ended = False

    def finish_unasked(self, unfinished: set[Work]) -> None:
        """Fills the outputs when the op ends, awaited or not. Until then it is in that set."""

        def finish() -> None:
            with suppress(Exception):  # which a wait raises again
                self._settle()
            unfinished.discard(self)

        unfinished.add(self)
        self._handle.when_done(finish)

    def _settle(self) -> None:
        """One thread at a time, since a handle makes its results in the wait."""
        with self._lock:
            if self._has_ended:
                return
            with self._delivery.aside() if self._delivery else nullcontext():
                results = self._handle.wait()
                if self._finish:
                    self._finish(results)
            self._finish, self._has_ended = None, True

    @eager_only
    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while deadline and not self._handle.poll():
            if time.monotonic() > deadline:
                raise RuntimeError(f"The wait has timed out after {timeout}. The op goes on.")
            time.sleep(POLL_SECONDS)
        self._settle()
        self.is_claimed = True
        if self._delivery:
            self._delivery.rejoin()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        """From then on the outputs may be used without a wait, unless the op has failed."""
        if not self._handle.poll():
            return False
        return bool(self.exception() or not self._delivery or self._delivery.has_arrived())

    def exception(self) -> Exception | None:
        try:
            if self._handle.poll():
                self._settle()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        if not self.sources:
            raise RuntimeError("Only the work of a recv has a source rank.")
        return self.sources[0]

    _source_rank = source_rank

    @eager_only
    def get_future(self) -> Any:
        if self._future is None:
            self.is_claimed = True
            future = self._delivery.new_future() if self._delivery else torch.futures.Future()
            # DDP crashes on a future that holds an exception, unless it is the result of `then`.
            self._future = future.then(lambda done: done.value())
            series.of_future[self._future] = series.Series(str(self._origin.op), self._origin.job)
            if self._handle.poll() or self._is_better_waited_for():
                self._complete(future)
            else:
                self._handle.when_done(lambda: _completing.submit(self._complete, future))  # type: ignore[arg-type]
        return self._future

    def _is_better_waited_for(self) -> bool:
        """In a backward pass, on a host with no core to spare for a thread of the engine's."""
        in_backward = torch._C._current_graph_task_id() >= 0
        return in_backward and not overlap_pays(not self._delivery)

    def _complete(self, future: Any) -> None:
        with self._delivery.aside() if self._delivery else nullcontext():
            try:
                self._settle()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._outputs)


class Batch(dist.Work):
    """Several works as one."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self.works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self.works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self.works])
