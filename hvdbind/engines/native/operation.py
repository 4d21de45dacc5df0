"""This rank's side of one op: its memory, and in the end its outcome."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, cast

import numpy as np

from hvdbind import _native
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Extent, Shape, Tensor, UnscheduledFramework
from hvdbind.contract.messages import REFUSAL, Key, Request
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, BROADCAST
from hvdbind.contract.transport import Span
from hvdbind.control.naming import title
from hvdbind.engines.native.aliasing import MemoryInUse
from hvdbind.engines.native.signature import Signature, plan_id

if TYPE_CHECKING:
    from hvdbind.engines.native.plan import Plan

Drive = Callable[["Operation"], None]  # makes progress until the op is done


class Share(NamedTuple):
    """What a member tells the others of its tensors."""

    rows: tuple[int, ...] = ()  # the counts that may differ between ranks
    card: tuple[str, str] | None = None  # the fields of a Card, unless the others know them
    flag: bool | None = None


class Operation:
    """An op that moves no tensors, such as a barrier."""

    __slots__ = ("_callbacks", "_drive", "done", "error", "key", "recent", "results", "signature")

    is_users = True  # so that it is an error to reuse its name while it is in flight
    is_aliased = False  # whether it shares memory with another op in flight

    def __init__(self, key: Key, signature: Signature, drive: Drive | None = None) -> None:
        self.key = key
        self.signature = signature
        self.done = False
        self.error: str | None = None
        self.results: list[Tensor] = []
        self.recent: dict[Key, float] | None = None  # names that are free once the op's end is seen
        self._drive = drive
        self._callbacks: list[Callable[[], None]] = []

    @property
    def title(self) -> str:
        return title(self.key, self.signature.kind)

    def request(self, alone: bool) -> Request:
        """A small allreduce that is `alone` in its message takes its data along, to save a wait."""
        return Request(self.key, self.signature.kind, plan_id(self.signature))

    def hear(self, values: dict[int, Any]) -> None:
        """Takes those of everyone's requests."""

    def release(self) -> None:
        """Gives up its claims on memory."""

    def finish(self, error: str | None) -> None:
        self.error = error
        self.done = True
        if self._callbacks:
            self._notify()

    def when_done(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.done:
            self._notify()

    def _notify(self) -> None:
        """Two threads may get here at once, and `pop` gives each callback to one of them."""
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()

    def poll(self) -> bool:
        if (done := self.done) and self.recent:
            self.recent.clear()
        return done

    def wait(self) -> list[Tensor]:
        if not self.done and self._drive:
            self._drive(self)
        if self.recent:
            self.recent.clear()
        if self.error:
            raise HorovodInternalError(self.error)
        return self.results


class Agreement(Operation):
    """Every rank says the same, and adds a number. The result is that of the last one to come."""

    __slots__ = ("number",)
    number: int

    def request(self, alone: bool) -> Request:
        return super().request(alone)._replace(values={0: self.number})

    def hear(self, values: dict[int, Any]) -> None:
        self.results = list(values.values())


class Refusal(Operation):
    """Stands for an op that this rank could not submit, so that the other members' fail too."""

    __slots__ = ("_reason",)

    is_users = False

    def __init__(self, key: Key, reason: str) -> None:
        super().__init__(key, Signature(REFUSAL))
        self._reason = reason

    def request(self, alone: bool) -> Request:
        return Request(self.key, REFUSAL, self._reason)


class TensorOperation(Operation):
    __slots__ = (
        "_addresses",
        "_extents",
        "_memory",
        "is_aliased",
        "is_flagged",
        "plan",
        "rows",
        "sources",
        "spans",
        "targets",
        "tensors",
    )

    def __init__(
        self, plan: Plan, key: Key, tensors: Sequence[Tensor], drive: Drive,
        memory: MemoryInUse | None = None,
    ) -> None:  # fmt: skip
        """`memory` is for an op whose tensors may be those of another."""
        Operation.__init__(self, key, plan.signature, drive)
        self.plan, self.tensors, self.is_flagged = plan, tensors, False
        self.sources: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.spans: list[Span] = []
        self._addresses: list[int] = []  # of the sources
        self._memory = memory
        self._extents = [] if memory is None else self._measure()
        self.rows = plan.splits
        if plan.kind == ALLGATHER:
            self.rows = tuple(spec.shape[0] for spec in plan.specs)
        # Before staging, or an op that ends meanwhile could leave a copy out of date unnoticed.
        self.is_aliased = memory is not None and memory.claim(self._extents, plan.in_place)
        try:
            self.stage()
        except BaseException:
            self.release()
            raise

    def _measure(self) -> list[Extent]:
        return list(map(cast(UnscheduledFramework, self.plan.framework).extent, self.tensors))

    def release(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            memory.release(self._extents)

    def is_contended(self) -> bool:
        return self._memory is not None and self._memory.is_contended(self._extents)

    def stage(self) -> None:
        plan = self.plan
        self.sources = list(map(plan.framework.stage, self.tensors))
        self._addresses = list(map(plan.framework.address, self.sources))
        if plan.kind not in (ALLREDUCE, BROADCAST):
            return
        if plan.has_no_result or (plan.in_place and not self.is_contended()):
            self.targets, results = self.sources, self._addresses
        else:
            shapes = [spec.shape for spec in plan.specs]
            self.targets = list(map(plan.framework.allocate, self.sources, shapes))
            results = list(map(plan.framework.address, self.targets))
        self.spans = list(map(Span, self._addresses, results, plan.sizes))

    def refresh(self) -> None:
        """Reads the inputs again if another op may have written to them, or if they have moved."""
        if self._memory is not None and (self.is_contended() or self._has_moved()):
            self.check_unchanged()
            self.stage()

    def _has_moved(self) -> bool:
        """Holding a storage does not keep `resize_` from freeing its memory."""
        return list(map(self.plan.framework.address, self.sources)) != self._addresses

    def check_unchanged(self) -> None:
        """The peers count on our data by now, so the error makes this rank leave the job."""
        try:
            for tensor, spec in zip(self.tensors, self.plan.specs):
                if (found := self.plan.framework.describe(tensor, False)) != spec:
                    raise ValueError(f"It was {spec}, and is now {found}.")
            self._measure()
        except ValueError as error:
            raise self.resized(str(error)) from None

    def resized(self, detail: str) -> HorovodInternalError:
        return HorovodInternalError(
            f"a tensor of {self.title} was resized while the op was in flight. {detail} "
            "Synchronize the op first."
        )

    def place_result(self, index: int, shape: Shape) -> tuple[int, int]:
        """Allocates the next result. Returns the addresses of source and target."""
        framework = self.plan.framework
        self.targets.append(framework.allocate(self.sources[index], shape))
        return self._addresses[index], framework.address(self.targets[-1])

    def request(self, alone: bool) -> Request:
        payload = None
        if alone and self.plan.has_payload and not (self.is_contended() or self._has_moved()):
            payload = _native.gather(self.spans)
        rows, flag = self.rows, self.plan.flag
        return self.plan.request(self.key, (rows or flag) and (rows, None, flag), payload)

    def hear(self, values: dict[int, Any]) -> None:
        if self.plan.flag is not None:
            self.is_flagged = any(Share(*fields).flag for fields in values.values())

    def note_received(self, me: int, splits: list[tuple[int, ...]]) -> list[int]:
        """The rows that each member of an alltoall sends here, which are its second result."""
        received = [sent[me] for sent in splits]
        dtype = np.int32 if max(received) <= np.iinfo(np.int32).max else np.int64
        self.results.append(self.plan.framework.from_numpy(np.array(received, dtype)))
        return received

    def deliver(self) -> None:
        if self.plan.has_no_result:
            return
        deliver, in_place = self.plan.framework.deliver, self.plan.in_place
        self.results[:0] = map(deliver, self.targets, self.tensors, repeat(in_place))

    def _try_to_deliver(self) -> str | None:
        try:
            self.deliver()
        except ValueError as cause:
            return self.undeliverable(cause)
        return None

    def undeliverable(self, cause: ValueError) -> str:
        return f"{self.title} cannot write to its tensor: {cause}."

    def finish(self, error: str | None) -> None:
        error = error or self._try_to_deliver()
        self.release()
        Operation.finish(self, error)

    def wait(self) -> list[Tensor]:
        """A tensor whose memory was replaced during the op may hold half of a result."""
        results = Operation.wait(self)
        if self._extents and self.plan.in_place and self._extents != (now := self._measure()):
            self._extents, self.results = now, []
            self.error = self._try_to_deliver()
            return Operation.wait(self)
        return results
