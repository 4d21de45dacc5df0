"""Ops on GPU tensors: their route through NCCL or the host, and their communicators.

The ranks agree on such an op on the host, as on any other. Its route is chosen once all members
have said which card they are on. It has ended once its work is queued, and the caller's stream then
waits for that work.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import TYPE_CHECKING, Callable, NamedTuple, Union, cast

from hvdbind.bootstrap import settings
from hvdbind.contract.engine import Place
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Spec, Tensor, UnscheduledFramework
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
    Reduction,
    name_ranks,
    rows_of_each,
)
from hvdbind.engines.native import wording
from hvdbind.engines.native.gpu_watchdog import Watchdog
from hvdbind.engines.native.plans import Description
from hvdbind.engines.native.staging import Span, Staging
from hvdbind.engines.native.stalls import warn
from hvdbind.transports.nccl import Alone, Card, Communicator, Nccl, PinnedStaging, StreamOrder

if TYPE_CHECKING:
    from hvdbind._native import Engine, Share

ENDING_SECONDS = 10.0  # for communicators to end, which may wait for a peer that is still at work
POLL_SECONDS = 0.05
TEXT_BYTES = 400
CONNECTING, CONNECTED = "connecting", "connected"  # any other state is an error's text
OTHER_REDUCTION = "NCCL does only floating Sum and Average, and unscaled Sum of int32 and int64"
ALONE_SCALED = "a process set of one rank scales only floats on its card"
JOINED = "a rank has called join(), and NCCL needs all members"
SHARED_CARD = (
    "ranks share a card, though this host has one for each. "
    "Call torch.cuda.set_device(hvd.local_rank()) before making tensors"
)

Ranks = tuple[int, ...]
Mover = Union[Communicator, Alone]
Route = Union[Communicator, str]  # text says why the op is staged, if that is worth saying


class _GpuStaging(Staging):
    def __init__(
        self, plan: Description, tensors: Sequence[Tensor], blocking: bool, router: Router
    ) -> None:
        self._router, self._given = router, list(tensors)
        self._order = router.library.stream_order(tensors, blocking)
        super().__init__(plan, self._order.tensors)
        self.framework = cast(UnscheduledFramework, PinnedStaging(plan.framework))
        # The receivers of a message need not be on a GPU, so nobody may go by an earlier card.
        is_known = plan.motion != SCATTER and router.is_known(plan.ranks, self._order.card)
        self.card = "" if is_known else json.dumps(self._order.card)

    def on_stream(self) -> AbstractContextManager[None]:
        return self._order.stream()

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def check_unchanged(self) -> None:
        """Memory that has moved is being filled on the caller's stream, which ours is not after."""
        super().check_unchanged()
        if not self._copied and list(map(self.framework.extent, self.inputs)) != self.extents:
            raise HorovodInternalError(wording.resized(self.title, " Its memory has moved."))

    def route(self, ranks: Ranks, shares: Sequence[Share]) -> tuple[Span, ...] | None:
        """All members decide alike."""
        order, watchdog = self._order, self._router.watchdog
        if mover := self._router.route(self.plan, ranks, shares, order):
            with watchdog.watching(self.title, self.plan.ranks, order):
                moved = self._move(mover, [share.rows for share in shares])
            self._targets = moved if self.plan.has_result else []
            return None
        spans = super().route(ranks, shares)
        watchdog.wait_for(order.mark())
        return spans

    def _move(self, nccl: Mover, rows: list[list[int]]) -> list[Tensor]:
        plan, tensors = self.plan, self.inputs
        kind, hows, nobody = plan.kind, [each.how for each in plan.inputs], [0] * len(rows)
        root = plan.ranks.index(plan.root) if kind in (BROADCAST, REDUCE, SEND) else 0
        if kind == ALLREDUCE:
            fused = {how: [t for t, h in zip(tensors, hows) if h == how] for how in set(hows)}
            sums = {
                h: iter(nccl.allreduce(fused[h], h, plan.in_place)) for h in dict.fromkeys(hows)
            }
            return [next(sums[how]) for how in hows]
        if kind == REDUCE:
            return [nccl.reduce(tensor, how, root) for tensor, how in zip(tensors, hows)]
        if kind == REDUCESCATTER:
            shares = (rows_of_each(shape[0], len(rows)) for _, shape, _ in plan.specs)
            return list(map(nccl.reducescatter, tensors, shares, hows))
        if kind == ALLGATHER:
            return list(map(nccl.allgather, tensors, zip(*rows)))
        if kind == GATHER:
            sent = [plan.rows[0] * (rank == plan.root) for rank in plan.ranks]
            received = [each[0] for each in rows] if plan.has_result else nobody
            return [nccl.alltoall(tensors[0], sent, received)]
        if tensors and kind in (BROADCAST, SEND):
            return [nccl.broadcast(tensor, root, plan.in_place) for tensor in tensors]
        if kind == SEND:
            return [nccl.broadcast(self._order.empty(Spec.decode(self._header)), root, True)]
        own = tensors[0] if tensors else self._order.empty(Spec.decode(self._header).with_rows(0))
        return [nccl.alltoall(own, plan.rows or nobody, self._received)]

    def place_results(self) -> list[Tensor]:
        if self.plan.motion != SCATTER or (spec := Spec.decode(self._header)).device != "cuda":
            return super().place_results()
        like = self._order.empty(spec._replace(shape=(0,)))
        return [self.framework.deliver(target, like, False) for target in self._targets]

    def has_arrived(self) -> bool:
        """It asks the card, so that no stream has to wait."""
        return self._order.has_ended()

    def results(self) -> list[Tensor]:
        results = super().results()
        self._order.hand_back(results)
        if self.plan.in_place:
            self._results = list(map(self._return_to, self._given, results))
        return self._results

    def _return_to(self, given: Tensor, result: Tensor) -> Tensor:
        """A tensor whose memory was replaced during the op gets a copy, on the caller's stream."""
        if self.framework.address(given) == self.framework.address(result):
            return given
        try:
            return self.framework.deliver(result, given, True)
        except ValueError as cause:
            raise HorovodInternalError(wording.undeliverable(self.title, cause)) from None


class _Group(NamedTuple):
    ranks: Ranks
    cards: tuple[Card, ...]


class Router:
    """A communicator is for all of a process set, so `join()` never adds one."""

    def __init__(self, core: Engine, place: Place, address: str) -> None:
        self.library = Nccl(place.rank, address)
        self.watchdog = Watchdog(core, place.rank, settings.stall_limits(), self._abort)
        self._core, self._place = core, place
        self._first_cards: dict[Ranks, dict[int, Card]] = {}  # of each process set
        self._routes: dict[_Group, Route] = {}

    def stage(self, plan: Description, tensors: Sequence[Tensor], blocking: bool) -> Staging:
        return _GpuStaging(plan, tensors, blocking, self)

    def is_known(self, ranks: Ranks, card: Card) -> bool:
        """Whether the other members expect this rank on that card, and need not be told."""
        return self._first_cards.get(ranks, {}).get(self._place.rank) == card

    def route(
        self, plan: Description, present: Ranks, shares: Sequence[Share], order: StreamOrder
    ) -> Mover | None:
        told = {r: Card(*json.loads(share.card)) for r, share in zip(present, shares) if share.card}
        if plan.motion == SCATTER and len(told) < len(present):
            return None
        cards = {rank: told.get(rank) or self._first_cards[plan.ranks][rank] for rank in present}
        if len(cards) == len(plan.ranks):
            self._first_cards.setdefault(plan.ranks, cards)
        is_reduction = plan.kind in (ALLREDUCE, REDUCE, REDUCESCATTER)
        hows = [each.how for each in plan.inputs] if is_reduction else []
        route = self._choose(_Group(plan.ranks, tuple(cards.values())), hows, order)
        if not isinstance(route, str):
            return route
        if route and self._place.rank == present[0]:
            _say_once(route)
        return None

    def _choose(
        self, group: _Group, hows: Sequence[Reduction], order: StreamOrder
    ) -> Route | Alone:
        ranks, cards = group
        if len(ranks) == 1 and order.is_on_one_card:
            return Alone() if all(map(Alone.can_reduce, hows)) else ALONE_SCALED
        if len({card.id for card in cards}) < len(cards):
            return SHARED_CARD if self.library.card_count() >= self._place.local_size > 1 else ""
        if obstacle := next((card.obstacle for card in cards if card.obstacle), None):
            return obstacle
        if len(cards) < len(ranks):
            return JOINED
        if not all(map(self.library.can_reduce, hows)):
            return OTHER_REDUCTION
        if group not in self._routes:
            me = ranks.index(self._place.rank)
            communicator = self.library.communicator(order, me, len(ranks))
            self._routes[group] = _set_up(communicator, self._core, ranks, me) or communicator
        return self._routes[group]

    def forget(self, ranks: Ranks) -> None:
        """Every member calls it at the same point in the order of ops."""
        if groups := [group for group in self._routes if group.ranks == ranks]:
            self.watchdog.drain()
            self._end(groups, cleanly=True)

    def close(self) -> None:
        self.watchdog.close()
        self._end(list(self._routes), cleanly=not self.watchdog.lost_ranks())

    def _abort(self) -> None:
        self._end(list(self._routes), cleanly=False)

    def _end(self, groups: Iterable[_Group], cleanly: bool) -> None:
        routes = [self._routes.pop(group, "") for group in groups]
        _together(r.shut_down if cleanly else r.abort for r in routes if not isinstance(r, str))


def _together(calls: Iterable[Callable[[], None]]) -> None:
    """Ending one communicator may wait for the work of another."""
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    deadline = time.monotonic() + ENDING_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


@cache
def _say_once(reason: str) -> None:
    warn(f"CUDA tensors go through host memory, which is slower than NCCL, because {reason}.")


def _set_up(communicator: Communicator, core: Engine, ranks: Ranks, me: int) -> str:
    """Connects it, so that either all members use it or none does. Returns why it has failed.

    NCCL's set-up blocks, and a failure on one rank leaves the others in it for ever. So it runs in
    a thread, while the members tell each other over the host transport how far they have come.
    """
    state, limit = CONNECTING, settings.nccl_setup_seconds()

    def connect() -> None:
        nonlocal state
        try:
            communicator.connect(address)
            state = CONNECTED
        except Exception as error:
            state = " ".join(str(error).split()) or repr(error)

    address = _share_text(core, "" if me else communicator.listen())[0]
    thread = threading.Thread(target=connect, name="hvdbind NCCL set-up", daemon=True)
    deadline = time.monotonic() + limit
    with ExitStack() as on_failure:
        thread.start()
        on_failure.callback(threading.Thread(target=communicator.abort, daemon=True).start)
        while True:
            thread.join(POLL_SECONDS)
            if state == CONNECTING and time.monotonic() > deadline:
                state = f"it took over {limit:g} s, which is {settings.NCCL_SETUP}"
            states = dict(zip(ranks, _share_text(core, state)))
            for rank, text in states.items():
                if text not in (CONNECTING, CONNECTED):
                    return f"NCCL's set-up failed on rank {rank}: {text.rstrip('.')}"
            slow = [rank for rank, text in states.items() if text == CONNECTING]
            if not slow:
                break
            if other := [rank for rank in slow if rank != ranks[me]]:
                core.wait_for(other[0])
        on_failure.pop_all()
    logging.getLogger("hvdbind").info("hvdbind: NCCL connects %s", name_ranks(ranks))
    return ""


def _share_text(core: Engine, text: str) -> list[str]:
    """A long text loses its start, as NCCL's errors end with their cause."""
    texts = core.share_bytes(text.encode()[-TEXT_BYTES:].ljust(TEXT_BYTES, b"\0"))
    parts = (texts[start : start + TEXT_BYTES] for start in range(0, len(texts), TEXT_BYTES))
    return [part.rstrip(b"\0").decode(errors="ignore") for part in parts]
