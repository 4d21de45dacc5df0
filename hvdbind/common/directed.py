"""The ops that have a sender or a root, built from the engines' collectives.

A reduce is an allreduce, a gather and a scatter are alltoalls, and a send is a broadcast within the
pair. A submission's `purpose` keeps each from matching the op that it is built from.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Callable, NamedTuple

import numpy as np

from hvdbind.common import collectives, descriptions, job, validation
from hvdbind.common.collectives import Call
from hvdbind.common.descriptions import Description, Sequel
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract.engine import UNREGISTERED, Handle, Members
from hvdbind.contract.framework import Framework, Spec, Tensor
from hvdbind.contract.ops import (
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GATHER,
    REDUCE,
    SCATTER,
    SEND,
    rows_of_each,
)


class Place:
    """Where the calling thread keeps its tensors. It is asked later, maybe by another thread."""

    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    def entered(self) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, spec: Spec) -> Tensor:
        framework = self.framework
        return framework.allocate(framework.from_numpy(np.empty(1, spec.dtype)), spec.shape)


class Channel(NamedTuple):
    """What the members match one op by."""

    purpose: str
    members: Members
    name: str
    named: bool
    flag: bool | None = None  # which, unlike the rest, may differ between them

    def start(
        self, framework: Framework, call: Call, tensors: list[Tensor], root: int,
        in_place: bool = False, blocking: bool = False,
    ) -> Handle:  # fmt: skip
        current, context = (
            job.connected(),
            (self.purpose, self.members, self.named, self.flag, root),
        )
        form, plan = collectives.find_plan(current, framework, call, tensors, in_place, context)
        if plan is None:
            arguments = self.members, self.name, self.named, tensors, in_place
            checked = collectives.check(framework, call, *arguments)
            plan = current.engine.plan(
                checked._replace(purpose=self.purpose, root=root, flag=self.flag)
            )
            if form and collectives.is_repeatable(call):
                current.remember(form, plan, len(tensors))
        return plan.start(tensors, self.name, blocking)

    @classmethod
    def between(cls, source: int, dest: int, label: str) -> Channel:
        """For a message. Horovod needs the pair to be a process set, so one is used if there is."""
        pair, known = (min(source, dest), max(source, dest)), job.current().process_sets.values()
        registered = (members for members in known if members.ranks == pair)
        return cls(SEND, next(registered, Members(UNREGISTERED, pair)), label, True)

    @contextmanager
    def telling_peers(self, wanted: bool = True) -> Iterator[None]:
        """After an error here the peers' op must fail, and not wait or meet our next one."""
        try:
            yield
        except Exception as error:
            if wanted and job.running:
                scope, reason = self.purpose if self.named else None, collectives.explain(error)
                job.running.engine.refuse(self.members, scope, self.name, reason)
            raise


def _rooted(purpose: str, name: str | None, process_set: ProcessSet) -> Channel:
    current, members = job.in_order(), own_members(process_set)
    named = isinstance(name, str) and name != ""
    return Channel(purpose, members, str(name) if named else current.next_name(members), named)


def reduce(
    framework: Framework, tensor: Tensor, root_rank: int, op: int,
    name: str | None, process_set: ProcessSet, blocking: bool, flag: bool | None,
) -> Handle:  # fmt: skip
    """The handle has the result on every member."""
    channel = _rooted(REDUCE, name, process_set)._replace(flag=flag)
    with channel.telling_peers(not channel.named):
        root = validation.parse_root(root_rank, channel.members)
        return channel.start(
            framework, Call(ALLREDUCE, name, op=op), [tensor], root, False, blocking
        )


def gather(
    framework: Framework, tensor: Tensor, root_rank: int,
    name: str | None, process_set: ProcessSet, blocking: bool, flag: bool | None,
) -> Handle:  # fmt: skip
    """The handle has the rows, which are none but on the root, and how many came from each."""
    channel = _rooted(GATHER, name, process_set)._replace(flag=flag)
    with channel.telling_peers(not channel.named):
        root = validation.parse_root(root_rank, channel.members)
        validation.check_has_rows(GATHER, [spec := framework.describe(tensor, False)])
        splits = [spec.shape[0] * (rank == root) for rank in channel.members.ranks]
        call = Call(ALLTOALL, name, splits=splits)
        return channel.start(framework, call, [tensor], root, False, blocking)


def scatter(
    place: Place, tensor: Tensor, root_rank: int, splits: Any, name: str | None,
    process_set: ProcessSet, blocking: bool, wants_gradient: bool,
) -> tuple[Handle, list[Description]]:  # fmt: skip
    """Also returns a list, which has the description of the root's tensor once the op is done."""
    channel, heard = _rooted(SCATTER, name, process_set), []
    size, own = len(channel.members.ranks), None

    def move(data: Channel, description: Description) -> Handle:
        heard.append(description)
        spec = description.spec
        rows = tensor if own else place.empty(spec._replace(shape=(0, *spec.shape[1:])))
        call = Call(ALLTOALL, splits=splits if own else [0] * size)
        return data.start(place.framework, call, [rows], root, False, blocking)

    with channel.telling_peers(not channel.named):
        root = validation.parse_root(root_rank, channel.members)
        if root == job.current().place.rank:
            own = _describe(place.framework, tensor, wants_gradient)
            validation.check_has_rows(SCATTER, [own.spec])
            total = own.spec.shape[0]
            wanted = rows_of_each(total, size) if splits is None else splits
            splits = validation.parse_splits(wanted, total, channel.members)
        return _after_description(place, channel, own, root, move, blocking), heard


def send(
    place: Place, tensor: Tensor, dest_rank: int, name: str | None,
    process_set: ProcessSet, blocking: bool, wants_gradient: bool,
) -> Handle:  # fmt: skip
    rank = job.in_order().place.rank
    channel = _between(rank, _parse_peer("dest_rank", dest_rank, process_set), name, process_set)

    def move(data: Channel, _: Description) -> Handle:
        return data.start(
            place.framework, Call(BROADCAST, root_rank=rank), [tensor], rank, False, blocking
        )

    with channel.telling_peers(not name):
        own = _describe(place.framework, tensor, wants_gradient)
        return _after_description(place, channel, own, rank, move, blocking)


def recv(
    place: Place, source_rank: int, name: str | None, process_set: ProcessSet, blocking: bool
) -> tuple[Handle, list[Description]]:
    """Also returns a list, which has the description of the sender's tensor once the op is done."""
    rank, source = job.in_order().place.rank, _parse_peer("source_rank", source_rank, process_set)
    channel, heard = _between(source, rank, name, process_set), []

    def move(data: Channel, description: Description) -> Handle:
        heard.append(description)
        call, target = Call(BROADCAST, root_rank=source), place.empty(description.spec)
        return data.start(place.framework, call, [target], source, True, blocking)

    return _after_description(place, channel, None, source, move, blocking), heard


def _parse_peer(argument: str, value: Any, process_set: ProcessSet) -> int:
    ranks = own_members(process_set).ranks
    try:
        peer = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}.") from None
    if peer not in ranks or peer == job.current().place.rank:
        raise ValueError(
            f"{argument} must be another of the global ranks {list(ranks)}, not {peer}."
        )
    return peer


def _between(source: int, dest: int, name: str | None, process_set: ProcessSet) -> Channel:
    """Messages count apart from collectives, for each direction and process set."""
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string or None, not {name!r}.")
    within = own_members(process_set).id
    route = f"from rank {source} to rank {dest}" + f" in process set {within}" * bool(within)
    label = f"{name}, {route}" if name else f"{route}, number {job.current().next_number(route)}"
    return Channel.between(source, dest, label)


def _describe(framework: Framework, tensor: Tensor, wants_gradient: bool) -> Description:
    validation.check_dtypes([spec := framework.describe(tensor, False)])
    return Description.of(spec, wants_gradient)


def _after_description(
    place: Place, channel: Channel, own: Description | None, root: int,
    move: Callable[[Channel, Description], Handle], blocking: bool,
) -> Handle:  # fmt: skip
    framework = place.framework

    def go_on(results: list[Tensor]) -> Handle:
        description = own or Description.decode(np.asarray(framework.to_numpy(results[0])))
        data = channel._replace(name=f"{channel.name} (data {description.serial})", named=True)
        with data.telling_peers(), place.entered():
            return move(data, description)

    numbers = framework.from_numpy(own.encode() if own else descriptions.blank())
    call = Call(BROADCAST, channel.name if channel.named else None, root_rank=root)
    return Sequel(channel.start(framework, call, [numbers], root, False, blocking), go_on, blocking)
