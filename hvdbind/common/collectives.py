"""The one road from a binding's function to the engine.

The first op of each form is checked here, and the engine makes a plan for it. The core's dispatcher
then starts every later one straight from that plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from hvdbind import _native
from hvdbind.common import job, validation
from hvdbind.common.job import dispatcher
from hvdbind.common.process_sets import ProcessSet, global_process_set, own_members
from hvdbind.contract.engine import UNREGISTERED, Handle, Members, Submission
from hvdbind.contract.framework import Framework, Spec, Tensor
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
    Sum,
    rows_of_each,
)


class Channel(NamedTuple):
    """The ranks of a series of ops, and the names by which those match."""

    members: Members
    names: _native.Names
    sender: int | None = None  # if the ops are messages

    @classmethod
    def between(cls, source: int, dest: int, names: _native.Names) -> Channel:
        """Horovod needs the pair to be a process set, so one is used if there is."""
        pair, known = (min(source, dest), max(source, dest)), job.current().process_sets.values()
        registered = (members for members in known if members.ranks == pair)
        return cls(next(registered, Members(UNREGISTERED, pair)), names, source)

    def refuse(self, name: str, error: BaseException) -> None:
        """For an unnamed op. The peers' op under this count must fail, and not meet our next."""
        if job.running:
            kind = None if self.sender is None else SEND
            job.running.engine.refuse(self.members, kind, name, explain(error))


class Call(NamedTuple):
    """A collective's arguments as the user gave them, tensors aside.

    The dispatcher knows the places of `name` and `process_set`.
    """

    kind: str
    name: str | None = None
    process_set: ProcessSet = global_process_set  # or a Channel, for ranks that are in no set
    op: int | None = None
    average: bool | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: Any = None  # or a message's other rank
    splits: Any = None
    exact_gradient: bool = False  # and not Horovod's, as gradients.py explains
    structure: str = ""  # how the tensors are nested, which the ranks must agree on
    flag: bool | None = None  # as in a Submission, like the next two
    same_shapes: bool = False
    hints: Mapping[str, Any] = {}  # torch 2.10 cannot compile a MappingProxyType


def run(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> list[Tensor]:
    """Starts an op, and waits for its results."""
    return dispatcher.run(framework, call, tensors, in_place)


def start(
    framework: Framework, call: Call, tensors: Sequence[Tensor],
    in_place: bool = False, blocking: bool = False,
) -> Handle:  # fmt: skip
    """Starts an op. `blocking` promises that the caller waits at once."""
    return dispatcher.start(framework, call, tensors, in_place, blocking)


def _start_anew(
    framework: Framework, call: Call, tensors: Sequence[Tensor],
    in_place: bool, blocking: bool, form: bytes | None,
) -> Handle:  # fmt: skip
    channel = _channel_of(call)
    submission = _prepare(framework, call, channel, tensors, in_place)
    keep = None
    if form and call.average is None:  # which must warn each time
        keep = partial(job.current().remember, form, channel, len(tensors))
    try:
        return job.current().engine.start(submission, blocking, keep)
    except BaseException as error:
        if not call.name:
            channel.refuse(submission.name, error)
        raise


dispatcher.on_miss(_start_anew)


def prepare(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> Submission:
    """Checks and names an op. Unnamed ops pair up in the order in which they are prepared."""
    job.in_order()
    return _prepare(framework, call, _channel_of(call), tensors, in_place)


def submit(submission: Submission) -> Handle:
    """For an op that was prepared earlier."""
    try:
        return job.connected().engine.start(submission, False, None)
    except Exception as error:
        if not submission.named:
            withdraw(submission, explain(error))
        raise


def withdraw(submission: Submission, reason: str) -> None:
    """Fails the peers' side of an op that was prepared and will not be submitted."""
    if job.running:
        kind = submission.kind if submission.named else None
        job.running.engine.refuse(submission.members, kind, submission.name, reason)


def decline(call: Call, error: BaseException) -> None:
    """For an op that this rank will not start. If it is unnamed, the peers' side of it fails."""
    if not call.name:
        channel = _channel_of(call)
        channel.refuse(channel.names.take(None), error)


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def wait_for_all(starting: Iterable[Handle]) -> None:
    """Starts every op, then waits. Even after an error none of them is left writing to a tensor."""
    with ExitStack() as waits:
        for handle in starting:
            waits.callback(handle.wait)


def join(device: int = -1) -> int:
    """Blocks until every rank has joined, and returns the last one to do so.

    Meanwhile this rank adds nothing to the allreduces of the others. `device` is the GPU on which
    Horovod makes its zeros; the native engine needs none.

    Raises HorovodInternalError if a rank leaves the job instead.
    """
    current = job.connected()
    current.flush()
    last = current.engine.join(device)
    current.begin_epoch()
    return last


def _channel_of(call: Call) -> Channel:
    """Each set counts its own unnamed ops, as other ranks miss them. So does each way of a pair."""
    current = job.connected()
    if isinstance(call.process_set, Channel):
        return call.process_set
    members, rank = own_members(call.process_set), current.place.rank
    if call.kind not in (SEND, RECV):
        return Channel(members, current.names(members.ranks, f"noname.{current.epoch}."))
    argument = "dest_rank" if call.kind == SEND else "source_rank"
    peer = validation.parse_peer(argument, call.root_rank, members, rank)
    validation.check_name(call.name)
    source, dest = (rank, peer) if call.kind == SEND else (peer, rank)
    within = f" in process set {members.id}" if members.id else ""
    route = f"from rank {source} to rank {dest}{within}"
    return Channel.between(source, dest, current.names(route, f"{route}, number ", f", {route}"))


def _prepare(
    framework: Framework, call: Call, channel: Channel, tensors: Sequence[Tensor], in_place: bool
) -> Submission:
    given = call.name if isinstance(call.name, str) else None
    name = channel.names.take(given)
    try:
        validation.check_name(call.name)
        return _check(framework, call, channel, name, tensors, in_place)
    except BaseException as error:
        if not given:
            channel.refuse(name, error)
        raise


def _check(
    framework: Framework, call: Call, channel: Channel, name: str,
    tensors: Sequence[Tensor], in_place: bool,
) -> Submission:  # fmt: skip
    kind, members = call.kind, channel.members
    op, prescale, postscale, root = Sum, 1.0, 1.0, 0
    if channel.sender is not None:
        kind, root = SEND, channel.sender
    elif kind in (BROADCAST, REDUCE, GATHER, SCATTER):
        root = validation.parse_root(call.root_rank, members)
    only_receives = kind in (SEND, SCATTER) and root != job.current().place.rank
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"A grouped {kind} takes a list of tensors, not {type(tensors).__name__}.")
    if not (tensors or only_receives or kind == BARRIER):
        raise ValueError(f"A grouped {kind} needs at least one tensor.")
    specs = tuple(framework.describe(tensor, in_place) for tensor in tensors)
    validation.check_dtypes(specs)
    if kind in (REDUCESCATTER, ALLGATHER, GATHER, ALLTOALL, SCATTER):
        validation.check_has_rows(kind, specs)
    if kind in (ALLREDUCE, REDUCE, REDUCESCATTER):
        op = validation.resolve_op(call.op, call.average)
        prescale, postscale = float(call.prescale), float(call.postscale)
        validation.check_reduction(kind, specs, op, prescale, postscale)
    named = bool(call.name) or kind == SEND
    return Submission(
        framework, kind, members, name, named, tuple(tensors), specs, in_place, int(op),
        prescale, postscale, root, _splits_of(call, specs, members), call.hints, call.structure,
        call.flag, call.same_shapes,
    )  # fmt: skip


def _splits_of(call: Call, specs: Sequence[Spec], members: Members) -> tuple[int, ...]:
    if call.kind not in (ALLTOALL, SCATTER) or not specs:
        return ()
    rows, splits = specs[0].shape[0], call.splits
    if call.kind == SCATTER and splits is None:
        splits = rows_of_each(rows, len(members.ranks))
    return validation.parse_splits(splits, rows, members)
