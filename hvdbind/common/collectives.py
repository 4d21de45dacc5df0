"""The one road from a binding's function to the engine."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from hvdbind.common import job, validation
from hvdbind.common.process_sets import ProcessSet, global_process_set, own_members
from hvdbind.contract.engine import Handle, Members, Request
from hvdbind.contract.framework import Framework, Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, Sum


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


def start(
    framework: Framework,
    call: Call,
    tensors: Sequence[Tensor],
    in_place: bool = False,
    blocking: bool = False,
) -> Handle:
    current = job.connected()
    members = own_members(call.process_set)
    named = isinstance(call.name, str) and call.name != ""
    name = str(call.name) if named else current.next_name(members)
    try:
        request = _request(framework, call, members, name, named, tensors, in_place)
        return current.engine.submit(request, blocking)
    except Exception as error:
        if not named:  # the peers' op under this count must fail, not meet our next one
            current.engine.refuse(members, name, f"{type(error).__name__}: {error}")
        raise


def run(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> list[Tensor]:
    return start(framework, call, tensors, in_place, True).wait()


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
        int(op), prescale, postscale, root, splits,
    )  # fmt: skip


def join(device: int = -1) -> int:
    """Blocks until every rank has joined, and returns the last one to do so.

    Meanwhile this rank adds nothing to the allreduces of the others. `device` is the GPU on which
    Horovod makes its zeros; the native engine needs none.
    """
    current = job.connected()
    last = current.engine.join(device)
    current.begin_epoch()
    return last


class _Single(NamedTuple):
    """A handle for a group of one, whose result is not a list."""

    group: Handle

    def poll(self) -> bool:
        return self.group.poll()

    def wait(self) -> Any:
        return self.group.wait()[0]


_handle_numbers = itertools.count(1)


def start_group(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> int:
    """Starts an op for which `synchronize` will return a tuple."""
    return _issue(start(framework, call, tensors, in_place))


def start_one(framework: Framework, call: Call, tensor: Tensor, in_place: bool = False) -> int:
    return _issue(_Single(start(framework, call, [tensor], in_place)))


def _issue(handle: Handle) -> int:
    number = next(_handle_numbers)
    job.current().handles[number] = handle
    return number


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting."""
    pending = job.connected().handles.get(handle)
    if pending is None:
        raise ValueError(f"Handle {handle!r} was not created or has been synchronized already.")
    return pending.poll()


def synchronize(handle: int) -> Any:
    """Waits for an async op and returns its result. As in Horovod, a spent handle gives None."""
    if not isinstance(handle, int):
        raise TypeError(f"synchronize takes the handle of an async op, not {handle!r}.")
    handles = job.connected().handles
    pending = handles.get(handle)
    if pending is None:
        return None
    try:
        result = pending.wait()
    finally:
        if pending.poll():  # else a signal cut the wait short, and the caller may try again
            handles.pop(handle, None)
    return tuple(result) if isinstance(result, list) else result
