"""`hvdrun --status`: the list of this user's jobs, and the verdict and the table of one."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from hvdbind.status.board import LAUNCHING, Boards, Notice, find_process
from hvdbind.status.stacks import Frame
from hvdbind.status.survey import COMPUTING, WAITING, RankStatus, survey_job
from hvdbind.status.verdict import as_text, name_ranks, spans, verdict

MOST_ROWS = 20
OPS_COLUMNS = 50
STEADY_SECONDS = 1.0  # with no new op, after which a rank's last one sets it apart


class Job(NamedTuple):
    id: str
    size: int | None
    pids: list[int]  # of its live processes on this host
    seconds: float
    command: str


def show(wanted: str, with_stacks: bool, as_json: bool) -> str:
    """`wanted` is a job's id, the start of one, the pid of one of its processes, or empty."""
    with closing(Boards()) as boards:
        boards.find()
        jobs = _running(list(boards.notices().values()))
        if wanted:
            jobs = _choose(jobs, wanted.strip().lower())
        if len(jobs) != 1:
            listed = [job._asdict() for job in jobs]
            return json.dumps({"jobs": listed}, indent=1) if as_json else _listing(jobs)
        statuses = survey_job(boards, jobs[0].id, None)
    if as_json:
        ranks = [_as_json(status, with_stacks) for status in statuses]
        return json.dumps({**jobs[0]._asdict(), "verdict": verdict(statuses), "ranks": ranks})
    return describe(jobs[0], statuses, with_stacks)


def _running(notices: Sequence[Notice]) -> list[Job]:
    by_job: dict[str, list[Notice]] = {}
    for notice in sorted(notices, key=lambda notice: (notice.phase != LAUNCHING, notice.began)):
        if (process := find_process(notice.pid)) and process.birth == notice.birth:
            by_job.setdefault(notice.job, []).append(notice)
    jobs = []
    for name, (first, *others) in by_job.items():
        latest = max([first, *others], key=lambda notice: (notice.generation, notice.size or 0))
        pids = [notice.pid for notice in [first, *others]]
        jobs.append(Job(name, latest.size, pids, round(time.time() - first.began), first.command))
    return jobs


def _choose(jobs: list[Job], wanted: str) -> list[Job]:
    by_pid = [job for job in jobs if wanted in map(str, job.pids)]
    if chosen := by_pid or [job for job in jobs if job.id.startswith(wanted)]:
        return chosen
    raise ValueError(
        f"you have no job {wanted!a} on this host. Give an id that `hvdrun --status` lists, or "
        "the pid of a rank."
    )


def _listing(jobs: Sequence[Job]) -> str:
    if not jobs:
        return "You have no job on this host. One is known here once a rank has called init()."
    rows = [
        [job.id, str(job.size or "-"), f"{job.seconds:.0f} s", _some(job.pids), job.command]
        for job in jobs
    ]
    table = _table([["job", "ranks", "age", "pid", "command"], *rows])
    return f"{table}\nChoose one with: hvdrun --status JOB"


def describe(job: Job, statuses: Sequence[RankStatus], with_stacks: bool) -> str:
    groups: dict[Hashable, list[RankStatus]] = {}
    for status in statuses:
        groups.setdefault(_look_of(status), []).append(status)
    # The rare ones are the news, so those are kept.
    kept = sorted(groups.values(), key=lambda g: (g[0].state in (COMPUTING, WAITING), len(g)))
    rows = [_row(group) for group in groups.values() if group in kept[:MOST_ROWS]]
    if rest := [status for group in kept[MOST_ROWS:] for status in group]:
        rows.append([*_row(rest)[:3], "various", "", "", ""])
    heading = ["rank", "host", "pid", "state", "steps/s", "waiting", "last ops"]
    text = verdict(statuses)
    title = f"Job {job.id}, {job.seconds:.0f} s old: {as_text(job.command)}"
    parts = [f"{text[0].upper()}{text[1:]}", f"{title}\n{_table([heading, *rows])}"]
    return "\n\n".join([*parts, *(_stacks(statuses) if with_stacks else ())])


def _look_of(status: RankStatus) -> Hashable:
    """Equal for ranks that share a row."""
    if not (activity := status.activity):
        return status.state, status.rank is None
    last_op = activity.last_ops[-1] if activity.quiet_seconds > STEADY_SECONDS else None
    return status.state, status.rank is None, round(4 * activity.waiting_share), last_op


def _row(group: Sequence[RankStatus]) -> list[str]:
    activities = [status.activity for status in group if status.activity]
    rates = [each.steps_per_second for each in activities if each.steps_per_second is not None]
    return [
        spans(status.rank for status in group if status.rank is not None) or "new",
        _some([status.host for status in group]),
        _some([status.pid for status in group]),
        group[0].state,
        f"{statistics.fmean(rates):.1f}" if rates else "-",
        f"{statistics.fmean(each.waiting_share for each in activities):.0%}" if activities else "-",
        _latest(activities[0].last_ops) if activities else "-",
    ]


def _latest(ops: Sequence[str]) -> str:
    """As many as fit, and at least one."""
    tails = (", ".join(ops[start:]) for start in range(len(ops)))
    return next((tail for tail in tails if len(tail) <= OPS_COLUMNS), ops[-1])


def _some(values: Sequence[object]) -> str:
    known = [str(value) for value in dict.fromkeys(values) if value]
    return f"{known[0]} +{len(known) - 1}" if len(known) > 1 else "".join(known) or "-"


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(as_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _stacks(statuses: Sequence[RankStatus]) -> Iterator[str]:
    """The program's threads come before hvdbind's own."""
    holders: dict[tuple[bool, str, tuple[Frame, ...]], list[RankStatus]] = {}
    for status in statuses:
        for stack in status.stacks:
            holders.setdefault((stack.is_ours, stack.thread, tuple(stack.frames)), []).append(
                status
            )
    for (_, thread, frames), group in sorted(holders.items(), key=lambda item: item[0][0]):
        lines = [f"{thread} on {name_ranks(group)}:", *(f"  {frame}" for frame in frames)]
        yield "\n".join(map(as_text, lines))
    if silent := [status for status in statuses if not status.stacks]:
        yield f"No stack came from {name_ranks(silent)}."


def _as_json(status: RankStatus, with_stacks: bool) -> dict[str, Any]:
    activity = status.activity
    stacks = [
        {"thread": thread, "frames": [frame._asdict() for frame in frames]}
        for thread, frames in status.stacks
    ]
    return {
        **{name: getattr(status, name) for name in ("rank", "host", "pid", "state")},
        "steps_per_second": activity and activity.steps_per_second,
        "waiting_share": activity and activity.waiting_share,
        "skipped_steps": status.skipped_steps,
        "last_ops": activity.last_ops if activity else [],
        "waits": [wait._asdict() for wait in status.waits],
        **({"stacks": stacks} if with_stacks else {}),
    }
