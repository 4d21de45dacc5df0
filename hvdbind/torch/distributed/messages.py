"""send and recv. A message is one op within its pair of ranks, and matches by its tag and a count.

So a receiver must know who sends. One that would take any rank's message says so in a note. From
then on each sender tells it how many messages it has offered under that tag.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple, cast

from torch import Tensor

from hvdbind import _native
from hvdbind.common.collectives import Call, Channel, start
from hvdbind.common.process_sets import ProcessSet
from hvdbind.contract import ops
from hvdbind.contract.engine import Bulletin, NotifyingHandle
from hvdbind.torch import dynamo
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.distributed.group import Group, Tensors
from hvdbind.torch.distributed.outputs import as_cargo
from hvdbind.torch.distributed.work import Work

_TOPIC = "messages"


class Route(NamedTuple):
    group: str
    tag: int
    dest: int
    source: int | None  # None for any


class _Claim:
    """The handle of a recv from any rank, which becomes an op once some rank offers a message."""

    def __init__(
        self, bulletin: Bulletin, route: Route, receive: Callable[[int], NotifyingHandle]
    ) -> None:
        self._bulletin, self._receive = bulletin, receive
        self._title = f"recv from any rank in {route.group}, tag {route.tag}"
        self._seconds = 0.0
        self.bound: Future[NotifyingHandle] = Future()

    def bind(self, source: int) -> None:
        if not self.bound.set_running_or_notify_cancel():
            return
        try:
            self.bound.set_result(self._receive(source))
        except Exception as error:
            self.bound.set_exception(error)

    def limit(self, seconds: float) -> None:
        self._seconds = seconds

    def poll(self) -> bool:
        bound = self.bound
        return bound.done() and bool(
            bound.cancelled() or bound.exception() or bound.result().poll()
        )

    def wait(self) -> list[Tensor]:
        try:
            self._bulletin.wait_for(self.bound.done, self._title, self._seconds)
        except RuntimeError:
            if self.bound.cancel():  # or it would take the message of a later recv
                raise
        return self.bound.result().wait()

    def when_done(self, callback: Callable[[], None]) -> None:
        def pass_on(bound: Future[NotifyingHandle]) -> None:
            has_op = not (bound.cancelled() or bound.exception())
            bound.result().when_done(callback) if has_op else callback()

        self.bound.add_done_callback(pass_on)


class _Post:
    """This rank's messages in one job."""

    def __init__(self, bulletin: Bulletin, rank: int) -> None:
        self._bulletin, self._rank = bulletin, rank
        self._lock = threading.RLock()
        self._channels: dict[Route, Channel] = {}
        self.counts: Counter[Route] = Counter()  # of the ops that this rank has started
        self._open: set[Route] = set()  # whose receivers take from any rank
        self._offered: dict[Route, dict[int, int]] = defaultdict(dict)  # by source, oldest first
        self._claims: dict[Route, deque[_Claim]] = defaultdict(deque)
        bulletin.subscribe(_TOPIC, self._hear)

    def start(self, route: Route, tensor: Tensor, seconds: float) -> NotifyingHandle:
        with self._lock:
            call = Call(ops.SEND, None, cast(ProcessSet, self._channel(route)), same_shapes=True)
            self.counts[route] += 1
            is_sender = route.source == self._rank
            if is_sender and route._replace(source=None) in self._open:
                self._offer(route)
            handle = cast(NotifyingHandle, start(TORCH, call, [tensor], not is_sender))
        handle.limit(seconds)
        return handle

    def _channel(self, route: Route) -> Channel:
        if route not in self._channels:
            group, tag, dest, source = route
            title = f"from rank {source} to rank {dest} in {group}, tag {tag}"
            names = _native.Names(f"{title}, number ", "")
            self._channels[route] = Channel.between(cast(int, source), dest, names)
        return self._channels[route]

    def claim(self, route: Route, receive: Callable[[int], NotifyingHandle]) -> _Claim:
        claim = _Claim(self._bulletin, route, receive)
        with self._lock:
            if route not in self._claims:
                self._bulletin.publish(_TOPIC, [route, None])
            self._claims[route].append(claim)
            self._match(route)
        return claim

    def _offer(self, route: Route) -> None:
        self._bulletin.publish(_TOPIC, [route, self.counts[route]])

    def _hear(self, note: list[Any]) -> None:
        route, count = Route(*note[0]), note[1]
        with self._lock:
            if route.source is None:
                self._open.add(route)
                if self.counts[own := route._replace(source=self._rank)]:
                    self._offer(own)
            elif route.dest == self._rank:
                self._offered[route._replace(source=None)][route.source] = count
                self._match(route._replace(source=None))

    def _match(self, route: Route) -> None:
        """The senders take turns."""
        claims, offered = self._claims[route], self._offered[route]
        while claims and offered:
            source = next(iter(offered))
            count = offered.pop(source)
            if count > self.counts[route._replace(source=source)]:
                claims.popleft().bind(source)
                offered[source] = count


class Messages(Group):
    def enter_job(self, ranks: Any) -> None:
        super().enter_job(ranks)
        self._post = self._job.one(_Post, self._job.engine.bulletin, self._job.place.rank)
        self._claims = itertools.count()

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._exchange(tensors, self._rank, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        work = self._exchange(tensors, peer, self._rank, tag)
        work.sources = [peer]
        return work

    def _exchange(self, tensors: Tensors, source: int, dest: int, tag: int) -> Work:
        self._check_job()
        if source == dest:
            raise ValueError(f"Rank {self.ranks[source]} cannot send to itself. Copy the tensor.")
        route = Route(self._title, tag, self.ranks[dest], self.ranks[source])
        handle = self._post.start(route, as_cargo(tensors[0]), self._seconds)
        finish = self._copying_back(tensors) if dest == self._rank else None
        return self._work(handle, tensors, finish, f"message {self._post.counts[route]}, tag {tag}")

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        self._check_job()
        if not tensors[0].is_cpu:
            raise ValueError("As with NCCL, recv needs its src for a tensor that is on a GPU.")
        route, sources = Route(self._title, tag, self._job.place.rank, None), []

        def receive(source: int) -> NotifyingHandle:
            sources.append(self.ranks.index(source))
            own = route._replace(source=source)
            return self._post.start(own, as_cargo(tensors[0]), self._seconds)

        claim = self._post.claim(route, receive)
        claim.limit(self._seconds)
        name = f"message {next(self._claims)}, tag {tag}"
        work = self._work(claim, tensors, self._copying_back(tensors), name)
        work.sources = sources
        return work


dynamo.leave_alone(Messages.send, Messages.recv, Messages.recv_anysource)
