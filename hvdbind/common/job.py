"""The state of the job that this process is in, shared by all frameworks."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any, Callable, TypeVar, cast

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import ALONE
from hvdbind.contract.engine import Engine, Handle, Members
from hvdbind.contract.errors import HorovodInternalError

T = TypeVar("T")

MOST_PLANS = 1024
MOST_PLANNED_TENSORS = 1 << 16


class Job:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.place = engine.place
        self.process_sets: dict[int, Members] = {}
        self.interrupted: dict[Hashable, Handle] = {}  # the messages whose `recv` was
        self._plans = self._planned_tensors = 0
        self.name_claims: dict[str, list[object]] = {}
        self.backlogs: set[Callable[[], None]] = set()
        self.inherited = False  # true in a rank's child process, which must leave the engine alone
        self.epoch = 0  # the number of joins so far
        self._names: dict[Hashable, _native.Names] = {}
        self._singletons: dict[type, Any] = {}
        self._began_alone = self.place.size == 1 and settings.launch() == ALONE

    def one(self, kind: type[T], *arguments: Any) -> T:
        """The object of that class that lasts as long as this job. It is made on first use."""
        if kind not in self._singletons:
            self._singletons[kind] = kind(*arguments)
        return cast(T, self._singletons[kind])

    def check_launch(self) -> None:
        """For a repeated `init()`. Some launchers import a program before they give it a rank."""
        if self._began_alone and not (launch := settings.launch()).fits(1):
            raise HorovodInternalError(
                f"init() formed a job of one rank before {launch.launcher}'s variables were set, "
                "which say that there are several. Move the first init() into the function that "
                "each rank runs, or call shutdown() before this one."
            )

    def flush(self) -> None:
        """Waits for the ops that a framework has taken and has yet to see through."""
        for wait in [*queues, *self.backlogs]:
            wait()

    def settle(self) -> None:
        """Waits until every result so far is known to be right, or raises."""
        self.engine.drain()
        self.flush()

    def remember(self, form: bytes, channel: object, tensors: int, plan: _native.Plan) -> None:
        """Each rank may forget plans whenever it likes, as their ids hold no state."""
        dispatcher.remember(form, plan, channel)
        self._plans += 1
        self._planned_tensors += tensors
        if self._plans > MOST_PLANS or self._planned_tensors - tensors > MOST_PLANNED_TENSORS:
            self.forget_plans()

    def forget_plans(self) -> None:
        dispatcher.forget()
        self._plans = self._planned_tensors = 0

    def names(self, series: Hashable, prefix: str, suffix: str = "") -> _native.Names:
        return self._names.get(series) or self._names.setdefault(
            series, _native.Names(prefix, suffix)
        )

    def begin_epoch(self) -> None:
        """Brings the counts back in step after a join, before which some ranks did more."""
        self.epoch += 1
        self._names.clear()
        self.forget_plans()


running: Job | None = None
is_training = False  # within the function that `elastic.run` has wrapped, or between its attempts
skipped_steps = 0  # by this process, in whichever job
# Each waits for the ops that a framework has queued, and that will take their turn when they run.
queues: list[Callable[[], None]] = []
# It has plans only while this process is in a job, so an op that finds one needs no other check.
dispatcher = _native.Dispatcher(queues)


def current() -> Job:
    if running is None:
        raise ValueError("Horovod has not been initialized; call hvd.init() first.")
    return running


def connected() -> Job:
    """The job, for a caller that is about to communicate."""
    job = running or current()
    if job.inherited:
        raise HorovodInternalError(
            f"This process was forked or spawned from rank {job.place.rank}. "
            "It may ask for its rank, but only the parent can take part in collectives."
        )
    return job


def in_order() -> Job:
    """The job, for a caller that is about to start an op, which must not overtake a queued one."""
    job = running
    if job is None or job.inherited:
        return connected()
    for wait in queues:
        wait()
    return job


def count_skipped_step() -> int:
    global skipped_steps
    skipped_steps += 1
    return skipped_steps


def _answer_for_unknown(handle: object) -> None:
    if not isinstance(handle, int):
        raise TypeError(f"synchronize takes the handle of an async op, not {handle!r}.")
    connected()


handles = _native.Handles(_answer_for_unknown)


def forget_ops() -> None:
    """For a process that may no longer take part in the job's collectives."""
    dispatcher.forget()
    handles.clear()


def _disown() -> None:
    if running:
        running.inherited = True
        forget_ops()


os.register_at_fork(after_in_child=_disown)
