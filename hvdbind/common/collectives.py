"""The one road from a binding's function to the engine."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, NamedTuple

from hvdbind.common import job, validation
from hvdbind.common.process_sets import ProcessSet, global_process_set, own_members
from hvdbind.contract.engine import Handle, Members, Request
from hvdbind.contract.framework import Framework, Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, Sum

MOST_ROUTINES = 1024


class Call(NamedTuple):
    """A collective's arguments as the user gave them, tensors aside."""

    kind: str
    name: str | None = None
    process_set: ProcessSet = global_process_set
    op: int | None = None
    average: bool | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: Any = None
    splits: Any = None
    hints: Mapping[str, Any] = MappingProxyType({})


def prepare(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> Request:
    """Checks and names an op. Unnamed ops pair up in the order in which they are prepared."""
    current = job.connected()
    members = own_members(call.process_set)
    named = isinstance(call.name, str) and call.name != ""
    name = str(call.name) if named else current.next_name(members)
    try:
        return _request(framework, call, members, name, named, tensors, in_place)
    except Exception as error:
        if not named:  # the peers' op under this count must fail, not meet our next one
            current.engine.refuse(members, None, name, f"{type(error).__name__}: {error}")
        raise


def submit(request: Request, blocking: bool = False) -> Handle:
    try:
        return job.connected().engine.submit(request, blocking)
    except Exception as error:
        _withdraw_unnamed(request, error)
        raise


def _withdraw_unnamed(request: Request, error: Exception) -> None:
    if not request.named:
        withdraw(request, f"{type(error).__name__}: {error}")


def withdraw(request: Request, reason: str) -> None:
    """Fails the peers' side of an op that was prepared and will not be submitted."""
    if job.running:
        kind = request.kind if request.named else None
        job.running.engine.refuse(request.members, kind, request.name, reason)


def start(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> Handle:
    return submit(prepare(framework, call, tensors, in_place))


def run(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> list[Tensor]:
    """An allreduce with the arguments of an earlier one has passed the checks already."""
    current = job.connected()
    form: tuple[Any, ...] = ()
    try:
        if call.kind == ALLREDUCE and type(tensors) is list and len(tensors) == 1:
            form = framework, in_place, call[1:7], framework.describe(tensors[0], in_place)
        routine = current.routines.get(form)
    except (TypeError, ValueError):  # which `prepare` explains, to the peers too
        form, routine = (), None
    if routine:
        name = None if call.name else current.next_name(routine.request.members)
        try:
            handle = routine.start(tensors[0], name)
        except Exception as error:
            _withdraw_unnamed(routine.request_for(tensors[0], name), error)
            raise
        return (handle or submit(routine.request_for(tensors[0], name), True)).wait()
    request = prepare(framework, call, tensors, in_place)
    if form and form not in current.routines and _is_repeatable(call):
        if len(current.routines) >= MOST_ROUTINES:
            current.routines.clear()
        current.routines[form] = current.engine.routine(request)
    return submit(request, True).wait()


def _is_repeatable(call: Call) -> bool:
    """Not if it must warn again, or if an argument could change in place, as a tensor can."""
    scalars = all(isinstance(value, (int, float)) for value in (call.prescale, call.postscale))
    return scalars and call.average is None and call.process_set is global_process_set


def wait_for_all(starting: Iterable[Handle]) -> None:
    """Starts every op, then waits. Even after an error none of them is left writing to a tensor."""
    with ExitStack() as waits:
        for handle in starting:
            waits.callback(handle.wait)


def _request(
    framework: Framework,
    call: Call,
    members: Members,
    name: str,
    named: bool,
    tensors: Sequence[Tensor],
    in_place: bool,
) -> Request:
    kind = call.kind
    if not named and call.name not in (None, ""):
        raise TypeError(f"name must be a string or None, not {call.name!r}.")
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"A grouped {kind} takes a list of tensors, not {type(tensors).__name__}.")
    if not tensors and kind != BARRIER:
        raise ValueError(f"A grouped {kind} needs at least one tensor.")
    specs = tuple(map(framework.describe, tensors, itertools.repeat(in_place)))
    validation.check_dtypes(specs)
    op, prescale, postscale, root = Sum, 1.0, 1.0, 0
    splits: tuple[int, ...] = ()
    if kind not in (ALLREDUCE, BROADCAST):
        validation.check_has_rows(kind, specs)
    if kind == BROADCAST:
        root = validation.parse_root(call.root_rank, members)
    elif kind == ALLTOALL:
        splits = validation.parse_splits(call.splits, specs[0][1][0], members)
    elif kind not in (ALLGATHER, BARRIER):
        op = validation.resolve_op(call.op, call.average)
        prescale, postscale = float(call.prescale), float(call.postscale)
        validation.check_reduction(kind, specs, op, prescale, postscale)
    return Request(
        framework, kind, members, name, named, tuple(tensors), specs, in_place,
        int(op), prescale, postscale, root, splits, call.hints,
    )  # fmt: skip


def join(device: int = -1) -> int:
    """Blocks until every rank has joined, and returns the last one to do so.

    Meanwhile this rank adds nothing to the allreduces of the others. `device` is the GPU on which
    Horovod makes its zeros; the native engine needs none.
    """
    current = job.connected()
    current.flush()
    last = current.engine.join(device)
    current.begin_epoch()
    return last
