"""The state of the job that this process is in, shared by all frameworks."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Callable

from hvdbind.contract.engine import Engine, Handle, Members, Routine
from hvdbind.contract.errors import HorovodInternalError


class Job:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.place = engine.place
        self.process_sets: dict[int, Members] = {}
        self.handles: dict[int, Handle] = {}
        self.routines: dict[tuple[Any, ...], Routine | None] = {}
        self.name_claims: dict[str, list[object]] = {}
        self.backlogs: set[Callable[[], None]] = set()
        self.inherited = False  # true in a forked child, which must leave the engine alone
        self._epoch = 0
        self._counts: dict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)

    def flush(self) -> None:
        """Waits for the ops that a framework has taken and has yet to see through."""
        for wait in self.backlogs:
            wait()

    def next_name(self, members: Members) -> str:
        """A name for an unnamed op. Each set counts its own, as non-members miss them."""
        return f"noname.{self._epoch}.{next(self._counts[members.ranks])}"

    def begin_epoch(self) -> None:
        """Brings the counts back in step after a join, before which some ranks did more."""
        self._epoch += 1
        self._counts.clear()


running: Job | None = None


def current() -> Job:
    if running is None:
        raise ValueError("Horovod has not been initialized; call hvd.init() first.")
    return running


def connected() -> Job:
    """The job, for a caller that is about to communicate."""
    job = running or current()
    if job.inherited:
        raise HorovodInternalError(
            f"This process was forked from rank {job.place.rank} after init(). "
            "It may ask for its rank, but only the parent can take part in collectives."
        )
    return job


def _disown() -> None:
    if running:
        running.inherited = True


os.register_at_fork(after_in_child=_disown)
