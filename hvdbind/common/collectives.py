"""The one road from a binding's function to the engine."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from hvdbind.common import job, validation
from hvdbind.common.process_sets import ProcessSet, global_process_set, own_members
from hvdbind.contract.engine import Handle, Members, Plan, Submission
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
    exact_gradient: bool = False  # and not Horovod's, as gradients.py explains
    structure: str = ""  # how the tensors are nested, which the ranks must agree on
    hints: Mapping[str, Any] = {}  # torch 2.10 cannot compile a MappingProxyType


def prepare(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> Submission:
    """Checks and names an op. Unnamed ops pair up in the order in which they are prepared."""
    current = job.in_order()
    members = own_members(call.process_set)
    named = isinstance(call.name, str) and call.name != ""
    name = str(call.name) if named else current.next_name(members)
    try:
        return check(framework, call, members, name, named, tensors, in_place)
    except Exception as error:
        if not named:  # the peers' op under this count must fail, not meet our next one
            current.engine.refuse(members, None, name, explain(error))
        raise


def submit(submission: Submission, blocking: bool = False) -> Handle:
    """For an op that was prepared earlier."""
    try:
        plan = job.connected().engine.plan(submission)
        return plan.start(submission.tensors, submission.name, blocking)
    except Exception as error:
        if not submission.named:
            withdraw(submission, explain(error))
        raise


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def withdraw(submission: Submission, reason: str) -> None:
    """Fails the peers' side of an op that was prepared and will not be submitted."""
    if job.running:
        kind = submission.kind if submission.named else None
        job.running.engine.refuse(submission.members, kind, submission.name, reason)


def start(
    framework: Framework, call: Call, tensors: Sequence[Tensor],
    in_place: bool = False, blocking: bool = False,
) -> Handle:  # fmt: skip
    """An op with the arguments of an earlier one has passed the checks, and has a plan already."""
    current = job.in_order()
    name = call.name
    form, plan = find_plan(current, framework, call, tensors, in_place)
    if plan is None:
        submission = prepare(framework, call, tensors, in_place)
        if not (form and is_repeatable(call)):
            return submit(submission, blocking)
        plan, name = current.engine.plan(submission), submission.name
        current.remember(form, plan, len(tensors))
    elif not name:
        name = current.next_name(plan.members)
    try:
        return plan.start(tensors, name, blocking)
    except Exception as error:
        if not call.name:
            current.engine.refuse(plan.members, None, name, explain(error))
        raise


def run(
    framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool = False
) -> list[Tensor]:
    return start(framework, call, tensors, in_place, True).wait()


def find_plan(
    current: job.Job, framework: Framework, call: Call, tensors: Sequence[Tensor], in_place: bool,
    context: Hashable = None,
) -> tuple[Hashable, Plan | None]:  # fmt: skip
    """All that an op's checks depend on, or None if that cannot be a key; and any plan for it."""
    name = call.name
    if not (name is None or type(name) is str) or type(tensors) is not list or call.hints:
        return None, None
    try:
        if len(tensors) == 1:
            specs: object = framework.describe(tensors[0], in_place)
        else:
            specs = tuple(map(framework.describe, tensors, itertools.repeat(in_place)))
        form = framework, in_place, call.kind, not name, call[2:-1], specs, context
        return form, current.plans.get(form)
    except Exception:  # which `check` meets again, where the peers are told of it
        return None, None


def is_repeatable(call: Call) -> bool:
    """Not if it must warn again, or if an argument could change in place, as a tensor can."""
    numbers = call.op, call.prescale, call.postscale, call.root_rank
    plain = all(number is None or isinstance(number, (int, float)) for number in numbers)
    return plain and call.average is None and call.splits is None


def wait_for_all(starting: Iterable[Handle]) -> None:
    """Starts every op, then waits. Even after an error none of them is left writing to a tensor."""
    with ExitStack() as waits:
        for handle in starting:
            waits.callback(handle.wait)


def check(
    framework: Framework,
    call: Call,
    members: Members,
    name: str,
    named: bool,
    tensors: Sequence[Tensor],
    in_place: bool,
) -> Submission:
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
        splits = validation.parse_splits(call.splits, specs[0].shape[0], members)
    elif kind not in (ALLGATHER, BARRIER):
        op = validation.resolve_op(call.op, call.average)
        prescale, postscale = float(call.prescale), float(call.postscale)
        validation.check_reduction(kind, specs, op, prescale, postscale)
    return Submission(
        framework, kind, members, name, named, tuple(tensors), specs, in_place,
        int(op), prescale, postscale, root, splits, call.hints, structure=call.structure,
    )  # fmt: skip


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
