"""The rules of a message, which eager and compiled code share, so that the two pair up."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from hvdbind.common import collectives, job, validation
from hvdbind.common.collectives import Call
from hvdbind.common.gradients import refusal
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract.engine import FlaggedHandle, Handle
from hvdbind.contract.framework import Framework, Spec, Tensor, summarize
from hvdbind.contract.ops import RECV, SEND, SENDRECV

NO_GRADIENT_OF_A_MESSAGE = refusal(
    "No gradient passes through send and recv. Use sendrecv, which is differentiable. Or send a "
    "tensor that is cut off with detach() or stop_gradient, and send any gradient back yourself."
)
NEEDS_LIKE = (
    "Compiled code must know a message's shape and dtype beforehand. Pass a tensor that has them, "
    "as in recv(source_rank, like=x)."
)


class Route(NamedTuple):
    """A send, a recv or a sendrecv, without its tensor. A rank of None means no such message."""

    kind: str
    dest: Any
    source: Any
    name: str | None
    process_set: ProcessSet

    def checked(self) -> Route:
        """With its ranks as integers. Raises TypeError or ValueError for a bad argument."""
        members, rank = own_members(self.process_set), job.connected().place.rank
        validation.check_name(self.name)

        def parse(argument: str, peer: Any, kind: str) -> int | None:
            if peer is None and self.kind != kind:
                return None
            return validation.parse_peer(argument, peer, members, rank, self.kind == SENDRECV)

        dest, source = parse("dest_rank", self.dest, SEND), parse("source_rank", self.source, RECV)
        if (dest == rank) != (source == rank):
            raise ValueError(
                f"Rank {rank} can send to itself only if it also receives from itself, but "
                f"dest_rank is {dest} and source_rank is {source}."
            )
        return Route(self.kind, dest, source, self.name, self.process_set)

    def of_derivative(self) -> Route:
        """It has a name, so that a rank which differentiates alone meets no ordinary message."""
        name = f"{self.name or SENDRECV}.gradient"
        return Route(self.kind, self.dest, self.source, name, self.process_set)

    def reversed(self, sends: bool = True, receives: bool = True) -> Route:
        """Without either message, for a framework that knows which ranks want a gradient."""
        dest, source = self.source if sends else None, self.dest if receives else None
        return Route(self.kind, dest, source, self.name, self.process_set)

    def stays_here(self) -> bool:
        return bool(self.dest == job.current().place.rank)

    def sending(self, wants_gradient: bool = False) -> Call:
        return Call(SEND, self.name, self.process_set, root_rank=self.dest, flag=wants_gradient)

    def receiving(self) -> Call:
        return Call(RECV, self.name, self.process_set, root_rank=self.source)


class Arrival(NamedTuple):
    tensor: Tensor  # None after a send
    wants_gradient: bool  # on the sender's side


def exchange(
    framework: Framework, route: Route, tensor: Tensor, like: Spec | None = None,
    wants_gradient: bool = False,
) -> Arrival:  # fmt: skip
    """Sends and receives at once, along a route that is checked. `like` defaults to `tensor`."""
    like = like or _describe(framework, route, tensor)
    if route.stays_here():
        return Arrival(framework.copy_of(tensor), wants_gradient)
    sending = receiving = None
    # On Horovod a start waits for the peer. Starting in the order of the senders breaks any ring.
    if route.source is not None and route.source < job.current().place.rank:
        receiving = start_recv(framework, route.receiving(), False)
    if route.dest is not None:
        sending = collectives.start(framework, route.sending(wants_gradient), [tensor], False, True)
    if route.source is not None and not receiving:
        receiving = start_recv(framework, route.receiving(), False)
    if sending:
        sending.wait()  # if that raises, the recv goes on, so that the source is not let down too
    if not receiving:
        return Arrival(framework.zeros_like(tensor) if route.kind == SENDRECV else None, False)
    arrived = receiving.wait()[0]
    check_arrival(route, framework.describe(arrived, False), like)
    return Arrival(arrived, receiving.is_flagged())


def _describe(framework: Framework, route: Route, tensor: Tensor) -> Spec:
    """A bad tensor fails both messages, or the peers' next ones would be out of step with ours."""
    try:
        spec = framework.describe(tensor, False)
        validation.check_dtypes([spec])
    except (TypeError, ValueError) as error:
        for call in () if route.stays_here() else (route.sending(), route.receiving()):
            if call.root_rank is not None:
                collectives.decline(call, error)
        raise
    return spec


def check_arrival(route: Route, arrived: Spec, like: Spec) -> None:
    if (arrived.dtype, arrived.shape) == (like.dtype, like.shape):
        return
    argument = "like" if route.kind == RECV else "tensor"
    raise ValueError(
        f"Rank {route.source} has sent {summarize([arrived])} to rank {job.current().place.rank}, "
        f"whose {route.kind} has {summarize([like])} as its `{argument}`. Give both the same shape "
        "and dtype. A recv without `like` takes any message, but is for eager code."
    )


def start_recv(framework: Framework, call: Call, blocking: bool) -> FlaggedHandle:
    earlier = job.connected().interrupted
    if earlier and (handle := earlier.pop(_key_of(call), None)):
        return cast(FlaggedHandle, handle)
    return job.dispatcher.start(framework, call, [], False, blocking)


def keep_for_next_recv(call: Call, handle: Handle) -> None:
    """For one whose wait was interrupted, so that its message is not lost."""
    job.current().interrupted[_key_of(call)] = handle
    job.current().forget_plans()  # or compiled code would repeat a recv without looking here


def _key_of(call: Call) -> tuple[Any, ...]:
    return call.root_rank, call.name, call.process_set.process_set_id
