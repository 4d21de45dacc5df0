"""`--report`: how each rank's time divides, how fast the links are, and what to try."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hvdbind.status.verdict import as_text

if TYPE_CHECKING:
    from hvdbind._native import Record

COMPUTING, WAITING, TRANSFERRING = ACTIVITIES = "computing", "waiting", "transferring"
NOTICEABLE = 0.05  # of the run
COSTLY = 0.2  # likewise, for communication that no one rank or link is to blame for
SLOW_LINK = 1 / 3  # of the others' speed

_SEND_LESS = "compression=hvd.Compression.bf16, or a higher backward_passes_per_step"


class RankTimes(NamedTuple):
    host: str
    seconds: Mapping[str, float]  # in each activity
    link_speeds: Sequence[tuple[int, float]]  # to a few ranks of other hosts, in bytes a second


class Stopwatch:
    """Each moment goes to one activity: a transfer if there is one, else any wait."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._under_way = {TRANSFERRING: 0, WAITING: 0, COMPUTING: 1}
        self._since = time.monotonic()

    def count(self, records: list[Record]) -> None:
        """TensorFlow and MXNet wait in their own schedulers, so all of their op's time counts."""
        for record in records:
            if record.activity != "op" or record.holds_up_a_framework:
                self.read(record.time)
                activity = WAITING if record.activity == "op" else record.activity
                self._under_way[activity] += -1 if record.ends else 1

    def read(self, now: float) -> dict[str, float]:
        current = next(name for name, count in self._under_way.items() if count > 0)
        self._seconds[current] += now - self._since
        self._since = now
        return self._seconds


class _Link(NamedTuple):
    """A host's best speed with any partner, so that a slow partner does not count against it."""

    host: str
    sending: float
    receiving: float


def report(times: Mapping[int, RankTimes]) -> str:
    lines = ["rank" + "".join(f"{name:>18}" for name in ACTIVITIES) + "  host"]
    for rank, (host, seconds, _) in sorted(times.items()):
        total = sum(seconds.values())
        cells = (f"{seconds[name]:10.2f} s {seconds[name] / total:5.0%}" for name in ACTIVITIES)
        lines.append(f"{rank:4}{''.join(cells)}  {host}")
    links = list(_links(times))
    lines += (
        f"{host} sends {sending / 1e6:.0f} MB/s and receives {receiving / 1e6:.0f} MB/s."
        for host, sending, receiving in links
    )
    return "\n".join(map(as_text, [*lines, *_conclusion(times, links)]))


def _links(times: Mapping[int, RankTimes]) -> Iterator[_Link]:
    arriving: dict[int, list[float]] = {}
    for own in times.values():
        for rank, speed in own.link_speeds:
            arriving.setdefault(rank, []).append(speed)
    for rank, own in sorted(times.items()):
        if own.link_speeds and rank in arriving:
            yield _Link(own.host, max(speed for _, speed in own.link_speeds), max(arriving[rank]))


def _conclusion(times: Mapping[int, RankTimes], links: Sequence[_Link]) -> tuple[str, str]:
    """The largest loss, and the advice for it."""
    run = statistics.fmean(sum(own.seconds.values()) for own in times.values())
    straggler, lead = _straggler(times)
    # What even the rank that the others wait for has lost.
    lost = min(own.seconds[WAITING] + own.seconds[TRANSFERRING] for own in times.values())
    slow_link = _slow_link(links) if lost > NOTICEABLE * run else None
    if lead > NOTICEABLE * run and not (slow_link and lost > lead):
        return (
            f"The straggler is rank {straggler}, on {times[straggler].host}: the others waited "
            f"{lead:.2f} s longer, on average.",
            "Try an equal share of the data, and an OMP_NUM_THREADS that leaves it its own cores.",
        )
    cost = f"Communication took {lost:.2f} s of each rank, or more."
    if slow_link:
        return (
            f"{slow_link} {cost}",
            f"Try another --network-interface or host, or else {_SEND_LESS}.",
        )
    if lost > COSTLY * run:
        remedy = _SEND_LESS if links else "a higher backward_passes_per_step, or larger batches"
        return f"There is no straggler. {cost}", f"Try {remedy}."
    return "There is no straggler.", "The time goes to computing, so no setting of ours will help."


def _straggler(times: Mapping[int, RankTimes]) -> tuple[int, float]:
    """A rank that computes while the others wait. One behind a slow link only waits less."""

    def mean(activity: str) -> float:
        return statistics.fmean(own.seconds[activity] for own in times.values())

    computing, waiting = mean(COMPUTING), mean(WAITING)
    leads = {
        rank: min(own.seconds[COMPUTING] - computing, waiting - own.seconds[WAITING])
        for rank, own in times.items()
    }
    rank = max(leads, key=leads.__getitem__)
    return rank, leads[rank] * len(times) / max(1, len(times) - 1)  # over the mean of the others


def _slow_link(links: Sequence[_Link]) -> str | None:
    """Two hosts have only each other as partners, so either end may be the cause."""
    if len(links) < 2:
        return None
    if len(links) == 2:
        slow, fast = sorted(links, key=lambda link: link.sending)
        is_slow = slow.sending < SLOW_LINK * fast.sending
        return f"The link from {slow.host} to {fast.host} is slow." if is_slow else None
    slow, *others = sorted(links, key=lambda link: min(link.sending, link.receiving))
    usual = statistics.median(min(link.sending, link.receiving) for link in others)
    is_slow = min(slow.sending, slow.receiving) < SLOW_LINK * usual
    return f"The link of {slow.host} is slow." if is_slow else None
