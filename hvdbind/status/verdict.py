"""Puts a survey into words: who waits for whom, where that one is, and where the ranks disagree."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from hvdbind.status.board import LEFT, STARTING
from hvdbind.status.stacks import of_the_program, site_of
from hvdbind.status.survey import ABSENT, DEAD, JOINED, STOPPED, UNREACHABLE, WAITING, RankStatus

MOST_CLAUSES = 4
MOST_RUNS = 6  # of ranks, in one list
LONG_SECONDS = 3  # in an op that lacks no rank, or whose rank cannot say which it lacks
QUIET_SECONDS = 10  # with no op, after which a verdict says where the program is

_TROUBLES = (DEAD, STOPPED, UNREACHABLE)


def as_text(text: str) -> str:
    """Names and paths are the user's, and must not steer a terminal or begin a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def spans(ranks: Iterable[int]) -> str:
    """Such as "0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_RUNS]]
    rest = sum(map(len, runs[MOST_RUNS:]))
    return ", ".join(listed) + (f" and {rest} more" if rest else "")


def name_ranks(statuses: Sequence[RankStatus]) -> str:
    ranks = [status.rank for status in statuses if status.rank is not None]
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}" if ranks else "a new worker"


def _where(status: RankStatus) -> str:
    return f" on host {status.host}" * bool(status.host) + f", pid {status.pid}" * bool(status.pid)


def whereabouts(status: RankStatus) -> str:
    """What follows the rank's name, such as "is stopped on host b, pid 4711"."""
    where = _where(status)
    if status.state == ABSENT:
        return f"has not called init(){where}, or cannot be reached"
    if status.state in _TROUBLES or not (stack := of_the_program(status.stacks)):
        return f"{'has' if status.state == LEFT else 'is'} {status.state}{where}"
    site = site_of(stack)
    return f"is in `{site.function}` ({os.path.basename(site.file)}:{site.line}){where}"


def verdict(statuses: Sequence[RankStatus]) -> str:
    members = [status for status in statuses if status.rank is not None]
    described: set[int | None] = set()
    clauses = list(_waits(members, described))
    for state in _TROUBLES:
        troubled = [each for each in members if each.state == state and each.rank not in described]
        if len(troubled) > 1:
            first = troubled[0]
            clauses.append(
                f"{name_ranks(troubled)} are {state}, such as {first.rank}{_where(first)}"
            )
        elif troubled:
            clauses.append(_locate(troubled[0]))
    if len(clauses) > MOST_CLAUSES:
        clauses[MOST_CLAUSES:] = [f"and {len(clauses) - MOST_CLAUSES} more"]
    text = "; ".join(clauses) or _nobody_waits(statuses)
    if skipped := max((status.skipped_steps for status in statuses), default=0):
        text += f"; {skipped} step{'s' * (skipped > 1)} skipped as not finite"
    return as_text(f"{text}.")


def _locate(status: RankStatus) -> str:
    return f"{name_ranks([status])} {whereabouts(status)}"


def _awaited(group: Sequence[RankStatus]) -> str:
    """The most telling of several ranks stands for them all."""
    chosen = min(group, key=lambda each: (each.state not in _TROUBLES, each.state == WAITING))
    if len(group) == 1:
        return f"{name_ranks(group)}, which {whereabouts(chosen)}"
    return f"{name_ranks(group)}, of which {_locate(chosen)}"


def _waits(members: Sequence[RankStatus], described: set[int | None]) -> Iterator[str]:
    """Those for a rank that does not wait itself come first, since it is the cause."""
    groups: dict[tuple[str, tuple[int, ...] | str], dict[int, float]] = {}
    late = tuple(r for r, each in enumerate(members) if each.state != STARTING)
    for rank, status in enumerate(members):
        if status.state == STARTING:
            groups.setdefault(("init()", late or "one another"), {})[rank] = status.phase_seconds
        elif status.state in (WAITING, JOINED) and status.waits:
            title, awaited, seconds = status.waits[0]
            who = awaited if isinstance(awaited, str) else tuple(awaited)
            groups.setdefault((title, who), {})[rank] = seconds
        elif (
            status.state == WAITING
            and (own := status.activity)
            and own.quiet_seconds > LONG_SECONDS
        ):
            groups.setdefault((own.last_ops[-1], "it to end"), {})[rank] = own.quiet_seconds

    def is_secondary(key: tuple[str, tuple[int, ...] | str]) -> bool:
        return isinstance(key[1], str) or all(members[r].state == WAITING for r in key[1])

    for title, who in sorted(groups, key=is_secondary):
        waiting = groups[title, who]
        if isinstance(who, str):
            cause = who.rstrip(",")
        else:
            cause = _awaited([members[rank] for rank in who])
            described.update(who if len(who) == 1 else ())
        yield (
            f"{name_ranks([members[rank] for rank in waiting])} "
            f"{'have' if len(waiting) > 1 else 'has'} waited {max(waiting.values()):.0f} s "
            f"in {title} for {cause}"
        )


def _nobody_waits(statuses: Sequence[RankStatus]) -> str:
    if all(status.state in (STARTING, ABSENT) for status in statuses):
        return "the job has yet to form"
    text, activities = "no rank has waited long", [s.activity for s in statuses if s.activity]
    if not activities:
        return f"the engine tells nothing of its ops, and {_locate(statuses[0])}"
    if (quiet := min(each.quiet_seconds for each in activities)) > QUIET_SECONDS:
        return f"{text}, but the last op was {quiet:.0f} s ago: {_locate(statuses[0])}"
    rates = [each.steps_per_second for each in activities if each.steps_per_second]
    return (
        f"{text}, and the job takes {statistics.median(rates):.3g} steps a second"
        if rates
        else text
    )


def with_stacks(statuses: Sequence[RankStatus]) -> str:
    """Lines that say where each of those ranks is. Ranks with equal stacks share one."""
    lines, shown = [], set()
    for status in statuses:
        stack = of_the_program(status.stacks)
        frames = tuple(stack.frames) if stack else ()
        is_new = frames and frames not in shown
        lines.append(f"Rank {status.rank} {whereabouts(status)}{':' if is_new else '.'}")
        lines += [f"  {frame}" for frame in frames if is_new]
        shown.add(frames)
    return "\n".join(map(as_text, lines))


def disagreement(statuses: Sequence[RankStatus]) -> str:
    """Empty if all ranks have come to the same op, as when one dies in the middle of it."""
    sides: dict[tuple[str, int | None], list[RankStatus]] = {}
    for status in statuses:
        if (activity := status.activity) and status.rank is not None:
            op = activity.first_unsettled
            key = (op.title, op.plan) if op else (activity.last_ops[-1], None)
            sides.setdefault(key, []).append(status)
    if len(sides) < 2:
        return ""
    clauses, called = [], []
    for (title, plan), ranks in sorted(sides.items(), key=lambda side: side[0][1] is None):
        op = ranks[0].activity and ranks[0].activity.first_unsettled
        what = f"{title} of {op.tensors}" if op and op.tensors else title
        if plan is None:
            clauses.append(f"{name_ranks(ranks)} called nothing after {what}")
        else:
            other = " with other arguments" * (what in called)
            clauses.append(f"{name_ranks(ranks)} called {what}{other}")
            called.append(what)
    return as_text(f"The first op on which the ranks disagree: {'; '.join(clauses[:8])}.")
