"""Puts the core's faults into words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import OP_NAMES, name_mask
from hvdbind.control.links import DEAD_LINK
from hvdbind.engines.native.plans import ANY_ROWS, Signature

if TYPE_CHECKING:
    from hvdbind._native import Fault, Label, Survey

DIED = "has died or dropped out"
SHUT_DOWN = "Horovod has been shut down."


class Wording:
    """Makes the exceptions that the core raises."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def failed(self, label: Label, fault: Fault) -> HorovodInternalError:
        return HorovodInternalError(self.explain(label, fault))

    def explain(self, label: Label, fault: Fault) -> str:
        return _of_an_op(label, fault) or self.of_the_rank(fault)

    def of_the_rank(self, fault: Fault) -> str:
        """Why it has left the job."""
        return fault.text if fault.cause == "left" else self.dropped_out(_cause_of_leaving(fault))

    def dropped_out(self, cause: object) -> str:
        return f"Rank {self._rank} has dropped out of the job: {cause}"

    def is_ours(self, error: BaseException) -> bool:
        """For one that has ended a transfer. Any other is raised again, as a handler's must be."""
        return isinstance(error, HorovodInternalError)

    def cause(self, error: BaseException) -> str:
        return str(error) if self.is_ours(error) else repr(error)

    def duplicate(self, label: Label) -> ValueError:
        return ValueError(
            f"Duplicate name: {title(label)} is still in flight. "
            "Wait for it first, or give this op another name."
        )

    def timed_out(self, label: Label, seconds: float, survey: Survey) -> HorovodInternalError:
        op = title(label)
        missing = (name_mask(each.missing) for each in survey.unmatched if title(each.label) == op)
        slow = f"rank {survey.transfer.slow_rank}" if survey.transfer else "another rank"
        return HorovodInternalError(timed_out(op, seconds, next(missing, slow)))

    def undeliverable(self, label: Label, cause: ValueError) -> HorovodInternalError:
        return HorovodInternalError(undeliverable(title(label), cause))

    def reentered(self) -> HorovodInternalError:
        return HorovodInternalError(
            "A signal handler or finalizer waited for a collective in the middle of another. "
            "Set a flag there instead, and act on it in the main loop."
        )

    def inherited(self) -> HorovodInternalError:
        return HorovodInternalError(
            f"This process was forked from rank {self._rank}, and cannot wait for that rank's ops."
        )


def title(label: Label, kind: str = "") -> str:
    return f"{kind or label.kind} {label.name!r}" if label.name else kind or label.kind


def needs_rank(op: str, rank: int, how: str = DIED) -> str:
    return f"{op} needs rank {rank}, which {how}."


def timed_out(op: str, seconds: float, awaited: str) -> str:
    return f"{op} has timed out after {seconds:g} s, waiting for {awaited}."


def resized(op: str, detail: str = "") -> str:
    return (
        f"a tensor of {op} was resized while the op was in flight.{detail} "
        "Synchronize the op first."
    )


def undeliverable(op: str, cause: ValueError) -> str:
    return f"{op} cannot write to its tensor: {cause}."


def silent_relay(host: str) -> str:
    return f"the relay on {host}, which is stopped or overloaded,"


def _of_an_op(label: Label, fault: Fault, op: str = "") -> str | None:
    cause, op = fault.cause, op or title(label)
    ways_to_leave = {
        "shut down": "has shut down or exited",
        "died": DIED,
        "behind a lost relay": f"{DIED}, or has lost the relay on {fault.text}",
    }
    if cause in ways_to_leave:
        return needs_rank(op, fault.rank, ways_to_leave[cause])
    if cause == "refused":
        return f"{op} failed on rank {fault.rank}: {fault.text}"
    if cause == "interrupted":
        return (
            f"{op} was interrupted on rank {fault.rank}, by Ctrl-C, by the exception of a "
            "signal handler or by its timeout. It has had no effect."
        )
    if cause == "joined":
        return (
            f"{op} cannot run: {name_mask(fault.ranks)} called join(). "
            f"Until every rank has joined, {label.kind} is not supported; allreduce is."
        )
    if cause == "deadlock":
        circle = "; ".join(
            f"rank {each.rank} is at {each.text}, waiting for {name_mask(each.ranks)} "
            f"in {each.title}"
            for each in fault.parts
        )
        return f"Deadlock: {circle}. Every member must make the same calls."
    if cause == "unexplained":
        why = _of_an_op(label, fault.parts[0], "saying how")
        return f"The ranks' arguments to {op} differ, and {why}"
    return _mismatch(label, fault) if cause == "mismatch" else None


def _cause_of_leaving(fault: Fault) -> str:
    lost_relay = f"the connection to the relay on {fault.text} is lost."
    slow = f"rank {fault.rank}" if fault.rank >= 0 else "another rank"
    return {
        "relay ended": (
            f"{lost_relay} The relay has ended: it was killed, or it crashed and its error "
            "is above."
        ),
        "link dead": f"{lost_relay} {DEAD_LINK}",
        "lost in transfer": f"rank {fault.rank} {DIED} in the middle of a transfer.",
        "closing": f"it shut down while waiting for {slow}.",
        "resized": resized(f"{fault.title} {fault.text!r}"),
        "bad record": (
            f"a record between it and its peers was not valid ({fault.text}). Check that all "
            "hosts have the same build of hvdbind, and that their memory and network are sound."
        ),
    }.get(fault.cause, fault.text)


class _Fact(NamedTuple):
    label: str
    value: object


def _mismatch(label: Label, fault: Fault) -> str:
    factions = sorted(fault.parts, key=lambda faction: faction.rank)
    signatures = [Signature.read(faction.text) for faction in factions]
    for row in zip(*map(_facts, signatures)):
        holders: dict[str, int] = {}
        for faction, fact in zip(factions, row):
            holders[str(fact.value)] = holders.get(str(fact.value), 0) | faction.ranks
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {name_mask(ranks)}" for value, ranks in holders.items())
            return f"Mismatched {row[0].label} in {title(label, signatures[0].kind)}: {sides}."
    raise AssertionError(f"unequal signatures that read alike: {signatures}")


def _facts(signature: Signature) -> Iterator[_Fact]:
    """In such an order that the earlier ones decide which follow."""
    yield _Fact("collective", signature.kind)
    yield _Fact("request", signature.change)
    yield _Fact("reduce op", OP_NAMES[signature.op])
    yield _Fact("prescale_factor", signature.prescale)
    yield _Fact("postscale_factor", signature.postscale)
    yield _Fact("root rank", signature.root)
    yield _Fact("structure", signature.structure or "no nesting")
    yield _Fact("number of tensors", len(signature.specs))
    for index, spec in enumerate(signature.specs):
        which = f" of tensor {index}" if len(signature.specs) > 1 else ""
        yield _Fact(f"dtype{which}", spec.dtype)
        yield _Fact(f"shape{which}", str(list(spec.shape)).replace(str(ANY_ROWS), "any"))
        yield _Fact(f"device{which}", spec.device)
